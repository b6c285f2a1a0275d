{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "pdserve.metadata" (list . "router" "router") | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      {{- with $ingress.host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $path, $type := dict "/v1" "Prefix" "/health" "Exact" }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service:
                name: {{ include "pdserve.name" (list $ "router") }}
                port:
                  name: http
          {{- end }}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
