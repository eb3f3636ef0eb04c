{{/*
A map from each model's name to the values that it would have if it were served alone. Those also hold its `group` of
workers. A lone model's name is empty.
*/}}
{{- define "sayso.models" -}}
{{- $all := dict }}
{{- range $name, $own := .Values.models }}
{{- $v := omit $.Values "models" "routes" | deepCopy }}
{{- $_ := set $v "group" (printf "worker-%s" $name) }}
{{- $_ = set $v "model" (dict "name" $own.model "revision" ($own.revision | default "") "calibration" ($own.calibration | default "")) }}
{{- $_ = mergeOverwrite $v (pick $own "replicas" "worker" | deepCopy) }}
{{- $_ = set $v "settings" (omit $v.settings "aliases" "image_hosts" "cors_origins" "playground" "log_requests" "features_route" "decision_log_states" "decision_log_gib") }}
{{- range $key, $value := omit $own "model" "revision" "calibration" "replicas" "worker" }}{{ $_ = set $v.settings $key $value }}{{ end }}
{{- $_ = set $v.settings "served_name" $name }}
{{- $_ = set $all $name $v }}
{{- else }}
{{- $_ := set $all "" (set (deepCopy .Values) "group" "worker") }}
{{- end }}
{{- toJson $all }}
{{- end }}
