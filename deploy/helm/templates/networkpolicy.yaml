{{- if .Values.networkPolicy.enabled }}
{{- $routers := include "pdserve.selector" (list . "router") }}
{{- $nodes := include "pdserve.selector" (list . "node") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "router" "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $routers | nindent 6 }}
  {{- with .Values.networkPolicy.routerEgress }}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        {{- range $component := list "node" "etcd" "redis" }}
        - podSelector:
            matchLabels: {{- include "pdserve.selector" (list $ $component) | nindent 14 }}
        {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
  ingress:
    # Open by default: pdctl comes through the API server, which no selector can name.
    - ports:
        - port: 8000
      {{- with .Values.networkPolicy.routerFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "nodes" "node") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $nodes | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Every port: KV moves over ephemeral ones, and while nodesPerPod changes, old pods have other gRPC ports.
    - from:
        - podSelector:
            matchLabels: {{- $nodes | nindent 14 }}
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
    - ports:
        - port: 9000
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if not .Values.etcd.external.endpoints }}
{{- $etcd := include "pdserve.selector" (list . "etcd") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "etcd" "etcd") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $etcd | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 2379
      from:
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
        - podSelector:
            matchLabels: {{- $nodes | nindent 14 }}
    - ports:
        - port: 2380
      from:
        - podSelector:
            matchLabels: {{- $etcd | nindent 14 }}
{{- end }}
{{- if include "pdserve.runsRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pdserve.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
{{- end }}
{{- end }}
