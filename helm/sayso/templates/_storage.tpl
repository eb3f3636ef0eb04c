{{/* A pod's `volumes`, and its container's `mounts`. Takes `root` and `role`: head, gateway, worker or test. */}}
{{- define "sayso.storage" -}}
{{- $v := .root.Values }}
{{- $own := get $v .role | default dict }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- if eq .role "worker" }}
{{- $volumes = append $volumes (dict "name" "shared-mem" "emptyDir" (dict "medium" "Memory" "sizeLimit" $own.sharedMemory)) }}
{{- $mounts = append $mounts (dict "name" "shared-mem" "mountPath" "/dev/shm") }}
{{- $volumes = append $volumes (set ($v.volumes.cache | default (dict "emptyDir" dict) | deepCopy) "name" "cache") }}
{{- $mounts = append $mounts (dict "name" "cache" "mountPath" "/cache") }}
{{- with $v.volumes.models }}
{{- $volumes = append $volumes (set (deepCopy .) "name" "models") }}
{{- $mounts = append $mounts (dict "name" "models" "mountPath" "/models" "readOnly" true) }}
{{- end }}
{{- else if and (ne .role "head") $v.secrets.apiKeys }}
{{- /* A Secret that changes reaches the mounted file, which a variable would not. */}}
{{- $secret := dict "secretName" $v.secrets.apiKeys "items" (list (dict "key" "keys" "path" "keys")) }}
{{- $volumes = append $volumes (dict "name" "keys" "secret" $secret) }}
{{- $mounts = append $mounts (dict "name" "keys" "mountPath" "/etc/sayso" "readOnly" true) }}
{{- end }}
{{- if and (eq .role "gateway") $v.volumes.decisionLog }}
{{- $volumes = append $volumes (set (deepCopy $v.volumes.decisionLog) "name" "decision-log") }}
{{- $mounts = append $mounts (dict "name" "decision-log" "mountPath" "/decisions") }}
{{- end }}
volumes: {{ concat $volumes ($own.extraVolumes | default list) | toJson }}
mounts: {{ concat $mounts ($own.extraVolumeMounts | default list) | toJson }}
{{- end }}
