{{/*
The Serve config. A change to an application's `args` restarts its every replica. So counts and bounds stand under
`deployments`, and so do a catalog's fits and routes, which Ray hands to the running replicas.
*/}}
{{- define "sayso.serveConfig" -}}
{{- $v := .Values }}
{{- $models := include "sayso.models" . | fromJson }}
{{- $args := dict }}
{{- if $v.models }}
{{- $args = pick $v.settings "aliases" "deadline_seconds" "image_hosts" "cors_origins" "playground" "log_requests" "features_route" "decision_log_states" "decision_log_gib" "traces_url" }}
{{- $_ := set $args "models" (keys $models | sortAlpha) }}
{{- $deadline := 20 }}
{{- range $models }}{{ if not .worker.gpu }}{{ $deadline = 300 }}{{ end }}{{ end }}
{{- $_ = set $args "deadline_seconds" ($args.deadline_seconds | default $deadline) }}
{{- with $v.defaultModel }}{{ $_ = set $args "default_model" . }}{{ end }}
{{- else }}
{{- $args = include "sayso.modelArgs" . | fromJson }}
{{- with $v.model.calibration }}{{ $_ := set $args "calibration" . }}{{ end }}
{{- end }}
{{- if $v.volumes.decisionLog }}{{ $_ := set $args "decision_log" "/decisions" }}{{ end }}
{{- if $v.secrets.apiKeys }}{{ $_ := set $args "api_keys_file" "/etc/sayso/keys" }}{{ end -}}
logging_config:
  enable_access_log: false
applications:
  - name: sayso
    import_path: sayso_cluster.app:{{ if $v.models }}build_gateways{{ else }}build{{ end }}
    route_prefix: /
    args:
      {{- toYaml $args | nindent 6 }}
    deployments:
      - name: gateway
        # A fixed count is a range too, because Ray restarts every replica when a policy comes or goes.
        autoscaling_config:
          min_replicas: {{ $v.gateway.count | int }}
          max_replicas: {{ max $v.gateway.count (int $v.gateway.maxCount) }}
          {{- include "sayso.scalingTimes" . | nindent 10 }}
          policy:
            policy_function: sayso_cluster.autoscaling:gateway_policy
        ray_actor_options:
          num_cpus: 0
          resources: {sayso_gateway: 1}
{{- if not $v.models }}
      - name: engine
        {{- include "sayso.engineScaling" . | nindent 8 }}
{{- else }}
        # Adding or removing a model restarts the gateways. With this, the new ones start before the old ones stop.
        max_surge_percent: 25
        user_config: {{ dict "routes" ($v.routes | default dict) | toJson }}
  {{- range $name, $own := $models }}
  {{- $args := include "sayso.modelArgs" (dict "Values" $own) | fromJson }}
  - name: sayso-{{ $name }}
    import_path: sayso_cluster.app:build_model
    route_prefix: null
    args:
      {{- toYaml $args | nindent 6 }}
    deployments:
      - name: engine
        {{- include "sayso.engineScaling" (dict "Values" $own) | nindent 8 }}
        ray_actor_options:
          num_cpus: {{ toJson $args.cpus_per_replica }}
          num_gpus: {{ toJson $args.gpus_per_replica }}
          resources: {{ dict (printf "sayso_%s" $own.group) 1 | toJson }}
        user_config: {{ dict "calibration" ($own.model.calibration | default nil) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* One model's settings, less its fits. */}}
{{- define "sayso.modelArgs" -}}
{{- $v := .Values }}
{{- $isPath := or (isAbs $v.model.name) (hasPrefix "s3://" $v.model.name) }}
{{- $name := $v.settings.served_name | default (ternary (base $v.model.name) $v.model.name $isPath) }}
{{- $args := merge (dict "model" $v.model.name "served_name" $name "replicas" 1) (deepCopy $v.settings) }}
{{- $_ := set $args "cpus_per_replica" (include "sayso.cores" . | int) }}
{{- /* Ray counts resources in ten-thousandths. */}}
{{- $gpus := divf (div (mul 10000 ($v.settings.tensor_parallel | default 1)) $v.worker.replicasPerGpu) 10000 }}
{{- $_ = set $args "gpus_per_replica" (ternary $gpus 0 $v.worker.gpu) }}
{{- with $v.model.revision }}{{ $_ = set $args "revision" . }}{{ end }}
{{- toJson $args }}
{{- end }}

{{- define "sayso.engineScaling" -}}
{{- $v := .Values -}}
autoscaling_config:
  min_replicas: {{ $v.replicas.min | int }}
  max_replicas: {{ $v.replicas.max | int }}
  {{- if not $v.replicas.min }}
  initial_replicas: 1
  {{- end }}
  # In thousands of tokens.
  target_ongoing_requests: {{ divf $v.replicas.targetTokens 1000 | toJson }}
  {{- include "sayso.scalingTimes" . | nindent 2 }}
  policy:
    policy_function: sayso_cluster.autoscaling:Policy
    policy_kwargs: {model: {{ (include "sayso.modelArgs" . | fromJson).served_name | toJson }}}
{{- end }}

{{/* The part of an autoscaling_config that the gateways and the replicas share. */}}
{{- define "sayso.scalingTimes" -}}
upscale_delay_s: {{ .Values.replicas.scaleUpSeconds | toJson }}
downscale_delay_s: {{ .Values.replicas.scaleDownSeconds | toJson }}
look_back_period_s: 10
metrics_interval_s: 2
{{- end }}
