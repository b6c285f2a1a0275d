{{- /*
Routers of an earlier protocol cannot use the new nodes, so a request to one would fail once the last earlier node had
gone. The upgrade therefore holds back the first pod of each pool, and this hook releases it when those routers are gone.
*/}}
{{- if include "pdserve.hasEarlierRouters" . }}
{{- $when := "post-upgrade,post-rollback" }}
{{- $statefulSets := include "pdserve.statefulSets" . }}
{{- $patch := dict "apiGroups" (list "apps") "resources" (list "statefulsets") "verbs" (list "patch") "resourceNames" (splitList "," $statefulSets) }}
{{- $list := dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list") }}
{{ include "pdserve.hookAccount" (list . "release-nodes" $when (list $patch $list)) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pdserve.hookMetadata" (list . "release-nodes" $when 0) | nindent 2 }}
spec:
  {{- include "pdserve.upgradeJob" (list . .Values.router) | nindent 2 }}
      serviceAccountName: {{ include "pdserve.name" (list . "release-nodes") }}
      containers:
        - {{- include "pdserve.scriptContainer" (list . "files/release_nodes.py") | nindent 10 }}
          args:
            - {{ quote .Release.Name }}
            - {{ include "pdserve.protocol" . | quote }}
            - {{ $statefulSets }}
{{- end }}
