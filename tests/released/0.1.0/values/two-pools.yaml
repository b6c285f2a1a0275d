# Prefill on nodes of two GPUs, which shortens the wait for a long prompt, and decode on nodes of one.
model: Qwen/Qwen3-8B
prefill:
  replicas: 0
decode:
  replicas: 4
extraPools:
  wide:
    tensorParallelSize: 2
    prefill:
      replicas: 2
    nodes:
      resources:
        requests:
          cpu: "4"
          memory: 32Gi
nodes:
  resources:
    requests:
      cpu: "2"
      memory: 16Gi
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
