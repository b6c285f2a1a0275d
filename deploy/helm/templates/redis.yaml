{{- if .Values.redis.enabled }}
{{- $selector := include "pdserve.selector" (list . "redis") -}}
apiVersion: v1
kind: Service
metadata: {{- include "pdserve.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - name: redis
      port: 6379
      targetPort: redis
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  # Two behind one Service would each hold half of the keys.
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "pdserve.pod" (list . .Values.redis) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Redis reads no variables, but it replaces its command line as it starts.
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD), --maxmemory, {{ .Values.redis.maxMemory }}, --maxmemory-policy, allkeys-lru]
          env: {{- include "pdserve.secretEnv" (list . "redis-password" .Values.redis.password "REDIS_PASSWORD") | nindent 12 }}
          ports:
            - name: redis
              containerPort: 6379
          readinessProbe:
            tcpSocket:
              port: redis
            periodSeconds: 5
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext: {{- include "pdserve.lockedDown" . | nindent 12 }}
{{- end }}
