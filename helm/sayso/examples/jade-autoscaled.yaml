# JADE on two to eight 80 GB GPUs, with keys, monitoring and a download cache that the workers share.
# It needs both Secrets, a ReadWriteMany claim and the Prometheus Operator.
image:
  repository: registry.example.com/sayso
model:
  name: theunnecessarythings/JADE
  # Set this to the revision that `sayso inspect theunnecessarythings/JADE` prints.
  revision: ""
replicas:
  min: 2
  max: 8
worker:
  resources:
    requests: {cpu: 8, memory: 64Gi}
    limits: {memory: 96Gi}
volumes:
  cache:
    persistentVolumeClaim: {claimName: sayso-cache}
secrets:
  apiKeys: sayso-api-keys
  rayToken: sayso-ray-token
monitoring:
  enabled: true
  dashboards:
    enabled: true
