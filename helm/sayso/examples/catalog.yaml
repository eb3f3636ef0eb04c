# A small model on CPUs in front of a large one on GPUs. docs/catalog.md explains the routes.
image:
  repository: registry.example.com/sayso
models:
  small:
    model: sentence-transformers/all-MiniLM-L6-v2
    # Add its learned fits with --set-file models.small.calibration=FILE. Until then, the cascade passes it over.
    replicas: {min: 2, max: 4}
    worker:
      gpu: false
      resources:
        requests: {cpu: 2, memory: 3Gi}
        limits: {memory: 6Gi}
  large:
    model: Mapika/decider-0.8b
    replicas: {max: 4}
defaultModel: support
routes:
  support: {cascade: [small, large]}
secrets:
  apiKeys: sayso-api-keys
