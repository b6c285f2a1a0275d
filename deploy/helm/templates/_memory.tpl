{{/* This file derives memory requests from other values. */}}

{{/* A Kubernetes quantity in whole MiB, rounded down. */}}
{{- define "pdserve.mebibytes" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- $number := trimSuffix $unit (toString .) | float64 -}}
{{- if not (and $number (hasKey $units $unit)) -}}
{{- fail (printf "the memory limit %v is not a quantity such as 512Mi or 2Gi" .) -}}
{{- end -}}
{{ divf (mulf $number (get $units $unit)) 1048576 | floor | int }}
{{- end }}

{{/*
Adds a default memory request to a container's resources. Arguments, with no root context: `resources`, and the MiB.
Kubernetes refuses a request above the limit, so the request is lowered to the limit where needed.
*/}}
{{- define "pdserve.withMemoryRequest" -}}
{{- $resources := deepCopy (index . 0 | default dict) -}}
{{- $request := index . 1 -}}
{{- with ($resources.limits).memory -}}
{{- $request = min $request (include "pdserve.mebibytes" .) -}}
{{- end -}}
{{ merge $resources (dict "requests" (dict "memory" (printf "%dMi" (int $request)))) | toYaml }}
{{- end }}

{{/* Redis's maxmemory in MiB. It stays within 3/4 of a memory limit, so that Redis evicts before it is killed. */}}
{{- define "pdserve.redisMebibytes" -}}
{{- $size := .Values.redis.maxMemory | replace "mb" "Mi" | replace "gb" "Gi" | include "pdserve.mebibytes" -}}
{{- with ((.Values.redis.resources).limits).memory -}}
{{- $size = min $size (div (mul (include "pdserve.mebibytes" .) 3) 4) -}}
{{- end -}}
{{ $size }}
{{- end }}
