apiVersion: v1
kind: Service
metadata: {{- include "pdserve.metadata" (list . "nodes" "node" (dict "pdserve.io/job" "pdserve-node")) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "pdserve.selector" (list . "node") | nindent 4 }}
  ports:
    - name: http
      port: 9000
      targetPort: http
{{- range $name, $pool := include "pdserve.pools" . | fromJson }}
{{- with $ }}
{{- $nodes := $pool.nodes }}
{{- $label := printf "pdserve.io/pool: %q" $name }}
{{- $rdma := $pool.rdma.enabled | ternary $pool.rdma dict }}

{{- $devices := deepCopy ($rdma.resources | default dict) }}
{{- if .Values.gpu.enabled }}{{ $_ := set $devices .Values.gpu.resource (mul $pool.nodesPerPod $pool.tensorParallelSize) }}{{ end }}
{{- $resources := deepCopy ($nodes.resources | default dict) }}
{{- if $devices }}{{ $_ := set $resources "limits" (merge $devices ($resources.limits | default dict)) }}{{ end }}

{{- $annotations := deepCopy $nodes.podAnnotations }}
{{- with $rdma.networks }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" . }}{{ end }}

{{- $security := include "pdserve.lockedDown" . | fromYaml }}
{{- /* The cuda image writes new kernels beside its precompiled ones. A volume there would hide those. */}}
{{- $_ := set $security "readOnlyRootFilesystem" (not .Values.gpu.enabled) }}
{{- if $rdma.ipcLock }}{{ $_ := set $security.capabilities "add" (list "IPC_LOCK") }}{{ end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "pdserve.metadata" (list . $name "node") | nindent 2 }}
  # For the leading router. They are not on the pods, so a change restarts nothing.
  annotations:
    pdserve.io/first-counts: "prefill={{ int $pool.prefill.replicas }} decode={{ int $pool.decode.replicas }} mixed={{ int $pool.mixed.replicas }}"
    pdserve.io/nodes-per-pod: "{{ int $pool.nodesPerPod }}"
    pdserve.io/max-nodes: "{{ int $pool.maxNodes }}"
    pdserve.io/tensor-parallel-size: "{{ int $pool.tensorParallelSize }}"
    {{- if $pool.autoscale.enabled }}
    pdserve.io/autoscale-min: "{{ int $pool.autoscale.min }}"
    pdserve.io/autoscale-max: "{{ int ($pool.autoscale.max | default $pool.maxNodes) }}"
    {{- end }}
spec:
  # No replicas: the leading router owns that field, so an upgrade neither resets it nor conflicts on it.
  serviceName: {{ include "pdserve.name" (list . "nodes") }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: RollingUpdate
    {{- if include "pdserve.hasEarlierRouters" . }}
    # The first pod serves the earlier routers until they are gone. The hook in upgrade/nodes.yaml then releases it.
    rollingUpdate:
      partition: 1
    {{- end }}
  selector:
    matchLabels:
      {{- include "pdserve.selector" (list . "node") | nindent 6 }}
      {{ $label }}
  {{- if .Values.modelCache.persistence.enabled }}
  {{- include "pdserve.claimTemplate" (list "model-cache" .Values.modelCache.persistence) | nindent 2 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "pdserve.podLabels" (list . "node" $nodes) | nindent 8 }}
        {{ $label }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "pdserve.pod" (list . $nodes) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "pdserve.graceSeconds" . }}
      containers:
        - name: node
          image: {{ printf "%s:%s" .Values.image.repository (.Values.gpu.enabled | ternary .Values.image.cudaTag .Values.image.cpuTag) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - pdctl
            - node
            - --count={{ int $pool.nodesPerPod }}
            - --tensor-parallel-size={{ int $pool.tensorParallelSize }}
            - {{ printf "--model=%s" .Values.model | quote }}
            {{- with .Values.revision }}
            - {{ printf "--revision=%s" . | quote }}
            {{- end }}
            {{- with .Values.servedModelName }}
            {{- if kindIs "slice" . }}
            - --served-model-name
            {{- range . }}
            - {{ quote . }}
            {{- end }}
            {{- else }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- end }}
            - --host=0.0.0.0
            {{- with $rdma.advertiseInterface }}
            - {{ printf "--advertise-interface=%s" . | quote }}
            {{- else }}
            - --advertise-host=$(POD_IP)
            {{- end }}
            - --node-port=7000
            - --http-port=9000
            {{- if .Values.gpu.enabled }}
            {{- /* With --backend=auto, a pod that cannot see its GPU would serve from the CPU and look healthy. */}}
            - --backend=cuda
            {{- end }}
            {{- with .Values.transferProtocols }}
            - --cache-transfer-protocol={{ join "," . }}
            {{- end }}
            {{- with $rdma.devices }}
            - {{ printf "--rdma-devices=%s" (join "," .) | quote }}
            {{- end }}
            {{- include "pdserve.memberArgs" . | nindent 12 }}
            {{- range $nodes.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- include "pdserve.memberEnv" . | nindent 12 }}
            {{- if not (kindIs "invalid" $rdma.gidIndex) }}
            - name: UCX_IB_GID_INDEX
              value: "{{ int $rdma.gidIndex }}"
            {{- end }}
            {{- with $nodes.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 9000
            {{- range $i := until (int $pool.nodesPerPod) }}
            - name: grpc-{{ $i }}
              containerPort: {{ add 7000 $i }}
            {{- end }}
          {{- /* /live answers while the model loads, so no probe limits how long that takes. */}}
          startupProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- toYaml $security | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
            {{- include "pdserve.memberMounts" . | nindent 12 }}
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ $nodes.shmSize }}
        {{- if not .Values.modelCache.persistence.enabled }}
        {{- include "pdserve.modelCacheVolume" . | nindent 8 }}
        {{- end }}
        {{- include "pdserve.memberVolumes" . | nindent 8 }}
{{- end }}
{{- end }}
