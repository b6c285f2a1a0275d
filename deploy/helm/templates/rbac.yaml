{{- $metadata := include "pdserve.metadata" (list . "router" "router") }}
{{- $router := include "pdserve.name" (list . "router") }}
{{- $nodes := include "pdserve.statefulSets" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [{{ $nodes }}]
    verbs: [get]
  - apiGroups: [apps]
    resources: [statefulsets/scale]
    resourceNames: [{{ $nodes }}]
    verbs: [get, patch, update]
  # To say why a pod is pending, and to refuse a total that cannot fit.
  - apiGroups: [""]
    resources: [pods, events, resourcequotas]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $router }}
subjects:
  - kind: ServiceAccount
    name: {{ $router }}
    namespace: {{ .Release.Namespace | quote }}
