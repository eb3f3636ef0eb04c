{{/*
The Serve config. A change to `args` restarts every replica, so counts and bounds stand under `deployments`.
*/}}
{{- define "sayso.serveConfig" -}}
{{- $v := .Values }}
{{- $isPath := or (isAbs $v.model.name) (hasPrefix "s3://" $v.model.name) }}
{{- $name := $v.settings.served_name | default (ternary (base $v.model.name) $v.model.name $isPath) }}
{{- $args := merge (dict "model" $v.model.name "served_name" $name "replicas" 1) (deepCopy $v.settings) }}
{{- $_ := set $args "cpus_per_replica" (include "sayso.cores" . | int) }}
{{- /* Ray counts resources in ten-thousandths. */}}
{{- $gpus := divf (div (mul 10000 ($v.settings.tensor_parallel | default 1)) $v.worker.replicasPerGpu) 10000 }}
{{- $_ = set $args "gpus_per_replica" (ternary $gpus 0 $v.worker.gpu) }}
{{- with $v.model.revision }}{{ $_ = set $args "revision" . }}{{ end }}
{{- with $v.model.calibration }}{{ $_ = set $args "calibration" . }}{{ end }}
{{- if $v.volumes.decisionLog }}{{ $_ = set $args "decision_log" "/decisions" }}{{ end }}
{{- if $v.secrets.apiKeys }}{{ $_ = set $args "api_keys_file" "/etc/sayso/keys" }}{{ end -}}
logging_config:
  enable_access_log: false
applications:
  - name: sayso
    import_path: sayso_cluster.app:build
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
      - name: engine
        autoscaling_config:
          min_replicas: {{ $v.replicas.min | int }}
          max_replicas: {{ $v.replicas.max | int }}
          {{- if not $v.replicas.min }}
          initial_replicas: 1
          {{- end }}
          # In thousands of tokens.
          target_ongoing_requests: {{ divf $v.replicas.targetTokens 1000 | toJson }}
          {{- include "sayso.scalingTimes" . | nindent 10 }}
          policy:
            policy_function: sayso_cluster.autoscaling:Policy
            policy_kwargs: {model: {{ $name | toJson }}}
{{- end }}

{{/* The part of an autoscaling_config that the gateways and the replicas share. */}}
{{- define "sayso.scalingTimes" -}}
upscale_delay_s: {{ .Values.replicas.scaleUpSeconds | toJson }}
downscale_delay_s: {{ .Values.replicas.scaleDownSeconds | toJson }}
look_back_period_s: 10
metrics_interval_s: 2
{{- end }}
