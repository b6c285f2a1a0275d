{{/* Router and node pods share these templates. None may depend on the model, or changing it would restart routers. */}}

{{- define "pdserve.memberArgs" -}}
- {{ printf "--etcd=%s" (include "pdserve.etcdEndpoints" .) | quote }}
- --cluster-name={{ .Release.Namespace }}.{{ .Release.Name }}
- --drain-timeout-s={{ int .Values.drainTimeoutSeconds }}
- --log-level={{ .Values.logLevel }}
{{- with .Values.etcd.external }}
{{- if .user }}
- {{ printf "--etcd-user=%s" .user | quote }}
{{- end }}
{{- if include "pdserve.etcdTlsSecret" $ }}
- --etcd-ca-file=/etc/pdserve/etcd/ca.crt
{{- end }}
{{- if or .tls.clientCertificate (not .endpoints) }}
- --etcd-cert-file=/etc/pdserve/etcd/tls.crt
- --etcd-key-file=/etc/pdserve/etcd/tls.key
{{- end }}
{{- end }}
{{- if .Values.grpcTls.existingSecret }}
- --grpc-ca-file=/etc/pdserve/grpc/ca.crt
- --grpc-cert-file=/etc/pdserve/grpc/tls.crt
- --grpc-key-file=/etc/pdserve/grpc/tls.key
- {{ printf "--grpc-server-name=%s" .Values.grpcTls.serverName | quote }}
{{- end }}
{{- end }}

{{- define "pdserve.memberEnv" -}}
- name: POD_NAME
  valueFrom:
    fieldRef:
      fieldPath: metadata.name
- name: HF_HOME
  value: /var/cache/huggingface
{{ include "pdserve.secretEnv" (list . "cluster-token" .Values.secrets.clusterToken "PDCTL_CLUSTER_TOKEN") }}
{{- if .Values.secrets.hubToken.existingSecret }}
{{ include "pdserve.secretEnv" (list . "" .Values.secrets.hubToken "HF_TOKEN") }}
{{- end }}
{{- if .Values.etcd.external.user }}
{{ include "pdserve.secretEnv" (list . "" .Values.etcd.external.password "PDCTL_ETCD_PASSWORD") }}
{{- end }}
{{- end }}

{{- define "pdserve.memberMounts" -}}
- name: model-cache
  mountPath: /var/cache/huggingface
- name: home
  mountPath: /home/pdserve
- name: tmp
  mountPath: /tmp
{{- if include "pdserve.etcdTlsSecret" . }}
- name: etcd-tls
  mountPath: /etc/pdserve/etcd
  readOnly: true
{{- end }}
{{- if .Values.grpcTls.existingSecret }}
- name: grpc-tls
  mountPath: /etc/pdserve/grpc
  readOnly: true
{{- end }}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Every shared volume except the model cache, which a node pod may get from a claim template instead. */}}
{{- define "pdserve.memberVolumes" -}}
- name: home
  emptyDir: {}
- name: tmp
  emptyDir: {}
{{- with include "pdserve.etcdTlsSecret" . }}
- name: etcd-tls
  secret:
    secretName: {{ quote . }}
{{- end }}
{{- with .Values.grpcTls.existingSecret }}
- name: grpc-tls
  secret:
    secretName: {{ quote . }}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "pdserve.modelCacheVolume" -}}
- name: model-cache
  {{- with .Values.modelCache.existingClaim }}
  persistentVolumeClaim:
    claimName: {{ quote . }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/* Raise this when the routers of one release cannot use the nodes of the next. An upgrade then restarts both. */}}
{{- define "pdserve.protocol" }}4{{ end }}

{{/* The labels of a router or node pod. Arguments: the component and its values. */}}
{{- define "pdserve.podLabels" -}}
{{- $protocol := dict "pdserve.io/protocol" (include "pdserve.protocol" .) -}}
{{ merge (include "pdserve.selector" . | fromYaml) $protocol (index . 2).podLabels | toYaml }}
{{- end }}

{{/* How long Kubernetes waits before it kills a process: the drain timeout, plus time to leave etcd and exit. */}}
{{- define "pdserve.graceSeconds" -}}
{{ add .Values.drainTimeoutSeconds 15 }}
{{- end }}
