nameOverride: a-name-of-forty-seven-characters-which-fits-yet
image: {repository: registry.example.com/sayso, tag: "1", pullSecrets: [registry]}
model: {name: /models/jade}
settings:
  base_model: /models/base
  tensor_parallel: 2
  log_requests: false
  allow_untrained_types: false
  repeat_cache_mib: 0
  aliases: []
  engine_args: {max_num_batched_tokens: 2000000, enable_prefix_caching: false, quantization: fp8_per_tensor}
replicas: {min: 0, max: 3, targetTokens: 2000000, scaleUpSeconds: 0.5}
worker:
  runtimeClassName: nvidia
  priorityClassName: serving
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule}]
  initContainers: [{name: prepare, command: ["true"], volumeMounts: [{name: cache, mountPath: /cache}]}]
  extraVolumes: [{name: certificates, configMap: {name: certificates}}]
  extraVolumeMounts: [{name: certificates, mountPath: /etc/certificates}]
  nodeSelector: {pool: gpu}
  tolerations: [{key: spot, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]
gateway: {count: 3, nodeSelector: {pool: cpu}, tolerations: [{key: spot, operator: Exists}]}
head: {priorityClassName: serving}
serviceAccount: {create: true, annotations: {example.com/role: reader}}
envFrom: [{secretRef: {name: bucket}}]
volumes:
  models: {persistentVolumeClaim: {claimName: models}}
secrets: {hubToken: hub, apiKeys: keys, rayToken: ray}
redis: {address: "redis:6379", passwordSecret: redis}
service: {type: LoadBalancer, port: 80, annotations: {example.com/internal: "true"}}
ingress: {enabled: true, host: sayso.example.com, className: nginx, tlsSecret: tls, annotations: {a: "1"}}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: support}}}]
monitoring:
  enabled: true
  labels: {release: prometheus}
  slowSeconds: 0.25
  disabledAlerts: [SaysoTooLong]
  dashboards: {enabled: true}
env: [{name: HF_HUB_DISABLE_TELEMETRY, value: "true"}]
podAnnotations: {example.com/note: "a: b"}
podLabels: {team: support}
