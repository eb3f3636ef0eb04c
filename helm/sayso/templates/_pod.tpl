{{- define "sayso.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
runAsNonRoot: true
{{- end }}

{{/* What every pod's spec has, the test's too. */}}
{{- define "sayso.podBasics" -}}
# A Service named sayso would otherwise set SAYSO_PORT.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A Ray container's variables. Takes `root` and `role`. */}}
{{- define "sayso.env" -}}
{{- $v := .root.Values }}
{{- $env := dict "RAY_USAGE_STATS_ENABLED" "0" "VLLM_NO_USAGE_STATS" "1" "HF_HUB_DISABLE_TELEMETRY" "1" }}
{{- /* Else a frozen replica keeps its GPU for the minute that it is given to drain. */}}
{{- $_ := set $env "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS" "1" }}
{{- /* Ray replaces a dead proxy after three checks, which by default are 10 s apart. */}}
{{- $_ = set $env "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S" "0.5" }}
{{- if $v.haproxy }}
{{- $_ := set $env "RAY_SERVE_ENABLE_HA_PROXY" "1" }}
{{- $_ = set $env "RAY_SERVE_THROUGHPUT_OPTIMIZED" "1" }}
{{- /* gRPC's own 4 MiB would turn a state that is too long into a transport failure. */}}
{{- $_ = set $env "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH" "268435456" }}
{{- /* Ray has no setting for the time to send a request's headers. It pastes this one into HAProxy's config. */}}
{{- $_ = set $env "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM" "leastconn\n    timeout http-request 60s" }}
{{- /* HAProxy is replaced whenever the gateways change. By default the old one cuts its requests off after 120 s. */}}
{{- $_ = set $env "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S" "3600" }}
{{- end }}
{{- if $v.volumes.models }}{{ $_ := set $env "HF_HUB_OFFLINE" "1" }}{{ end }}
{{- /* For `kubectl logs`. The head keeps its files, which Ray's dashboard and autoscaler read. */}}
{{- if ne .role "head" }}{{ $_ := merge $env (dict "RAY_LOG_TO_STDERR" "1" "RAY_SERVE_LOG_TO_STDERR" "1") }}{{ end }}
{{- /* An evicted pod's replica gets as long to finish as one that is scaled away. */}}
{{- if ne .role "head" }}{{ $_ := set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" "75" }}{{ end }}
{{- if eq .role "worker" }}
{{- $_ := merge $env (dict "XDG_CACHE_HOME" "/cache" "FLASHINFER_WORKSPACE_BASE" "/cache/flashinfer") }}
{{- $_ = set $env "SAYSO_READY_FILE" "/tmp/sayso-ready" }}
{{- /* The hub and vLLM follow XDG_CACHE_HOME. Like FlashInfer, these compilers of kernels do not. */}}
{{- range list "TRITON" "CUTE_DSL" "HUMMING" "QUACK" "TILELANG" "TVM_FFI" }}
{{- $_ := set $env (printf "%s_CACHE_DIR" .) (printf "/cache/%s" (lower .)) }}
{{- end }}
{{- /* A pod sees all of its node's cores and owns none of them. */}}
{{- if not $v.worker.gpu }}{{ $_ = set $env "VLLM_CPU_OMP_THREADS_BIND" "nobind" }}{{ end }}
{{- end }}
{{- range $v.env }}{{ $_ := unset $env .name }}{{ end }}
{{- range $name, $value := $env }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- if and $v.secrets.hubToken (ne .role "gateway") }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote $v.secrets.hubToken }}, key: token}
{{- end }}
{{- range $v.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* A Ray pod's template. Takes `root`, `role` (head, gateway or worker) and, for a worker, `isInCatalog`. */}}
{{- define "sayso.pod" -}}
{{- $v := .root.Values }}
{{- $own := get $v .role }}
{{- $resources := deepCopy $own.resources }}
{{- $tolerations := $own.tolerations | default list }}
{{- if and (eq .role "worker") $own.gpu }}
{{- $gpus := dict "nvidia.com/gpu" ($v.settings.tensor_parallel | default 1 | int) }}
{{- $resources = merge $resources (dict "limits" $gpus) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- if and (eq .role "worker") (not (dig "limits" "ephemeral-storage" "" $resources)) }}
{{- $onNode := and (not $v.volumes.models) (or (not $v.volumes.cache) (hasKey $v.volumes.cache "emptyDir")) }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" (ternary "10Gi" "5Gi" $onNode))) }}
{{- end }}
{{- /* KubeRay would not notice new tolerations, and would give new `args` to the cluster that is serving. */}}
{{- $args := dict }}
{{- /* A catalog's models change in place, so that changing one restarts no other. */}}
{{- if not (or $v.models .isInCatalog) }}
{{- $args = (include "sayso.serveConfig" .root | fromYaml).applications | first | dig "args" dict }}
{{- end }}
{{- $digest := list $tolerations (ternary $args dict (eq $v.upgradeStrategy "NewCluster")) | toJson | sha256sum | trunc 16 }}
{{- $labels := include "sayso.selector" .root | fromYaml | merge (dict "app.kubernetes.io/component" .role) }}
{{- if eq .role "head" }}{{ $_ := set $labels "app.kubernetes.io/name" "kuberay" }}{{ end }}
{{- $storage := include "sayso.storage" . | fromYaml -}}
metadata:
  labels:
    {{- merge $labels $v.podLabels | toYaml | nindent 4 }}
  annotations: {{ merge (dict "checksum/config" $digest) $v.podAnnotations | toJson }}
spec:
  {{- include "sayso.podBasics" .root | nindent 2 }}
  {{- if ne .role "head" }}
  # Only the autoscaler, beside the head, talks to Kubernetes.
  automountServiceAccountToken: false
  {{- /* The head keeps the account that KubeRay makes. That one outlives `helm uninstall`, as Redis's clean-up needs. */}}
  {{- with include "sayso.serviceAccount" .root }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- end }}
  {{- with $own.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  {{- /* The autoscaler ignores SIGTERM, and no new head starts until the old one has gone. */}}
  terminationGracePeriodSeconds: {{ ternary 10 90 (eq .role "head") }}
  {{- with $own.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- with $own.nodeSelector }}
  nodeSelector: {{ toJson . }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{ toJson . }}
  {{- end }}
  {{- with $own.affinity }}
  affinity: {{ toJson . }}
  {{- end }}
  {{- $spread := $own.topologySpreadConstraints }}
  {{- if and (eq .role "gateway") (not $spread) }}
  {{- $spread = list (dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway") }}
  {{- end }}
  {{- with $spread }}
  topologySpreadConstraints:
    {{- $peers := dict "matchLabels" (pick $labels "app.kubernetes.io/instance" "app.kubernetes.io/component") }}
    {{- range . }}
    - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $peers) | toJson }}
    {{- end }}
  {{- end }}
  {{- with $own.initContainers }}
  initContainers:
    {{- range . }}
    {{- $security := .securityContext | default (include "sayso.containerSecurity" . | fromYaml) }}
    {{- $container := merge (deepCopy .) (dict "image" (include "sayso.image" $.root) "securityContext" $security) }}
    {{- if and $v.envFrom (not (hasKey . "envFrom")) }}{{ $_ := set $container "envFrom" $v.envFrom }}{{ end }}
    - {{ toJson $container }}
    {{- end }}
  {{- end }}
  {{- with $storage.volumes }}
  volumes: {{ toJson . }}
  {{- end }}
  containers:
    - name: ray
      image: {{ include "sayso.image" .root | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      securityContext:
        {{- include "sayso.containerSecurity" . | nindent 8 }}
      resources: {{ toJson $resources }}
      env:
        {{- include "sayso.env" . | trim | nindent 8 }}
      {{- with $v.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      {{- with $storage.mounts }}
      volumeMounts: {{ toJson . }}
      {{- end }}
      {{- if ne .role "head" }}
      # A pod whose proxy is dead or frozen leaves the Service. KubeRay's own probe takes up to 15 s to notice.
      readinessProbe:
        httpGet: {path: /-/healthz, port: serve}
        periodSeconds: 1
        timeoutSeconds: 2
        failureThreshold: 1
      {{- end }}
      {{- if eq .role "worker" }}
      # The proxy answers while the model is still loading. A node's drain would then go on to the last replica.
      startupProbe:
        exec: {command: [bash, -c, 'test -e "$SAYSO_READY_FILE"']}
        periodSeconds: 3
        timeoutSeconds: 5
        # It never gives up, because Ray is the one to replace a replica that cannot start.
        failureThreshold: 1000000
      {{- end }}
      ports:
        - {name: serve, containerPort: 8000}
        - {name: metrics, containerPort: 8080}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
{{- end }}
