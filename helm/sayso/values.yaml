# docs/operations.md explains these; examples/ has four starting points.

# The name of every object, and the metrics' job label. At most 47 characters. Default: the release's name.
nameOverride: ""

image:
  # An image built from cluster/Dockerfile. Required, unless a release's packaged chart names its own here.
  repository: ""
  # Default: the chart's appVersion. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # Required, unless there are models. A hub name, a folder such as /models/jade, or s3://BUCKET/PREFIX.
  name: ""
  # The 40 digits that `sayso inspect` prints. A bucket needs them. Without them, a hub model is whatever main is when
  # the application is deployed.
  revision: ""
  # A file from `sayso calibrate` or `sayso learn`. Give its text with --set-file, or a large one's s3:// URL or its
  # path on the workers. A URL or a path may end in #sha256=HASH, and a worker then refuses a file that has changed.
  # Under models, a URL must.
  calibration: ""

# In place of model: several, by name. docs/catalog.md has an example. Each has a model, and may have a revision, a
# calibration and model settings. Its replicas and worker override those below. A name has up to 24 characters.
models: {}
# With several models: the model or route for a request that names none, or an alias.
defaultModel: ""
# Splits, shadows and cascades over the models. Changing them restarts nothing.
routes: {}

# The model settings of docs/settings.md, and served_name, aliases, deadline_seconds, image_hosts, cors_origins,
# playground, log_requests, features_route, decision_log_states, decision_log_gib and traces_url. For example:
#   tensor_parallel: 2
#   engine_args: {quantization: fp8_per_tensor}
settings: {}

# Changing these restarts no replica.
replicas:
  min: 1
  max: 1
  # Replicas are added above this many uncached tokens in flight on each.
  targetTokens: 4096
  scaleUpSeconds: 15
  scaleDownSeconds: 600

# The pods that hold the model. Ray adds and removes them as the replicas need.
worker:
  # true: a pod has settings.tensor_parallel GPUs. false: a pod is one replica, on the cores that it requests.
  gpu: true
  # Above 1, so many replicas of a small model share a GPU and its memory.
  replicasPerGpu: 1
  # The size of /dev/shm. What is used of it counts towards the memory limit.
  sharedMemory: 8Gi
  resources:
    # Unless you give ephemeral-storage, the request is 10Gi, or 5Gi if a volume keeps the model off the node's disk.
    # A download to that disk needs the size of the weights and 5Gi more: 10Gi fits 2 billion parameters.
    requests: {cpu: 4, memory: 32Gi}
    limits: {memory: 64Gi}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # A constraint without a labelSelector counts this release's pods of the same kind.
  topologySpreadConstraints: []
  # One that has no image, envFrom or securityContext of its own gets that of Sayso's container. It may mount the
  # volume `cache` too.
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

# The pods that read and answer HTTP requests, one gateway in each.
gateway:
  count: 2
  # If this is above count, gateways are added under load, up to this many.
  maxCount: 8
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Default: spread over the nodes, where that is possible.
  topologySpreadConstraints: []
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

# Ray's head. It has no GPU and takes no requests.
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []

# The account of the workers and the gateways. The head has one from KubeRay, with the right to add and remove pods.
serviceAccount:
  create: false
  # Default: the namespace's default account, or with create: true the release's name.
  name: ""
  # Such as eks.amazonaws.com/role-arn, for a model in a bucket. They need create: true.
  annotations: {}

# Each is a Kubernetes volume source, such as {persistentVolumeClaim: {claimName: models}}.
volumes:
  # The workers' downloads and compiled kernels. Default: an emptyDir, so every new pod downloads the model.
  cache: {}
  # Mounted read-only at /models on the workers. With it, nothing contacts the hub.
  models: {}
  # Turns the decision log on. Every gateway mounts it at /decisions, so a claim should be ReadWriteMany.
  decisionLog: {}

# Names of Secrets that you have made in the release's namespace.
secrets:
  # Key `token`: for a gated or private hub model.
  hubToken: ""
  # Key `keys`: the API's bearer keys, one on each line. Required, unless allowNoKey is true.
  apiKeys: ""
  # Key `auth_token`: guards Ray's own ports. Default: KubeRay makes one, which Prometheus cannot be given.
  rayToken: ""

# Lets anyone who reaches the Service ask.
allowNoKey: false

# NewCluster starts a second cluster and then moves the traffic, which needs spare GPUs. Recreate needs none: it stops
# the old cluster, and nothing is served until the new one is ready.
upgradeStrategy: NewCluster

# Ray's HAProxy mode, which has far less overhead than its default.
haproxy: true

# With a Redis (HOST:PORT), the workers keep answering while a lost head is replaced.
redis:
  address: ""
  # A Secret with the key `password`.
  passwordSecret: ""

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  # The API takes bodies of 32 MiB, and many controllers refuse more than 1 MB unless an annotation says otherwise.
  annotations: {}

# Each list holds NetworkPolicy peers. Apart from them, only the release's own pods reach its pods.
networkPolicy:
  enabled: true
  # May reach the API. Empty: anyone.
  clients: []
  # May reach Ray's dashboard port.
  operator:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
  # May reach the metrics port.
  prometheus:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

# A node's drain leaves gateway.count - 1 gateways ready, and all but one of the workers that replicas.min needs.
disruptionBudget:
  enabled: true

monitoring:
  # A PodMonitor and a PrometheusRule. They need the Prometheus Operator, and secrets.rayToken.
  enabled: false
  # For both, if your Prometheus selects them by label.
  labels: {}
  # The p99 above which SaysoSlow fires.
  slowSeconds: 2
  # Names of alerts to leave out.
  disabledAlerts: []
  # ConfigMaps for Grafana's sidecar. One release's dashboards show every release.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}

# For Sayso's container in the head, the gateways and the workers.
env: []
envFrom: []
# For every pod.
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
