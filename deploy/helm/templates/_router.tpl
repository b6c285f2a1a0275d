{{/* This file works out the routers' image, whether they require an API key, and which Redis they use. */}}

{{- define "pdserve.routerImage" -}}
{{ .Values.image.repository }}:{{ .Values.image.routerTag | default .Values.image.cpuTag }}
{{- end }}

{{/*
Not empty if router.extraArgs or router.extraEnv gives a setting. Argument: its flag, without the dashes.
A variable from an optional Secret does not count, because it is left unset when the Secret is missing.
*/}}
{{- define "pdserve.routerIsGiven" -}}
{{- $router := (index . 0).Values.router -}}
{{- $flag := index . 1 -}}
{{- $variable := printf "PDCTL_%s" (upper $flag | replace "-" "_") -}}
{{- range $router.extraArgs -}}
{{- if regexMatch (printf "^--%s(=|$)" $flag) . }}true{{ end -}}
{{- end -}}
{{- range $router.extraEnv -}}
{{- $optional := or ((.valueFrom).secretKeyRef).optional ((.valueFrom).configMapKeyRef).optional -}}
{{- if and (eq .name $variable) (or .value .valueFrom) (not $optional) }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* Not empty if /v1 needs a key. */}}
{{- define "pdserve.hasApiKey" -}}
{{- with .Values.secrets -}}
{{- if or .apiKey.enabled .apiKey.existingSecret .apiKeys.existingSecret }}true{{ end -}}
{{- end -}}
{{- include "pdserve.routerIsGiven" (list . "api-key") -}}
{{- include "pdserve.routerIsGiven" (list . "api-keys-file") -}}
{{- end }}

{{/* The value that opens routers to clients outside the cluster. Empty if none does. */}}
{{- define "pdserve.exposedBy" -}}
{{- if .Values.ingress.enabled -}}
ingress.enabled
{{- else if ne (.Values.router.service.type | default "ClusterIP") "ClusterIP" -}}
router.service.type={{ .Values.router.service.type }}
{{- end -}}
{{- end }}

{{/*
Not empty if the chart runs a Redis. Several routers always get one: without it, each would allow a key's whole limit,
and answer 404 for the responses that another has stored.
*/}}
{{- define "pdserve.runsRedis" -}}
{{- $external := or .Values.redis.externalUrl.existingSecret (include "pdserve.routerIsGiven" (list . "redis")) -}}
{{- $wanted := or .Values.redis.enabled (gt (int .Values.router.replicas) 1) -}}
{{- if and $wanted (not $external) }}true{{ end -}}
{{- end }}
