{{/* What values.schema.json cannot say, or cannot say clearly. */}}
{{- define "sayso.check" -}}
{{- $v := .Values }}
{{- $name := include "sayso.name" . }}
{{- $from := ternary "The release's name" "The release's name with the chart's" .Chart.IsRoot }}
{{- if $v.nameOverride }}{{ $from = "nameOverride" }}{{ end }}
{{- if and .Chart.IsRoot (hasKey $v "enabled") (not $v.enabled) }}
{{- fail "enabled is false, which only a parent chart's `condition` acts on. Leave it out, or do not install the chart." }}
{{- end }}
{{- if gt (len $name) 47 }}
{{- fail (printf "%s, %s, has %d characters, and KubeRay takes 47. Set a shorter nameOverride." $from $name (len $name)) }}
{{- end }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $name) }}
{{- fail (printf "%s, %s, must start with a letter and hold only a-z, 0-9 and '-'. Set such a nameOverride." $from $name) }}
{{- end }}
{{- if not $v.image.repository }}
{{- fail "image.repository is required. Build and push an image from cluster/Dockerfile." }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" $v.image.repository }}
{{- fail "image.repository has a tag or a digest. Put that in image.tag." }}
{{- end }}
{{- range $role := list "head" "gateway" }}{{ include "sayso.checkPod" (dict "root" $ "role" $role) }}{{ end }}
{{- include "sayso.checkCatalog" . }}
{{- range $name, $own := include "sayso.models" . | fromJson }}
{{- include "sayso.checkModel" (dict "Values" $own "name" $name) }}
{{- end }}
{{- range $v.env }}
{{- if and (eq .name "HF_TOKEN") $v.secrets.hubToken }}{{ fail "env sets HF_TOKEN, and so does secrets.hubToken." }}{{ end }}
{{- end }}
{{- if and ($v.serviceAccount).annotations (not $v.serviceAccount.create) }}
{{- fail "serviceAccount.annotations needs serviceAccount.create=true. The chart annotates only an account that it makes." }}
{{- end }}
{{- if and $v.settings.features_route (not $v.secrets.apiKeys) }}
{{- fail "settings.features_route needs secrets.apiKeys." }}
{{- end }}
{{- if and (or $v.settings.decision_log_states $v.settings.decision_log_gib) (not $v.volumes.decisionLog) }}
{{- fail "settings.decision_log_states and settings.decision_log_gib need volumes.decisionLog." }}
{{- end }}
{{- if and $v.monitoring.enabled (not $v.secrets.rayToken) }}
{{- fail "monitoring.enabled needs secrets.rayToken, because Ray's metrics port asks Prometheus for that token." }}
{{- end }}
{{- if not (or $v.secrets.apiKeys $v.allowNoKey) }}
{{- fail "secrets.apiKeys is required, or anyone who reaches the Service could use the model. If that is meant, set allowNoKey." }}
{{- end }}
{{- if and $v.ingress.enabled (not $v.ingress.host) }}
{{- fail "ingress.host is required, because ingress.enabled is true." }}
{{- end }}
{{- if and $v.redis.passwordSecret (not $v.redis.address) }}
{{- fail "redis.passwordSecret is set without redis.address." }}
{{- end }}
{{- end }}

{{/* Takes `root`, `role` and, for a catalog's worker, its model's `name`. */}}
{{- define "sayso.checkPod" -}}
{{- $v := .root.Values }}
{{- $role := .role }}
{{- range $kind := list "memory" "ephemeral-storage" }}
{{- $asked := dig "requests" $kind 0 (get $v $role).resources }}
{{- $most := dig "limits" $kind $asked (get $v $role).resources }}
{{- if gt (include "sayso.bytes" $asked | float64) (include "sayso.bytes" $most | float64) }}
{{- include "sayso.failFor" (list $.name (printf "%s.resources.requests.%s, %v, is above %s.resources.limits.%s, %v." $role $kind $asked $role $kind $most)) }}
{{- end }}
{{- end }}
{{- include "sayso.checkNames" . }}
{{- end }}

{{/* KubeRay would take these mistakes, and then fail to make the pod. Takes `root` and `role`. */}}
{{- define "sayso.checkNames" -}}
{{- $role := .role }}
{{- $own := get .root.Values $role }}
{{- $volumes := list }}
{{- range (include "sayso.storage" . | fromYaml).volumes }}
{{- if has .name $volumes }}{{ fail (printf "%s.extraVolumes names a volume %q, and the pod already has one." $role .name) }}{{ end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- $containers := list "ray" "autoscaler" "wait-gcs-ready" }}
{{- $mounts := $own.extraVolumeMounts | default list }}
{{- range $own.initContainers }}
{{- if has .name $containers }}{{ fail (printf "%s.initContainers uses the name %q, which is taken." $role .name) }}{{ end }}
{{- $containers = append $containers .name }}
{{- $mounts = concat $mounts (.volumeMounts | default list) }}
{{- end }}
{{- range $mounts }}
{{- if not (has .name $volumes) }}{{ fail (printf "A mount under %s names the volume %q, which is not in %s.extraVolumes." $role .name $role) }}{{ end }}
{{- end }}
{{- end }}

{{- define "sayso.bytes" -}}
{{- $unit := toString . | regexFind "[kKMGT]i?$" }}
{{- $units := dict "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit | default 1) }}
{{- end }}
