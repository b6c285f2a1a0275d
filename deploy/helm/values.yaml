# A Hugging Face name, or a folder on one of extraVolumes. A change replaces the node pods, and no router.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The branch, tag or commit on the hub.
revision: ""
# The model's name in the API, or a list of names. Default: the value of `model`.
servedModelName: ""

# The initial number of nodes in each role. `pdctl scale` overrides them until one of these values changes.
prefill:
  replicas: 1
decode:
  replicas: 1
mixed:
  replicas: 0
# The number of GPUs for each node.
tensorParallelSize: 1
# Nodes in one pod exchange KV over NVLink or shared memory. Totals round up to whole pods.
nodesPerPod: 1
# `pdctl scale` refuses a larger total.
maxNodes: 64

# With both targets set, the planner moves nodes among the roles, and the counts above are only where it starts.
slo:
  # The targets for the time to first token (TTFT) and the inter-token latency (ITL).
  ttftMs: null
  itlMs: null
  # The fewest nodes that the planner leaves in each role, over all pools.
  minPrefill: 0
  minDecode: 0
  minMixed: 0

# Lets the planner add and remove pods too. `pdctl autoscale` overrides these values until one of them changes.
autoscale:
  enabled: false
  # The bounds count nodes, not pods. The default of `max` is maxNodes.
  min: 1
  max: null

# Further pools of nodes, each in its own StatefulSet. The values above describe the pool named `nodes`.
# A pool has its own prefill, decode, mixed and autoscale. It takes tensorParallelSize, nodesPerPod, maxNodes, rdma
# and nodes from the top level, except for what it sets. A name has at most 7 letters and digits.
#   extraPools:
#     wide: {tensorParallelSize: 2, prefill: {replicas: 4}}
extraPools: {}

# No image is published: build the Dockerfile's targets and push them to a repository of your own.
image:
  repository: pdserve
  # The tags for nodes without a GPU, and for nodes with one.
  cpuTag: cpu
  cudaTag: cuda
  # The tag of the smaller `router` target. Default: routers run cpuTag.
  routerTag: ""
  pullPolicy: IfNotPresent
  # The names of image pull Secrets. The etcd and Redis pods use them too.
  pullSecrets: []

gpu:
  # Request GPUs for each node, and run the cuda image.
  enabled: true
  resource: nvidia.com/gpu

# The transports that KV may take, from ipc, rdma, ucx and tcp. Default: ipc, rdma and tcp.
transferProtocols: []

rdma:
  enabled: false
  # What each node pod asks of the RDMA device plugin, such as {rdma/hca_shared: 1}.
  resources: {}
  # The value of the k8s.v1.cni.cncf.io/networks annotation, which attaches secondary networks.
  networks: ""
  # Advertise the address of this interface, such as net1, in place of the pod's. Routers must reach it too.
  advertiseInterface: ""
  # The NIC of each GPU of a pod, in order. A name may repeat.
  devices: []
  # UCX_IB_GID_INDEX, for RoCE. Default: UCX's choice.
  gidIndex: null
  # Adds the IPC_LOCK capability, which only the `privileged` Pod Security level allows.
  ipcLock: true

# How long a stopping router or node waits for its streams to finish.
drainTimeoutSeconds: 120
logLevel: info

# A secret with no existingSecret is generated once, and kept through upgrades. `key` is the key in existingSecret.
secrets:
  adminToken:
    existingSecret: ""
    key: token
  clusterToken:
    existingSecret: ""
    key: token
  # /v1 is open unless this is enabled or names a Secret.
  apiKey:
    enabled: false
    existingSecret: ""
    key: token
  # A file of keys, each with its limits. Routers follow changes to it without a restart. Never generated.
  apiKeys:
    existingSecret: ""
    key: keys.yaml
  # HF_TOKEN, for gated and private models. Never generated.
  hubToken:
    existingSecret: ""
    key: token

# Mutual TLS between routers and nodes.
grpcTls:
  # Holds ca.crt, tls.crt and tls.key. The certificate must be good for both servers and clients.
  existingSecret: ""
  # A name in that certificate, since no certificate can list the pods' addresses.
  serverName: ""

# Where downloaded models are kept (HF_HOME). Default: an emptyDir, so each new pod downloads again.
modelCache:
  # One claim for all routers and nodes: ReadWriteMany, unless they share a host.
  existingClaim: ""
  # Or a claim for each node pod. Kubernetes does not let an upgrade change these.
  persistence:
    enabled: false
    size: 100Gi
    storageClass: ""

