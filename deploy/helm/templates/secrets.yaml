{{- $wanted := dict "admin-token" .Values.secrets.adminToken "cluster-token" .Values.secrets.clusterToken }}
{{- if .Values.secrets.apiKey.enabled }}{{ $_ := set $wanted "api-key" .Values.secrets.apiKey }}{{ end }}
{{- if .Values.redis.enabled }}{{ $_ := set $wanted "redis-password" .Values.redis.password }}{{ end }}
{{- range $suffix, $secret := $wanted }}
{{- if not $secret.existingSecret }}
{{- $name := include "pdserve.name" (list $ $suffix) }}
{{- $current := lookup "v1" "Secret" $.Release.Namespace $name }}
---
{{- /*
Without a cluster to ask, a new value could replace the one that running pods hold, and cut later pods off from them.
A list tells the two cases apart: from a cluster, even an empty one has a kind.
*/}}
{{- if or $current (lookup "v1" "Secret" $.Release.Namespace "") }}
apiVersion: v1
kind: Secret
metadata: {{- include "pdserve.metadata" (list $ $suffix "secret") | nindent 2 }}
type: Opaque
data:
  token: {{ dig "data" "token" "" $current | default (randAlphaNum 40 | b64enc) | quote }}
{{- else }}
# Secret {{ $name }} is left out, because Helm cannot see whether it exists.
# Render with --dry-run=server, or create it once:
#   kubectl create secret generic {{ $name }} -n {{ $.Release.Namespace }} --from-literal=token=$(openssl rand -hex 20)
{{- end }}
{{- end }}
{{- end }}
