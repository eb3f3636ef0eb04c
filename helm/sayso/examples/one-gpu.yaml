# A chat model on the only GPU that there is, so an upgrade cannot start a second cluster. It needs the keys' Secret.
image:
  repository: registry.example.com/sayso
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  revision: 31b70e2e869a7173562077fd711b654946d38674
worker:
  resources:
    requests: {cpu: 2, memory: 10Gi}
    limits: {memory: 14Gi}
upgradeStrategy: Recreate
secrets:
  apiKeys: sayso-api-keys