# Both routers and nodes mount these, since routers read the tokenizer from the folder that holds the weights.
extraVolumes: []
extraVolumeMounts: []

router:
  replicas: 2
  # The number of processes in each router. Each can use a core, and up to 1 GiB of memory.
  workers: 1
  # How long a request waits when no node is ready. With a single node pod, a rollout fails no request only if this
  # is longer than the model takes to load.
  nodeWaitSeconds: 900
  # How long a stopping router goes on accepting, while proxies learn that it has left the Service.
  preStopSeconds: 5
  # Serve HTTPS with the tls.crt and tls.key of this Secret.
  tls:
    existingSecret: ""
  # An Ingress, a LoadBalancer or a NodePort is refused without an API key. Set this where a gateway in front checks
  # clients, or where anyone may use the model.
  exposeWithoutKey: false
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  media:
    # Set this for a model that takes images or video. Each worker then requests 2Gi, for its pixels and decoders.
    reserveMemory: false
    # The only hosts whose images and videos are fetched. One that is named in full may be private, "*" is any public
    # host, and none is no host. Default: any public host.
    allowedDomains: []
  # Further flags of `pdctl router`, such as --max-waiting=256.
  extraArgs: []
  extraEnv: []
  # The default request of memory is 1Gi for each worker.
  resources:
    requests:
      cpu: 500m
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

nodes:
  # Further flags of `pdctl node`, such as --quantization=fp8 or --speculative-config.method=ngram.
  extraArgs: []
  extraEnv: []
  # The resources of a whole pod. The chart adds the GPUs and the RDMA resources.
  resources:
    requests:
      cpu: "1"
      memory: 2Gi
  # The most that /dev/shm may hold. Only what is used counts towards the pod's memory.
  shmSize: 8Gi
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# This applies to routers, nodes, etcd and Redis. Set an id to null where the platform assigns it.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Without this, each start would change the owner of every file in the model cache.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

etcd:
  # The number of members is 1 or 3. Three members need persistence.
  replicas: 1
  image: quay.io/coreos/etcd:v3.5.21
  # The cluster keeps serving when etcd restarts empty, so a single member needs no volume. Kubernetes does not let an
  # upgrade change these values, unless `replicas` changes too.
  persistence:
    enabled: false
    size: 2Gi
    storageClass: ""
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # etcd accepts only clients with this certificate. Default: one that is generated once, and kept through upgrades.
  tls:
    # Holds ca.crt, tls.crt and tls.key. docs/reference/kubernetes.md lists the names that the certificate needs.
    existingSecret: ""
  # With endpoints here, the chart runs no etcd of its own.
  external:
    endpoints: []
    user: ""
    password:
      existingSecret: ""
      key: password
    tls:
      # Holds ca.crt, and with clientCertificate also tls.crt and tls.key.
      existingSecret: ""
      clientCertificate: false

# Through Redis, routers share the keys' limits and stored responses. They keep serving while Redis is down.
redis:
  # Only a single router can run without Redis. Several routers get one even if this is false.
  enabled: true
  image: redis:7.4-alpine
  # Beyond this, Redis evicts the least recently used entries. Routers store up to 256 MiB of responses, and Redis
  # needs room above that. With a memory limit in `resources`, at most 3/4 of the limit applies.
  maxMemory: 480mb
  # The password goes into a URL, so your own must have no character that needs escaping there.
  password:
    existingSecret: ""
    key: password
  # A Secret with the redis:// or rediss:// URL of your own Redis. With one, the chart runs none.
  externalUrl:
    existingSecret: ""
    key: url
  # The default request of memory is 4/3 of maxMemory.
  resources:
    requests:
      cpu: 100m
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Lets an eviction take one router, one node pod and one of three etcd members at a time.
disruptionBudgets:
  enabled: true

networkPolicy:
  enabled: true
  # The peers that may reach routers. Default: any. A list must include the API server's addresses, through
  # which pdctl comes, and Prometheus.
  routerFrom: []
  # Egress rules for routers, which fetch the URLs of images. Default: they may reach anything. With any rule, they
  # reach only this release's pods and what the rules admit, which must include DNS, the API server and the model hub.
  routerEgress: []
  # The peers that may reach the nodes' health and metrics port. Default: any.
  metricsFrom: []

# Exposes /v1 and /health only.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# serviceMonitor and prometheusRule need the Prometheus Operator. Set `labels` to those that it or Grafana selects by.
monitoring:
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
    # How Prometheus verifies routers that serve HTTPS.
    tlsConfig: {}
  prometheusRule:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
