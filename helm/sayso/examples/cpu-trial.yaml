# Tries the whole install on a cluster with no GPU. The model is tiny and untrained, so its answers are poor.
image:
  repository: registry.example.com/sayso
  tag: 0.1.0-cpu
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
settings:
  engine: vllm
  dtype: float32
  cache_gib: 1
worker:
  gpu: false
  sharedMemory: 1Gi
  resources:
    requests: {cpu: 500m, memory: 3Gi, ephemeral-storage: 2Gi}
    limits: {memory: 8Gi}
gateway:
  count: 1
  maxCount: 1
  resources:
    requests: {cpu: 200m, memory: 768Mi}
head:
  resources:
    requests: {cpu: 200m, memory: 1536Mi}
# For a trial only: anyone who reaches the Service may ask.
allowNoKey: true
