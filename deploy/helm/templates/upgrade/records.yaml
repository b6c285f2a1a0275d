{{- /*
An etcd without a volume restarts empty. Routers normally put its records back, but the old routers have no
certificate for the new etcd. So a hook saves the records in a ConfigMap, and a Job of the upgrade writes them
to the new etcd.
*/}}
{{- $statefulSetUid := include "pdserve.plainEtcd" . }}
{{- if and $statefulSetUid (not .Values.etcd.persistence.enabled) }}
{{- $configMap := include "pdserve.name" (list . "etcd-records") }}
{{- $patch := dict "apiGroups" (list "") "resources" (list "configmaps") "verbs" (list "patch") "resourceNames" (list $configMap) }}
{{ include "pdserve.hookAccount" (list . "save-records" "pre-upgrade" (list $patch)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pdserve.metadata" (list . "etcd-records" "upgrade") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
  # It must outlast the hooks, and Helm would leave it behind when the release is uninstalled.
  ownerReferences:
    - apiVersion: apps/v1
      kind: StatefulSet
      name: {{ include "pdserve.name" (list . "etcd") }}
      uid: {{ quote $statefulSetUid }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pdserve.hookMetadata" (list . "save-records" "pre-upgrade" 0) | nindent 2 }}
spec:
  {{- include "pdserve.upgradeJob" (list . .Values.router) | nindent 2 }}
      serviceAccountName: {{ include "pdserve.name" (list . "save-records") }}
      containers:
        - {{- include "pdserve.scriptContainer" (list . "files/carry_records.py") | nindent 10 }}
          args:
            - save
            - {{ include "pdserve.plainEtcdEndpoints" . }}
            - /pdserve/{{ .Release.Namespace }}.{{ .Release.Name }}/
            - {{ $configMap }}
---
{{- /* This Job is not a hook, because with --wait a hook would run only after the whole rollout. */}}
apiVersion: batch/v1
kind: Job
metadata: {{- include "pdserve.metadata" (list . "restore-records" "upgrade") | nindent 2 }}
spec:
  {{- include "pdserve.upgradeJob" (list . .Values.router) | nindent 2 }}
      automountServiceAccountToken: false
      containers:
        - {{- include "pdserve.scriptContainer" (list . "files/carry_records.py") | nindent 10 }}
          args:
            - restore
            - {{ include "pdserve.etcdEndpoints" . }}
            - /etc/pdserve/etcd
            - /etc/pdserve/records
          volumeMounts:
            - name: etcd-tls
              mountPath: /etc/pdserve/etcd
              readOnly: true
            - name: records
              mountPath: /etc/pdserve/records
              readOnly: true
      volumes:
        - name: etcd-tls
          secret:
            secretName: {{ include "pdserve.etcdTlsSecret" . | quote }}
        - name: records
          configMap:
            name: {{ $configMap }}
            optional: true
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.metadata" (list . "restore-records" "upgrade") | nindent 2 }}
spec: {{- include "pdserve.upgradePolicy" . | nindent 2 }}
{{- end }}
{{- end }}
