{{- /* This is added only if etcd already has a policy. As the only policy, it would shut routers and nodes out. */}}
{{- $policy := include "pdserve.name" (list . "etcd") }}
{{- if and (include "pdserve.plainEtcd" .) (lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace $policy) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pdserve.hookMetadata" (list . "upgrade-hooks" "pre-upgrade" -1) | nindent 2 }}
spec: {{- include "pdserve.upgradePolicy" . | nindent 2 }}
{{- end }}
