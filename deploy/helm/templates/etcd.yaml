{{- if not .Values.etcd.external.endpoints }}
{{- $etcd := .Values.etcd }}
{{- $suffix := include "pdserve.etcdSuffix" . }}
{{- $name := include "pdserve.name" (list . $suffix) }}
{{- $service := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $selector := printf "%s\npdserve.io/etcd: %s" (include "pdserve.selector" (list . "etcd")) $suffix }}
{{- $alone := eq (int $etcd.replicas) 1 -}}
apiVersion: v1
kind: Service
metadata: {{- include "pdserve.metadata" (list . $suffix "etcd") | nindent 2 }}
spec:
  {{- if not $alone }}
  # Members must find each other by name before any of them is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - name: client
      port: 2379
      targetPort: client
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "pdserve.metadata" (list . $suffix "etcd") | nindent 2 }}
spec:
  replicas: {{ $etcd.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  {{- if $etcd.persistence.enabled }}
  # A later install under this name must not inherit this one's counts and members.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete
    whenScaled: Retain
  {{- include "pdserve.claimTemplate" (list "data" $etcd.persistence) | nindent 2 }}
  {{- end }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "pdserve.pod" (list . $etcd) | nindent 6 }}
      {{- include "pdserve.spread" $selector | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: etcd
          image: {{ quote $etcd.image }}
          command:
            - etcd
            - --name=$(POD_NAME)
            # etcd wants a folder that only it can read, which the root of a volume is not.
            - --data-dir=/var/lib/etcd/data
            - --logger=zap
            - --auto-compaction-retention=1h
            # Both ports ask for a certificate from the first connection on. A password would be part of the data, and
            # so be missing each time that etcd starts empty.
            {{- range $port := list "" "peer-" }}
            - --{{ $port }}client-cert-auth
            - --{{ $port }}trusted-ca-file=/etc/pdserve/etcd/ca.crt
            - --{{ $port }}cert-file=/etc/pdserve/etcd/tls.crt
            - --{{ $port }}key-file=/etc/pdserve/etcd/tls.key
            {{- end }}
            - --listen-client-urls=https://0.0.0.0:2379
            {{- if $alone }}
            - --advertise-client-urls=https://{{ $service }}:2379
            - --listen-peer-urls=https://127.0.0.1:2380
            - --initial-advertise-peer-urls=https://127.0.0.1:2380
            - --initial-cluster=$(POD_NAME)=https://127.0.0.1:2380
            {{- else }}
            - --advertise-client-urls=https://$(POD_NAME).{{ $service }}:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $service }}:2380
            - --initial-cluster={{ range $i := until 3 }}{{ if $i }},{{ end }}{{ $name }}-{{ $i }}=https://{{ $name }}-{{ $i }}.{{ $service }}:2380{{ end }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # For etcdctl, in the probe and under `kubectl exec`.
            - name: ETCDCTL_ENDPOINTS
              value: https://127.0.0.1:2379
            - name: ETCDCTL_CACERT
              value: /etc/pdserve/etcd/ca.crt
            - name: ETCDCTL_CERT
              value: /etc/pdserve/etcd/tls.crt
            - name: ETCDCTL_KEY
              value: /etc/pdserve/etcd/tls.key
          ports:
            - name: client
              containerPort: 2379
          {{- /* There is no liveness probe, since this check fails without a quorum, which a restart delays. */}}
          readinessProbe:
            # The kubelet has no certificate for an HTTP probe.
            exec:
              command: [etcdctl, endpoint, health]
            periodSeconds: 3
            timeoutSeconds: 5
          resources: {{- toYaml $etcd.resources | nindent 12 }}
          securityContext: {{- include "pdserve.lockedDown" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /var/lib/etcd
            - name: tls
              mountPath: /etc/pdserve/etcd
              readOnly: true
      volumes:
        - name: tls
          secret:
            secretName: {{ include "pdserve.etcdTlsSecret" . | quote }}
        {{- if not $etcd.persistence.enabled }}
        - name: data
          emptyDir: {}
        {{- end }}
{{- end }}
