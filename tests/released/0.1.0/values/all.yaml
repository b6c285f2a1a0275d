autoscale:
  enabled: false
  max: null
  min: 1
decode:
  replicas: 1
disruptionBudgets:
  enabled: true
drainTimeoutSeconds: 120
etcd:
  affinity: {}
  external:
    endpoints: []
    password:
      existingSecret: ''
      key: password
    tls:
      clientCertificate: false
      existingSecret: ''
    user: ''
  image: quay.io/coreos/etcd:v3.5.21
  nodeSelector: {}
  persistence:
    enabled: false
    size: 2Gi
    storageClass: ''
  priorityClassName: ''
  replicas: 1
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  tolerations: []
extraPools: {}
extraVolumeMounts: []
extraVolumes: []
gpu:
  enabled: true
  resource: nvidia.com/gpu
grpcTls:
  existingSecret: ''
  serverName: ''
image:
  cpuTag: cpu
  cudaTag: cuda
  pullPolicy: IfNotPresent
  pullSecrets: []
  repository: pdserve
  routerTag: ''
ingress:
  annotations: {}
  className: ''
  enabled: false
  host: ''
  tlsSecret: ''
logLevel: info
maxNodes: 64
mixed:
  replicas: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct
modelCache:
  existingClaim: ''
  persistence:
    enabled: false
    size: 100Gi
    storageClass: ''
monitoring:
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: '1'
  prometheusRule:
    enabled: false
    labels: {}
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
    tlsConfig: {}
networkPolicy:
  enabled: true
  metricsFrom: []
  routerFrom: []
nodes:
  affinity: {}
  extraArgs: []
  extraEnv: []
  nodeSelector: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ''
  resources:
    requests:
      cpu: '1'
      memory: 2Gi
  runtimeClassName: ''
  shmSize: 8Gi
  tolerations: []
nodesPerPod: 1
podSecurityContext:
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  runAsGroup: 10001
  runAsNonRoot: true
  runAsUser: 10001
  seccompProfile:
    type: RuntimeDefault
prefill:
  replicas: 1
rdma:
  advertiseInterface: ''
  devices: []
  enabled: false
  gidIndex: null
  ipcLock: true
  networks: ''
  resources: {}
redis:
  affinity: {}
  enabled: false
  externalUrl:
    existingSecret: ''
    key: url
  image: redis:7.4-alpine
  maxMemory: 192mb
  nodeSelector: {}
  password:
    existingSecret: ''
    key: password
  priorityClassName: ''
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  tolerations: []
revision: ''
router:
  affinity: {}
  extraArgs: []
  extraEnv: []
  nodeSelector: {}
  nodeWaitSeconds: 900
  podAnnotations: {}
  podLabels: {}
  preStopSeconds: 5
  priorityClassName: ''
  replicas: 2
  resources:
    requests:
      cpu: 500m
      memory: 512Mi
  service:
    annotations: {}
    port: 8000
    type: ClusterIP
  tls:
    existingSecret: ''
  tolerations: []
  workers: 1
secrets:
  adminToken:
    existingSecret: ''
    key: token
  apiKey:
    enabled: false
    existingSecret: ''
    key: token
  apiKeys:
    existingSecret: ''
    key: keys.yaml
  clusterToken:
    existingSecret: ''
    key: token
  hubToken:
    existingSecret: ''
    key: token
servedModelName: ''
slo:
  itlMs: null
  minDecode: 0
  minMixed: 0
  minPrefill: 0
  ttftMs: null
tensorParallelSize: 1
transferProtocols: []
