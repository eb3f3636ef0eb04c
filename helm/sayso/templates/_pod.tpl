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
{{- if $v.haproxy }}
{{- $_ := set $env "RAY_SERVE_ENABLE_HA_PROXY" "1" }}
{{- $_ = set $env "RAY_SERVE_THROUGHPUT_OPTIMIZED" "1" }}
{{- /* gRPC's own 4 MiB would turn a state that is too long into a transport failure. */}}
{{- $_ = set $env "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH" "268435456" }}
{{- /* Ray has no setting for the time to send a request's headers. It pastes this one into HAProxy's config. */}}
{{- $_ = set $env "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM" "leastconn\n    timeout http-request 60s" }}
{{- end }}
{{- if $v.volumes.models }}{{ $_ := set $env "HF_HUB_OFFLINE" "1" }}{{ end }}
{{- /* For `kubectl logs`. The head keeps its files, which Ray's dashboard and autoscaler read. */}}
{{- if ne .role "head" }}{{ $_ := merge $env (dict "RAY_LOG_TO_STDERR" "1" "RAY_SERVE_LOG_TO_STDERR" "1") }}{{ end }}
{{- /* An evicted pod's replica gets as long to finish as one that is scaled away. */}}
{{- if ne .role "head" }}{{ $_ := set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" "75" }}{{ end }}
{{- if eq .role "worker" }}
{{- $_ := merge $env (dict "XDG_CACHE_HOME" "/cache" "TRITON_CACHE_DIR" "/cache/triton") }}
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

{{/* A Ray pod's template. Takes `root` and `role`: head, gateway or worker. */}}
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
{{- /* KubeRay would not notice new tolerations, and would give new `args` to the cluster that is serving. */}}
{{- $args := (include "sayso.serveConfig" .root | fromYaml).applications | first | dig "args" dict }}
{{- $digest := list $tolerations (ternary $args dict (eq $v.upgradeStrategy "NewCluster")) | toJson | sha256sum | trunc 16 }}
{{- $labels := include "sayso.selector" .root | fromYaml | merge (dict "app.kubernetes.io/component" .role) -}}
metadata:
  labels:
    {{- merge $labels $v.podLabels | toYaml | nindent 4 }}
  annotations: {{ merge (dict "checksum/config" $digest) $v.podAnnotations | toJson }}
spec:
  {{- include "sayso.podBasics" .root | nindent 2 }}
  {{- if ne .role "head" }}
  # Only the autoscaler, beside the head, talks to Kubernetes.
  automountServiceAccountToken: false
  {{- end }}
  terminationGracePeriodSeconds: 90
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
  {{- if eq .role "gateway" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{ pick $labels "app.kubernetes.io/instance" "app.kubernetes.io/component" | toJson }}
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
      ports:
        - {name: serve, containerPort: 8000}
        - {name: metrics, containerPort: 8080}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
  {{- if eq .role "worker" }}
      volumeMounts:
        - {name: shared-mem, mountPath: /dev/shm}
        - {name: cache, mountPath: /cache}
        {{- if $v.volumes.models }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
  volumes:
    - name: shared-mem
      emptyDir: {medium: Memory, sizeLimit: {{ quote $own.sharedMemory }}}
    - {{ $v.volumes.cache | default (dict "emptyDir" dict) | deepCopy | merge (dict "name" "cache") | toJson }}
    {{- with $v.volumes.models }}
    - {{ deepCopy . | merge (dict "name" "models") | toJson }}
    {{- end }}
  {{- else if and (eq .role "gateway") $v.secrets.apiKeys }}
  {{- include "sayso.keysVolume" .root }}
  {{- end }}
{{- end }}

{{/* Ends a pod's last container. A Secret that changes reaches the mounted file, which a variable would not. */}}
{{- define "sayso.keysVolume" }}
      volumeMounts:
        - {name: keys, mountPath: /etc/sayso, readOnly: true}
  volumes:
    - name: keys
      secret:
        secretName: {{ quote .Values.secrets.apiKeys }}
        items: [{key: keys, path: keys}]
{{- end }}
