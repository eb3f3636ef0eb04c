# What `make test-cluster` adds to examples/cpu-trial.yaml. It sets the model itself.
image: {repository: localhost/host, tag: "1", pullPolicy: Never}
settings: {cache_gib: 0.25, context_limit: 4096, deadline_seconds: 20}
replicas: {max: 2, targetTokens: 100, scaleUpSeconds: 5, scaleDownSeconds: 20}
head: {priorityClassName: serving}
worker:
  # An upgrade runs two clusters on the machine's two cores.
  resources: {requests: {cpu: 200m}}
  initContainers: [{name: prepare, command: [touch, /extra/prepared], volumeMounts: [{name: extra, mountPath: /extra}]}]
  extraVolumes: [{name: extra, emptyDir: {}}]
  extraVolumeMounts: [{name: extra, mountPath: /extra}]
  priorityClassName: serving
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor}
serviceAccount: {create: true, annotations: {example.com/role: reader}}
allowNoKey: false
secrets: {apiKeys: api-keys, rayToken: ray-token}
envFrom: [{secretRef: {name: bucket}}]
redis: {address: "10.244.0.1:6379", passwordSecret: redis}
monitoring: {enabled: true, dashboards: {enabled: true}}
