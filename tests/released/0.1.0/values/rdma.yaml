# Several hosts on RoCE, with four GPUs and four NICs in each pod. The names of the resource, the network and the
# NICs are your cluster's. IPC_LOCK needs a namespace at the `privileged` Pod Security level.
model: Qwen/Qwen3-8B
prefill:
  replicas: 4
decode:
  replicas: 8
nodesPerPod: 4
# Without tcp, a node whose NIC does not work shows as isolated, and is not merely slow.
transferProtocols: [ipc, rdma]
rdma:
  enabled: true
  resources:
    rdma/hca_shared: 1
  networks: roce
  devices: [mlx5_0, mlx5_1, mlx5_2, mlx5_3]
  gidIndex: 3
secrets:
  apiKey:
    enabled: true
modelCache:
  persistence:
    enabled: true
etcd:
  replicas: 3
  persistence:
    enabled: true
nodes:
  resources:
    requests:
      cpu: "8"
      memory: 64Gi
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
