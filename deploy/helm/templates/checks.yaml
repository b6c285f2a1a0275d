{{- /* This file checks the rules that involve several values. values.schema.json checks each value alone. */ -}}
{{- range $name, $_ := .Values.extraPools }}
{{- if or (not (regexMatch "^[a-z][a-z0-9]{0,6}$" $name)) (has $name (list "nodes" "router" "etcd" "etcd3" "redis")) }}
{{- fail (printf "extraPools.%s: a pool's name is a small letter and up to 6 more or digits, and not nodes, router, etcd, etcd3 or redis" $name) }}
{{- end }}
{{- end }}
{{- range $name, $pool := include "pdserve.pools" . | fromJson }}
{{- $where := eq $name "nodes" | ternary "" (printf "extraPools.%s: " $name) }}
{{- $perPod := int .nodesPerPod }}
{{- $total := add .prefill.replicas .decode.replicas .mixed.replicas }}
{{- $rounded := mul (div (add $total $perPod -1) $perPod) $perPod }}
{{- if eq $total 0 }}
{{- fail (printf "%sprefill.replicas, decode.replicas and mixed.replicas are all 0; a %s needs a node" $where (empty $where | ternary "cluster" "pool")) }}
{{- end }}
{{- if gt $rounded (int .maxNodes) }}
{{- fail (printf "%sthe replicas come to %d nodes in whole pods of %d, but maxNodes is %d" $where $rounded $perPod (int .maxNodes)) }}
{{- end }}
{{- $gpus := mul $perPod .tensorParallelSize }}
{{- if and .rdma.enabled .rdma.devices (ne (len .rdma.devices) $gpus) }}
{{- fail (printf "%srdma.devices must name a NIC for each of a pod's %d GPUs; a name may repeat" $where $gpus) }}
{{- end }}
{{- if .autoscale.enabled }}
{{- $most := int (.autoscale.max | default .maxNodes) }}
{{- if not $.Values.slo.ttftMs }}
{{- fail (printf "%sautoscale.enabled needs an SLO to scale for: set slo.ttftMs and slo.itlMs" $where) }}
{{- end }}
{{- if gt $most (int .maxNodes) }}
{{- fail (printf "%sautoscale.max is %d, but maxNodes is %d" $where $most (int .maxNodes)) }}
{{- end }}
{{- if gt (int .autoscale.min) (mul (div $most $perPod) $perPod) }}
{{- fail (printf "%sno total from autoscale.min (%d) to autoscale.max (%d) fills whole pods of %d" $where (int .autoscale.min) $most $perPod) }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values }}
{{- if ne (empty .slo.ttftMs) (empty .slo.itlMs) }}
{{- fail "slo.ttftMs and slo.itlMs go together" }}
{{- end }}
{{- if and .modelCache.existingClaim .modelCache.persistence.enabled }}
{{- fail "give modelCache.existingClaim or modelCache.persistence.enabled, not both" }}
{{- end }}
{{- if ne (empty .grpcTls.existingSecret) (empty .grpcTls.serverName) }}
{{- fail "grpcTls.existingSecret and grpcTls.serverName go together" }}
{{- end }}
{{- with .etcd }}
{{- if and (not .external.endpoints) (gt (int .replicas) 1) (not .persistence.enabled) }}
{{- fail "three etcd members need etcd.persistence.enabled: a member that lost its data could not rejoin" }}
{{- end }}
{{- if and .external.endpoints (.tls).existingSecret }}
{{- fail "etcd.tls is for the chart's own etcd; with etcd.external.endpoints, give etcd.external.tls" }}
{{- end }}
{{- with .external }}
{{- if and (not .endpoints) (or .user .tls.existingSecret) }}
{{- fail "etcd.external has credentials but no endpoints" }}
{{- end }}
{{- if ne (empty .user) (empty .password.existingSecret) }}
{{- fail "etcd.external.user and etcd.external.password.existingSecret go together" }}
{{- end }}
{{- if and .tls.clientCertificate (not .tls.existingSecret) }}
{{- fail "etcd.external.tls.clientCertificate needs etcd.external.tls.existingSecret" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
