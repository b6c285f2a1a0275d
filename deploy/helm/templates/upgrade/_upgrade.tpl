{{/* The hooks in this folder keep streams and registry records through an upgrade that changes the protocol between
routers and nodes, or that turns on TLS for etcd. */}}

{{/* Not empty if Helm can see routers whose protocol version differs from this chart's. */}}
{{- define "pdserve.hasEarlierRouters" -}}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "pdserve.name" (list . "router")) -}}
{{- if ne (get .spec.template.metadata.labels "pdserve.io/protocol") (include "pdserve.protocol" $) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* The uid of the StatefulSet of the chart's etcd, if Helm can see that it runs without TLS. Otherwise empty. */}}
{{- define "pdserve.plainEtcd" -}}
{{- if not .Values.etcd.external.endpoints -}}
{{- $name := include "pdserve.name" (list . (include "pdserve.etcdSuffix" .)) -}}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name -}}
{{- if contains "--listen-client-urls=http://" (toJson $running.spec) }}{{ $running.metadata.uid }}{{ end -}}
{{- end -}}
{{- end }}

{{- define "pdserve.plainEtcdEndpoints" -}}
{{ include "pdserve.etcdEndpoints" . | replace "https://" "http://" }}
{{- end }}

{{/* The metadata of a hook. Arguments: the name's suffix, when it runs, and its place in the order. */}}
{{- define "pdserve.hookMetadata" -}}
{{ include "pdserve.metadata" (list (index . 0) (index . 1) "upgrade") }}
annotations:
  helm.sh/hook: {{ index . 2 }}
  helm.sh/hook-weight: "{{ index . 3 }}"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{/* A ServiceAccount that lasts as long as a hook. Arguments: the name's suffix, when it runs, and its rules. */}}
{{- define "pdserve.hookAccount" -}}
{{- $metadata := include "pdserve.hookMetadata" (list (index . 0) (index . 1) (index . 2) -1) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules: {{- toYaml (index . 3) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "pdserve.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "pdserve.name" . }}
    namespace: {{ (index . 0).Release.Namespace | quote }}
{{- end }}

{{/* A Job's spec, except for its containers. Argument: the values of the component on whose hosts it may run. */}}
{{- define "pdserve.upgradeJob" -}}
{{- $root := index . 0 -}}
backoffLimit: 3
template:
  metadata:
    labels: {{- include "pdserve.selector" (list $root "upgrade") | nindent 6 }}
  spec:
    {{- /* The affinity is left out, since it may keep the Job off the hosts that the component's pods are on. */}}
    {{- include "pdserve.pod" (list $root (omit (index . 1) "affinity")) | nindent 4 }}
    restartPolicy: Never
{{- end }}

{{/* The spec of a NetworkPolicy that lets the upgrade's Jobs reach etcd. */}}
{{- define "pdserve.upgradePolicy" -}}
podSelector:
  matchLabels: {{- include "pdserve.selector" (list . "etcd") | nindent 4 }}
policyTypes: [Ingress]
ingress:
  - ports:
      - port: 2379
    from:
      - podSelector:
          matchLabels: {{- include "pdserve.selector" (list . "upgrade") | nindent 12 }}
{{- end }}

{{/* A container that runs a script in the routers' image. Argument: the script's file. The caller adds `args`. */}}
{{- define "pdserve.scriptContainer" -}}
{{- $root := index . 0 -}}
name: script
image: {{ include "pdserve.routerImage" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
command:
  - python
  - -c
  - | {{- $root.Files.Get (index . 1) | nindent 4 }}
resources: {{- include "pdserve.withMemoryRequest" (list $root.Values.router.resources 256) | nindent 2 }}
securityContext: {{- include "pdserve.lockedDown" $root | nindent 2 }}
{{- end }}
