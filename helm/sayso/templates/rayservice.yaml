{{- include "sayso.check" . }}
{{- $v := .Values }}
{{- $cluster := include "sayso.cluster" . | fromYaml }}
{{- $digests := include "sayso.digests" (dict "root" . "cluster" $cluster) | fromJson }}
{{- $name := include "sayso.name" . }}
{{- if eq $v.upgradeStrategy "Recreate" }}
{{- /* KubeRay cannot stop a cluster before it starts the next. Under a new name, Helm does that. */}}
{{- $name = printf "%s-%s" (trunc 40 $name | trimSuffix "-") (toJson $cluster | sha256sum | trunc 6) }}
{{- end }}
{{- $_ := set (first $cluster.workerGroupSpecs) "replicas" (int $v.gateway.count) }}
{{- $models := include "sayso.models" . | fromJson }}
{{- range rest $cluster.workerGroupSpecs }}
{{- $own := get $models (.groupName | trimPrefix "worker" | trimPrefix "-") }}
{{- $_ = set . "replicas" (include "sayso.leastWorkers" (dict "Values" $own) | int) }}
{{- end }}
{{- with include "sayso.running" (dict "root" . "digests" $digests) }}
{{- $running := fromJson . }}
{{- $groups := list }}
{{- range $running.groups }}{{ $groups = omit . "scaleStrategy" | append $groups }}{{ end }}
{{- range $cluster.workerGroupSpecs }}{{ if not (hasKey $running.digests .groupName) }}{{ $groups = append $groups . }}{{ end }}{{ end }}
{{- $_ := set $cluster "workerGroupSpecs" $groups }}
{{- $_ = merge $digests $running.digests }}
{{- $name = $running.name }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "sayso.labels" . | nindent 4 }}
  {{- if $v.models }}
  # KubeRay copies this to the cluster, where the next upgrade reads it.
  annotations: {checksum/groups: {{ toJson $digests | quote }}}
  {{- end }}
  # Else KubeRay adds this by writing the whole object. It would then own the pods' specs, and Helm 4 would refuse
  # every upgrade as a conflict.
  finalizers: [ray.io/rayservice-finalizer]
spec:
  upgradeStrategy:
    type: {{ ternary "None" "NewCluster" (eq $v.upgradeStrategy "Recreate") }}
  excludeHeadPodFromServeSvc: true
  # KubeRay makes this Service once the application is ready, and points it at the cluster that is serving.
  serveService:
    metadata:
      name: {{ include "sayso.name" . | quote }}
      labels:
        {{- include "sayso.selector" . | nindent 8 }}
      {{- with $v.service.annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      type: {{ $v.service.type }}
      ports:
        - {name: serve, port: {{ $v.service.port | int }}, targetPort: 8000, protocol: TCP}
  serveConfigV2: |
    {{- include "sayso.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    {{- toYaml $cluster | nindent 4 }}
