# A trial on any cluster: a small model, one prefill node and one decode node, and no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpu:
  enabled: false
nodes:
  resources:
    requests:
      cpu: 500m
      memory: 2Gi
  shmSize: 1Gi
