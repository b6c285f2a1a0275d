# One host with eight GPUs. All nodes share a pod, so KV moves by CUDA IPC, over NVLink where there is one.
model: Qwen/Qwen3-8B
prefill:
  replicas: 2
decode:
  replicas: 6
nodesPerPod: 8
maxNodes: 8
modelCache:
  persistence:
    enabled: true
nodes:
  resources:
    requests:
      cpu: "16"
      memory: 128Gi
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
