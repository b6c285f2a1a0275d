{{- /* Rules that span several values. values.schema.json checks each value alone. */ -}}
{{- with .Values }}
{{- $perPod := int .nodesPerPod }}
{{- $total := add .prefill.replicas .decode.replicas .mixed.replicas }}
{{- $rounded := mul (div (add $total $perPod -1) $perPod) $perPod }}
{{- if eq $total 0 }}
{{- fail "prefill.replicas, decode.replicas and mixed.replicas are all 0; a cluster needs a node" }}
{{- end }}
{{- if gt $rounded (int .maxNodes) }}
{{- fail (printf "the replicas come to %d nodes in whole pods of %d, but maxNodes is %d" $rounded $perPod (int .maxNodes)) }}
{{- end }}
{{- if and .rdma.enabled .rdma.devices (ne (len .rdma.devices) $perPod) }}
{{- fail (printf "rdma.devices must name a NIC for each of a pod's %d nodes; a name may repeat" $perPod) }}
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
