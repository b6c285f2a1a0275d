{{- /* This file refuses values that would turn authentication off by mistake. */ -}}
{{- $exposedBy := include "pdserve.exposedBy" . }}
{{- if and $exposedBy (not (include "pdserve.hasApiKey" .)) (not .Values.router.exposeWithoutKey) }}
{{- fail (printf "%s opens /v1 to clients outside the cluster, and it has no key. Set secrets.apiKey.enabled=true, or router.exposeWithoutKey=true if this is meant" $exposedBy) }}
{{- end }}

{{- /* Refuse a secret that is given but blank, which is what an unset variable in a deployment script produces. */}}
{{- $members := dict "router" .Values.router "nodes" .Values.nodes }}
{{- range $name, $pool := .Values.extraPools }}
{{- $_ := set $members (printf "extraPools.%s.nodes" $name) ($pool.nodes | default dict) }}
{{- end }}
{{- range $where, $member := $members }}
{{- range $flag := list "api-key" "api-keys-file" "admin-token" "cluster-token" "etcd-password" "redis" }}
{{- $variable := printf "PDCTL_%s" (upper $flag | replace "-" "_") }}
{{- range $member.extraEnv }}
{{- if and (eq .name $variable) (not .valueFrom) (not (.value | default "" | toString | trim)) }}
{{- fail (printf "%s.extraEnv gives a blank %s. Give it a value, or leave it out" $where $variable) }}
{{- end }}
{{- end }}
{{- /* This matches a blank value after `=`, and the flag alone before a blank argument, another flag or the end. */}}
{{- if regexMatch (printf `(?m)^--%s(=[ \t]*$|\n[ \t]*$|\n--)` $flag) (printf "%s\n" (join "\n" $member.extraArgs)) }}
{{- fail (printf "%s.extraArgs gives a blank --%s. Give it a value, or leave it out" $where $flag) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Users may create their own Secrets after the release, so only those that Helm can already see are checked. */}}
{{- $own := dict "secrets.apiKey" .Values.secrets.apiKey "secrets.adminToken" .Values.secrets.adminToken }}
{{- $_ := set $own "secrets.clusterToken" .Values.secrets.clusterToken }}
{{- $_ = set $own "etcd.external.password" .Values.etcd.external.password }}
{{- $_ = set $own "redis.externalUrl" .Values.redis.externalUrl }}
{{- if include "pdserve.runsRedis" . }}{{ $_ = set $own "redis.password" .Values.redis.password }}{{ end }}
{{- range $where, $secret := $own }}
{{- if $secret.existingSecret }}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace $secret.existingSecret).data | default dict }}
{{- if and (hasKey $data $secret.key) (not (get $data $secret.key | default "" | b64dec | trim)) }}
{{- fail (printf "%s: the key %s of the Secret %s is blank" $where $secret.key $secret.existingSecret) }}
{{- end }}
{{- end }}
{{- end }}
