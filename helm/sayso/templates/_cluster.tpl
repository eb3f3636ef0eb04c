{{/* The Ray cluster without its counts: all that cannot change while it runs. */}}
{{- define "sayso.cluster" -}}
{{- $v := .Values }}
{{- /* Requests pass through the object store only when they are large. Ray's default is 30% of the memory. */}}
{{- $start := dict "object-store-memory" "536870912" "num-cpus" "0" "num-gpus" "0" }}
rayVersion: "2.61.0"
authOptions:
  mode: token
  {{- with $v.secrets.rayToken }}
  secretName: {{ quote . }}
  {{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  # Serve has already waited for replicas.scaleDownSeconds.
  idleTimeoutSeconds: 60
  imagePullPolicy: {{ $v.image.pullPolicy }}
  # KubeRay's default reserves half a core, for a process that mostly sleeps.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: 500m, memory: 512Mi}
  securityContext:
    {{- include "sayso.containerSecurity" . | nindent 4 }}
  env:
    {{- include "sayso.env" (dict "root" . "role" "head") | trim | nindent 4 }}
{{- with $v.redis.address }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote . }}
  {{- with $v.redis.passwordSecret }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: password}
  {{- end }}
{{- end }}
headGroupSpec:
  rayStartParams: {{ merge (dict "disable-usage-stats" "true") $start | toJson }}
  template:
    {{- include "sayso.pod" (dict "root" . "role" "head") | nindent 4 }}
{{- /*
Serve holds the bounds, and Ray starts a pod only for a replica that needs one. A group's own bounds are left wide
open, because KubeRay does not pass a change of them on to a running cluster.
*/}}
workerGroupSpecs:
  - groupName: gateway
    minReplicas: 0
    maxReplicas: 1000
    # The resource keeps gateways off the GPU pods, which could otherwise never be removed.
    rayStartParams: {{ merge (dict "resources" (toJson (dict "sayso_gateway" 1) | quote)) $start | toJson }}
    template:
      {{- include "sayso.pod" (dict "root" . "role" "gateway") | nindent 6 }}
  {{- range $name, $own := include "sayso.models" . | fromJson }}
  {{- $root := dict "Values" $own "Release" $.Release "Chart" $.Chart }}
  - groupName: {{ $own.group }}
    minReplicas: 0
    maxReplicas: 1000
    {{- $cpus := mul (include "sayso.cores" $root) $own.worker.replicasPerGpu | toString }}
    {{- $gpus := ternary ($own.settings.tensor_parallel | default 1) 0 $own.worker.gpu | int | toString }}
    {{- $params := dict "num-cpus" $cpus "num-gpus" $gpus }}
    {{- if $name }}
    {{- /* The resource keeps each model on its own pods. */}}
    {{- $_ := set $params "resources" (dict (printf "sayso_%s" $own.group) $own.worker.replicasPerGpu | toJson | quote) }}
    {{- end }}
    rayStartParams: {{ merge $params $start | toJson }}
    template:
      {{- include "sayso.pod" (dict "root" $root "role" "worker" "isInCatalog" (ne $name "")) | nindent 6 }}
  {{- end }}
{{- end }}
