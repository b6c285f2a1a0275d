{{- if include "pdserve.runsRedis" . }}
{{- $maxMemory := include "pdserve.redisMebibytes" . }}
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
          # Redis reads no variables, and the host's users can read a command line, so the password goes to its input.
          # A blank one would turn authentication off. The other characters would change the URL that routers get.
          command:
            - sh
            - -c
            - |
              case "$REDIS_PASSWORD" in
                "" | *[[:space:]\"\\/?#%]*)
                  printf '%s\n' 'error: redis.password is blank, or holds white space or one of " \ / ? # %' >&2
                  exit 1
                  ;;
              esac
              exec redis-server - "$@" <<END
              requirepass "$REDIS_PASSWORD"
              END
            - start-redis
          args: [--save, "", --maxmemory, {{ $maxMemory }}mb, --maxmemory-policy, allkeys-lru]
          env: {{- include "pdserve.secretEnv" (list . "redis-password" .Values.redis.password "REDIS_PASSWORD") | nindent 12 }}
          ports:
            - name: redis
              containerPort: 6379
          readinessProbe:
            tcpSocket:
              port: redis
            periodSeconds: 5
          resources: {{- include "pdserve.withMemoryRequest" (list .Values.redis.resources (div (mul $maxMemory 4) 3)) | nindent 12 }}
          securityContext: {{- include "pdserve.lockedDown" . | nindent 12 }}
{{- end }}
