{{/* What values.schema.json cannot say, or cannot say clearly. */}}
{{- define "sayso.check" -}}
{{- $v := .Values }}
{{- $name := include "sayso.name" . }}
{{- $from := ternary "nameOverride" "The release's name" (ne $v.nameOverride "") }}
{{- if gt (len $name) 47 }}
{{- fail (printf "%s, %s, has %d characters, and KubeRay takes 47. Set a shorter nameOverride." $from $name (len $name)) }}
{{- end }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $name) }}
{{- fail (printf "%s, %s, must start with a letter and hold only a-z, 0-9 and '-'. Set such a nameOverride." $from $name) }}
{{- end }}
{{- if not $v.model.name }}
{{- fail "model.name is required: a hub name such as theunnecessarythings/JADE, a folder such as /models/jade, or s3://BUCKET/PREFIX." }}
{{- end }}
{{- if and (contains "://" $v.model.name) (not (regexMatch "^s3://[^/]" $v.model.name)) }}
{{- fail (printf "model.name is %s, and the only URL that it may be is s3://BUCKET/PREFIX." $v.model.name) }}
{{- end }}
{{- if not $v.image.repository }}
{{- fail "image.repository is required. Build and push an image from cluster/Dockerfile." }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" $v.image.repository }}
{{- fail "image.repository has a tag or a digest. Put that in image.tag." }}
{{- end }}
{{- range $role := list "head" "gateway" "worker" }}
{{- range $kind := list "memory" "ephemeral-storage" }}
{{- $asked := dig "requests" $kind 0 (get $v $role).resources }}
{{- $most := dig "limits" $kind $asked (get $v $role).resources }}
{{- if gt (include "sayso.bytes" $asked | float64) (include "sayso.bytes" $most | float64) }}
{{- fail (printf "%s.resources.requests.%s, %v, is above %s.resources.limits.%s, %v." $role $kind $asked $role $kind $most) }}
{{- end }}
{{- end }}
{{- include "sayso.checkNames" (dict "root" $ "role" $role) }}
{{- end }}
{{- range $v.env }}
{{- if and (eq .name "HF_TOKEN") $v.secrets.hubToken }}{{ fail "env sets HF_TOKEN, and so does secrets.hubToken." }}{{ end }}
{{- end }}
{{- if and $v.model.revision (not (regexMatch "^[0-9a-f]{40}$" $v.model.revision)) }}
{{- fail (printf "model.revision is %q, which is not a commit of 40 digits. A branch or a tag can move under a running release; `sayso inspect` prints its commit." $v.model.revision) }}
{{- end }}
{{- if and $v.model.revision (isAbs $v.model.name) }}
{{- fail "model.revision is for a hub or a bucket, and model.name is a folder." }}
{{- end }}
{{- if and (hasPrefix "s3://" $v.model.name) (not $v.model.revision) }}
{{- fail (printf "model.revision is required, because a bucket's files can change under a running release. `sayso inspect %s` prints it." $v.model.name) }}
{{- end }}
{{- if and ($v.serviceAccount).annotations (not $v.serviceAccount.create) }}
{{- fail "serviceAccount.annotations needs serviceAccount.create=true. The chart annotates only an account that it makes." }}
{{- end }}
{{- if and $v.model.calibration (not (regexMatch "^(/|s3://[^/])" $v.model.calibration)) }}
{{- $file := fromJson $v.model.calibration }}
{{- if ne (get $file "format") "sayso-calibration" }}
{{- fail "model.calibration should be the text of a file from `sayso calibrate` or `sayso learn`, its s3:// URL, or its whole path on the workers. For the text, use --set-file model.calibration=FILE." }}
{{- end }}
{{- /* Helm keeps the text twice in a Secret of at most 1 MiB, and a head's weights hardly compress. */}}
{{- if and (gt (len $v.model.calibration) 400000) (gt (int $file.format_version) 1) }}
{{- fail (printf "model.calibration has %d bytes, and at most 400000 fit in a release. Put the file in a bucket or on a volume, and give its URL or path." (len $v.model.calibration)) }}
{{- end }}
{{- end }}
{{- if and $v.settings.features_route (not $v.secrets.apiKeys) }}
{{- fail "settings.features_route needs secrets.apiKeys." }}
{{- end }}
{{- if and (or $v.settings.decision_log_states $v.settings.decision_log_gib) (not $v.volumes.decisionLog) }}
{{- fail "settings.decision_log_states and settings.decision_log_gib need volumes.decisionLog." }}
{{- end }}
{{- if and $v.volumes.models (not (regexMatch "^/models(/|$)" $v.model.name)) }}
{{- fail "model.name must be a folder under /models, because volumes.models is set and the hub is then not used." }}
{{- end }}
{{- if gt (int $v.replicas.min) (int $v.replicas.max) }}
{{- fail (printf "replicas.min, %d, is above replicas.max, %d." (int $v.replicas.min) (int $v.replicas.max)) }}
{{- end }}
{{- $parallel := gt (int ($v.settings.tensor_parallel | default 1)) 1 }}
{{- $shared := gt (int $v.worker.replicasPerGpu) 1 }}
{{- if and $parallel $shared }}
{{- fail "worker.replicasPerGpu and settings.tensor_parallel cannot both be above 1." }}
{{- end }}
{{- if and (not $v.worker.gpu) (or $parallel $shared) }}
{{- fail "worker.replicasPerGpu and settings.tensor_parallel must be 1, because worker.gpu is false." }}
{{- end }}
{{- if or (dig "limits" "nvidia.com/gpu" "" $v.worker.resources) (dig "requests" "nvidia.com/gpu" "" $v.worker.resources) }}
{{- fail "worker.resources cannot name nvidia.com/gpu. A pod's GPUs follow from worker.gpu and settings.tensor_parallel." }}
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
