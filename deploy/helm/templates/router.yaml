{{- $router := .Values.router }}
{{- $selector := include "pdserve.selector" (list . "router") }}
{{- $keys := .Values.secrets.apiKeys }}
{{- $scheme := include "pdserve.routerScheme" . }}
{{- $admin := include "pdserve.secretRef" (list . "admin-token" .Values.secrets.adminToken) | fromYaml }}
{{- $forPdctl := dict "pdserve.io/admin-secret" $admin.name "pdserve.io/admin-secret-key" $admin.key "pdserve.io/scheme" $scheme -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "pdserve.metadata" (list . "router" "router" (dict "pdserve.io/job" "pdserve-router")) | nindent 2 }}
  annotations: {{- merge $forPdctl $router.service.annotations | toYaml | nindent 4 }}
spec:
  type: {{ $router.service.type }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - name: http
      port: {{ $router.service.port }}
      targetPort: http
      appProtocol: {{ $scheme }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" (list . "router" "router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdserve.podLabels" (list . "router" $router) | nindent 8 }}
      {{- with $router.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "pdserve.pod" (list . $router) | nindent 6 }}
      {{- include "pdserve.spread" $selector | nindent 6 }}
      serviceAccountName: {{ include "pdserve.name" (list . "router") }}
      terminationGracePeriodSeconds: {{ add (include "pdserve.graceSeconds" .) $router.preStopSeconds }}
      containers:
        - name: router
          image: {{ include "pdserve.routerImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - pdctl
            - router
            - --host=0.0.0.0
            - --port=8000
            - --statefulset={{ include "pdserve.statefulSets" . }}
            - --workers={{ int $router.workers }}
            - --node-wait-s={{ int $router.nodeWaitSeconds }}
            {{- with .Values.slo }}
            {{- if .ttftMs }}
            - --slo-ttft-ms={{ .ttftMs }}
            - --slo-itl-ms={{ .itlMs }}
            - --min-prefill={{ int .minPrefill }}
            - --min-decode={{ int .minDecode }}
            - --min-mixed={{ int .minMixed }}
            {{- end }}
            {{- end }}
            {{- with ($router.media).allowedDomains }}
            - {{ printf "--allowed-media-domains=%s" (join "," .) | quote }}
            {{- end }}
            {{- if $keys.existingSecret }}
            - {{ printf "--api-keys-file=/etc/pdserve/keys/%s" $keys.key | quote }}
            {{- end }}
            {{- if $router.tls.existingSecret }}
            - --ssl-certfile=/etc/pdserve/https/tls.crt
            - --ssl-keyfile=/etc/pdserve/https/tls.key
            {{- end }}
            {{- include "pdserve.memberArgs" . | nindent 12 }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "pdserve.memberEnv" . | nindent 12 }}
            {{- include "pdserve.secretEnv" (list . "admin-token" .Values.secrets.adminToken "PDCTL_ADMIN_TOKEN") | nindent 12 }}
            {{- if or .Values.secrets.apiKey.enabled .Values.secrets.apiKey.existingSecret }}
            {{- include "pdserve.secretEnv" (list . "api-key" .Values.secrets.apiKey "PDCTL_API_KEY") | nindent 12 }}
            {{- end }}
            {{- if include "pdserve.runsRedis" . }}
            {{- include "pdserve.secretEnv" (list . "redis-password" .Values.redis.password "REDIS_PASSWORD") | nindent 12 }}
            - name: PDCTL_REDIS
              value: redis://:$(REDIS_PASSWORD)@{{ include "pdserve.name" (list . "redis") }}.{{ .Release.Namespace }}.svc:6379/0
            {{- else if .Values.redis.externalUrl.existingSecret }}
            {{- include "pdserve.secretEnv" (list . "" .Values.redis.externalUrl "PDCTL_REDIS") | nindent 12 }}
            {{- end }}
            {{- with $router.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
          {{- /* The probes use /live and not /health. A router with no node must stay in the Service, so that
          requests can wait for a node and pdctl still works. */}}
          {{- $live := dict "path" "/live" "port" "http" "scheme" (upper $scheme) | toYaml }}
          startupProbe:
            httpGet: {{- $live | nindent 14 }}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {{- $live | nindent 14 }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{- $live | nindent 14 }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if $router.preStopSeconds }}
          lifecycle:
            preStop:
              sleep:
                seconds: {{ $router.preStopSeconds }}
          {{- end }}
          {{- $workerMib := ternary 2048 1024 (($router.media).reserveMemory | default false) }}
          resources: {{- include "pdserve.withMemoryRequest" (list $router.resources (mul $router.workers $workerMib)) | nindent 12 }}
          securityContext: {{- include "pdserve.lockedDown" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "pdserve.memberMounts" . | nindent 12 }}
            {{- if $router.tls.existingSecret }}
            - name: https
              mountPath: /etc/pdserve/https
              readOnly: true
            {{- end }}
            {{- if $keys.existingSecret }}
            {{- /* This mount has no subPath, with which the file would not be updated when its Secret changes. */}}
            - name: keys
              mountPath: /etc/pdserve/keys
              readOnly: true
            {{- end }}
      volumes:
        {{- include "pdserve.modelCacheVolume" . | nindent 8 }}
        {{- include "pdserve.memberVolumes" . | nindent 8 }}
        {{- with $keys.existingSecret }}
        - name: keys
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with $router.tls.existingSecret }}
        - name: https
          secret:
            secretName: {{ quote . }}
        {{- end }}
