{{/* This file names the chart's etcd, and makes its TLS certificate. */}}

{{/*
etcd reads its list of members from flags only at its first start, so growing from one member to three would leave two
separate clusters. Each size therefore has its own name, and starts afresh on its own volumes.
*/}}
{{- define "pdserve.etcdSuffix" -}}
{{ eq (int .Values.etcd.replicas) 1 | ternary "etcd" "etcd3" }}
{{- end }}

{{/* The host names of an etcd's members, separated by commas. Argument: the number of members. */}}
{{- define "pdserve.etcdHosts" -}}
{{- $root := index . 0 -}}
{{- if eq (int (index . 1)) 1 -}}
{{ include "pdserve.name" (list $root "etcd") }}.{{ $root.Release.Namespace }}.svc
{{- else -}}
{{- $name := include "pdserve.name" (list $root "etcd3") -}}
{{ range $i := until 3 }}{{ if $i }},{{ end }}{{ $name }}-{{ $i }}.{{ $name }}.{{ $root.Release.Namespace }}.svc{{ end }}
{{- end -}}
{{- end }}

{{- define "pdserve.etcdEndpoints" -}}
{{- $endpoints := .Values.etcd.external.endpoints -}}
{{- if not $endpoints -}}
{{- $endpoints = list -}}
{{- range include "pdserve.etcdHosts" (list . .Values.etcd.replicas) | splitList "," -}}
{{- $endpoints = append $endpoints (printf "https://%s:2379" .) -}}
{{- end -}}
{{- end -}}
{{ join "," $endpoints }}
{{- end }}

{{/* The Secret with which routers and nodes reach etcd. Empty for an external etcd that needs none. */}}
{{- define "pdserve.etcdTlsSecret" -}}
{{- if .Values.etcd.external.endpoints -}}
{{ .Values.etcd.external.tls.existingSecret }}
{{- else -}}
{{ (.Values.etcd.tls).existingSecret | default (include "pdserve.name" (list . "etcd-tls")) }}
{{- end -}}
{{- end }}

{{/*
The data of a new Secret for etcd. The CA signs only this certificate, and the CA's key is not kept.
The certificate names the hosts of both sizes of etcd, so that it outlasts a change of etcd.replicas. It also names
loopback, for etcdctl in the pod. Nothing would renew it, so it lasts a hundred years.
*/}}
{{- define "pdserve.newEtcdCertificate" -}}
{{- $days := 36500 -}}
{{- $hosts := append (include "pdserve.etcdHosts" (list . 3) | splitList ",") (include "pdserve.etcdHosts" (list . 1)) -}}
{{- $authority := genCA "pdserve etcd authority" $days -}}
{{- $certificate := genSignedCert "pdserve" (list "127.0.0.1") $hosts $days $authority -}}
ca.crt: {{ b64enc $authority.Cert }}
tls.crt: {{ b64enc $certificate.Cert }}
tls.key: {{ b64enc $certificate.Key }}
{{- end }}
