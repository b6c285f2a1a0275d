{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
{{- range $suffix, $component := dict "router" "router" "nodes" "node" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "pdserve.metadata" (list $ $suffix $component $monitor.labels) | nindent 2 }}
spec:
  jobLabel: pdserve.io/job
  selector:
    matchLabels: {{- include "pdserve.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- if and (eq $component "router") $.Values.router.tls.existingSecret }}
      scheme: https
      tlsConfig: {{- toYaml $monitor.tlsConfig | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "pdserve.metadata" (list . "alerts" "monitoring" .Values.monitoring.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "pdserve.metadata" (list . "dashboard" "monitoring" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  pdserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
