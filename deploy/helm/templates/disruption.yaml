{{- if .Values.disruptionBudgets.enabled }}
{{- $components := dict "router" "router" "nodes" "node" }}
{{- if and (not .Values.etcd.external.endpoints) (gt (int .Values.etcd.replicas) 1) }}
{{- $_ := set $components "etcd" "etcd" }}
{{- end }}
{{- range $suffix, $component := $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pdserve.metadata" (list $ $suffix $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that never becomes ready must not block the drain of its host.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdserve.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
