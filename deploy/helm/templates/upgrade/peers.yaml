{{- /*
Three members that first started without TLS have each other's http:// addresses in their data, where no flag changes
them. These hooks add the https:// addresses, so that the members keep their quorum as they restart. The http://
addresses stay, for the members that are yet to restart and for a rollback.
*/}}
{{- if and (gt (int .Values.etcd.replicas) 1) (include "pdserve.plainEtcd" .) }}
{{- range $i, $host := include "pdserve.etcdHosts" (list . 3) | splitList "," }}
{{- $plainUrl := printf "http://%s:2380" $host }}
{{- /* etcd derives a founding member's id from its peer URL and the default cluster token. */}}
{{- $memberId := printf "%setcd-cluster" $plainUrl | sha1sum | trunc 16 }}
---
{{- /* These Jobs run one after another, because etcd accepts only one change of its members at a time. */}}
apiVersion: batch/v1
kind: Job
metadata: {{- include "pdserve.hookMetadata" (list $ (printf "add-peer-url-%d" $i) "pre-upgrade" $i) | nindent 2 }}
spec:
  {{- include "pdserve.upgradeJob" (list $ $.Values.etcd) | nindent 2 }}
      automountServiceAccountToken: false
      containers:
        - name: etcdctl
          image: {{ quote $.Values.etcd.image }}
          command:
            - etcdctl
            - --endpoints={{ include "pdserve.plainEtcdEndpoints" $ }}
            - --command-timeout=30s
            - member
            - update
            - {{ quote $memberId }}
            - --peer-urls={{ $plainUrl }},https://{{ $host }}:2380
          resources: {{- toYaml $.Values.etcd.resources | nindent 12 }}
          securityContext: {{- include "pdserve.lockedDown" $ | nindent 12 }}
{{- end }}
{{- end }}
