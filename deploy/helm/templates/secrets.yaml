{{- $generated := list }}
{{- if not .Values.secrets.adminToken.existingSecret }}{{ $generated = append $generated "admin-token" }}{{ end }}
{{- if not .Values.secrets.clusterToken.existingSecret }}{{ $generated = append $generated "cluster-token" }}{{ end }}
{{- if and .Values.secrets.apiKey.enabled (not .Values.secrets.apiKey.existingSecret) }}
{{- $generated = append $generated "api-key" }}
{{- end }}
{{- if and (include "pdserve.runsRedis" .) (not .Values.redis.password.existingSecret) }}
{{- $generated = append $generated "redis-password" }}
{{- end }}
{{- if not (or .Values.etcd.external.endpoints (.Values.etcd.tls).existingSecret) }}
{{- $generated = append $generated "etcd-tls" }}
{{- end }}
{{- range $suffix := $generated }}
{{- $name := include "pdserve.name" (list $ $suffix) }}
{{- $current := lookup "v1" "Secret" $.Release.Namespace $name }}
---
{{- /*
When Helm renders without a cluster, it cannot see whether the Secret exists. A new value could then replace the one
that running pods hold, and later pods could not talk to them. Listing all Secrets tells the two cases apart, because
a list from a real cluster has a `kind` even when it is empty.
*/}}
{{- if or $current (lookup "v1" "Secret" $.Release.Namespace "") }}
apiVersion: v1
kind: Secret
metadata: {{- include "pdserve.metadata" (list $ $suffix "secret") | nindent 2 }}
type: Opaque
data:
  {{- if ne $suffix "etcd-tls" }}
  token: {{ dig "data" "token" "" $current | default (randAlphaNum 40 | b64enc) | quote }}
  {{- else if $current.data }}
  {{- toYaml $current.data | nindent 2 }}
  {{- else }}
  {{- include "pdserve.newEtcdCertificate" $ | nindent 2 }}
  {{- end }}
{{- else }}
# Secret {{ $name }} is left out, because Helm cannot see whether it exists.
# Render with --dry-run=server --take-ownership, or create the Secrets once, as docs/reference/kubernetes.md shows.
{{- end }}
{{- end }}
