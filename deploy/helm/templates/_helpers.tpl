{{/* Helpers that serve several components take a list: the root context, then their own arguments. */}}

{{/* An object's name. Argument: its suffix.
A StatefulSet's name may have only 52 characters, so a long release name is cut, and a hash keeps it unique. */}}
{{- define "pdserve.name" -}}
{{- $release := (index . 0).Release.Name -}}
{{- $prefix := contains "pdserve" $release | ternary $release (printf "%s-pdserve" $release) -}}
{{- if gt (len $prefix) 44 -}}
{{- $prefix = printf "%s-%s" (trunc 35 $prefix | trimSuffix "-") (sha256sum $release | trunc 8) -}}
{{- end -}}
{{ $prefix }}-{{ index . 1 }}
{{- end }}

{{- define "pdserve.selector" -}}
app.kubernetes.io/name: pdserve
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* An object's name, namespace and labels. Arguments: the name's suffix, the component and, optionally, more labels. */}}
{{- define "pdserve.metadata" -}}
{{- $root := index . 0 -}}
{{- $labels := include "pdserve.selector" (list $root (index . 2)) | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- if gt (len .) 3 }}{{ $labels = merge $labels (index . 3) }}{{ end -}}
name: {{ include "pdserve.name" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- toYaml $labels | nindent 2 }}
{{- end }}

{{/* The fields that every pod's spec has. Argument: the component's values. */}}
{{- define "pdserve.pod" -}}
{{- $root := index . 0 -}}
{{/* A Service named "pdctl" would otherwise inject PDCTL_PORT=tcp://... */ -}}
enableServiceLinks: false
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (index . 1) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Spreads pods over hosts. Argument: the labels of the pods. */}}
{{- define "pdserve.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- nindent 8 . }}
{{- end }}

{{- define "pdserve.lockedDown" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* A StatefulSet's volume claim template. Arguments: the volume's name and its `persistence` values. */}}
{{- define "pdserve.claimTemplate" -}}
volumeClaimTemplates:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata:
      name: {{ index . 0 }}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with (index . 1).storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests:
          storage: {{ (index . 1).size }}
{{- end }}

{{/* The name and key of a secret. Arguments: the suffix of the generated Secret, and the secret's values. */}}
{{- define "pdserve.secretRef" -}}
{{- $secret := index . 2 -}}
name: {{ $secret.existingSecret | default (include "pdserve.name" .) | quote }}
key: {{ empty $secret.existingSecret | ternary "token" $secret.key | quote }}
{{- end }}

{{/* An environment variable from a Secret. Arguments: those of secretRef, and then the variable's name. */}}
{{- define "pdserve.secretEnv" -}}
- name: {{ index . 3 }}
  valueFrom:
    secretKeyRef: {{- include "pdserve.secretRef" . | nindent 6 }}
{{- end }}

{{/* The values of each pool of nodes, by its name, as JSON. */}}
{{- define "pdserve.pools" -}}
{{- $shared := pick .Values "tensorParallelSize" "nodesPerPod" "maxNodes" "rdma" "nodes" -}}
{{- $pools := dict "nodes" (merge (pick .Values "prefill" "decode" "mixed" "autoscale") $shared) -}}
{{- $none := dict "replicas" 0 -}}
{{- range $name, $own := .Values.extraPools -}}
{{- $defaults := merge (dict "prefill" $none "decode" $none "mixed" $none "autoscale" (dict "min" 1)) $shared -}}
{{- /* The defaults are copied through JSON, since after deepCopy the three roles would still share one map. */ -}}
{{- $_ := set $pools $name (mergeOverwrite (toJson $defaults | fromJson) $own) -}}
{{- end -}}
{{ toJson $pools }}
{{- end }}

{{- define "pdserve.statefulSets" -}}
{{- $names := list -}}
{{- range include "pdserve.pools" . | fromJson | keys | sortAlpha -}}
{{- $names = append $names (include "pdserve.name" (list $ .)) -}}
{{- end -}}
{{ join "," $names }}
{{- end }}

{{- define "pdserve.routerScheme" -}}
{{ empty .Values.router.tls.existingSecret | ternary "http" "https" }}
{{- end }}
