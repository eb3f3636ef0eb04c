{{/* Takes a model's name, which is empty for a lone one, and a message in the words of a lone model's values. */}}
{{- define "sayso.failFor" -}}
{{- $message := last . }}
{{- with first . }}
{{- $message = replace "model.name" "model.model" $message | replace "settings.tensor_parallel" "model.tensor_parallel" }}
{{- $message = regexReplaceAll "\\b(?:model\\.|(worker\\.|replicas\\.))([a-z])" $message (printf "models.%s.${1}${2}" .) }}
{{- end }}
{{- fail $message }}
{{- end }}

{{/* Takes one model's `Values` and `name`, from sayso.models. */}}
{{- define "sayso.checkModel" -}}
{{- $v := .Values }}
{{- include "sayso.checkPod" (dict "root" . "role" "worker" "name" .name) }}
{{- if not $v.model.name }}
{{- include "sayso.failFor" (list $.name "model.name is required: a hub name such as theunnecessarythings/JADE, a folder such as /models/jade, or s3://BUCKET/PREFIX.") }}
{{- end }}
{{- if and (contains "://" $v.model.name) (not (regexMatch "^s3://[^/]" $v.model.name)) }}
{{- include "sayso.failFor" (list $.name (printf "model.name is %s, and the only URL that it may be is s3://BUCKET/PREFIX." $v.model.name)) }}
{{- end }}
{{- if and $v.model.revision (not (regexMatch "^[0-9a-f]{40}$" $v.model.revision)) }}
{{- include "sayso.failFor" (list $.name (printf "model.revision is %q, which is not a commit of 40 digits. A branch or a tag can move under a running release; `sayso inspect` prints its commit." $v.model.revision)) }}
{{- end }}
{{- if and $v.model.revision (isAbs $v.model.name) }}
{{- include "sayso.failFor" (list $.name "model.revision is for a hub or a bucket, and model.name is a folder.") }}
{{- end }}
{{- if and (hasPrefix "s3://" $v.model.name) (not $v.model.revision) }}
{{- include "sayso.failFor" (list $.name (printf "model.revision is required, because a bucket's files can change under a running release. `sayso inspect %s` prints it." $v.model.name)) }}
{{- end }}
{{- if and $v.model.calibration (not (regexMatch "^(/|s3://[^/])" $v.model.calibration)) }}
{{- $file := fromJson $v.model.calibration }}
{{- if ne (get $file "format") "sayso-calibration" }}
{{- include "sayso.failFor" (list $.name "model.calibration should be the text of a file from `sayso calibrate` or `sayso learn`, its s3:// URL, or its whole path on the workers. For the text, use --set-file model.calibration=FILE.") }}
{{- end }}
{{- /* Helm keeps the text twice in a Secret of at most 1 MiB, and a head's weights hardly compress. */}}
{{- if and (gt (len $v.model.calibration) 400000) (gt (int $file.format_version) 1) }}
{{- include "sayso.failFor" (list $.name (printf "model.calibration has %d bytes, and at most 400000 fit in a release. Put the file in a bucket or on a volume, and give its URL or path." (len $v.model.calibration))) }}
{{- end }}
{{- end }}
{{- if and (regexMatch "^(/|s3://).*#sha" $v.model.calibration) (not (regexMatch "#sha256=[0-9a-fA-F]{64}$" $v.model.calibration)) }}
{{- include "sayso.failFor" (list $.name "model.calibration has a malformed hash. It should end in #sha256= and the 64 digits that `sha256sum` prints.") }}
{{- end }}
{{- if regexMatch "^s3://[^/]*/?(#.*)?$" $v.model.calibration }}
{{- include "sayso.failFor" (list $.name "model.calibration names no file. It should be s3://BUCKET/FILE.") }}
{{- end }}
{{- /* A lone model's hash is taken when it is deployed. Each replica of a catalog reads the bucket by itself. */}}
{{- if and .name (hasPrefix "s3://" $v.model.calibration) (not (contains "#sha256=" $v.model.calibration)) }}
{{- include "sayso.failFor" (list $.name "model.calibration must end in #sha256=HASH, as `sha256sum` prints it. Otherwise a changed file would reach only the replicas that start later.") }}
{{- end }}
{{- if and $v.volumes.models (not (regexMatch "^/models(/|$)" $v.model.name)) }}
{{- include "sayso.failFor" (list $.name "model.name must be a folder under /models, because volumes.models is set and the hub is then not used.") }}
{{- end }}
{{- if gt (int $v.replicas.min) (int $v.replicas.max) }}
{{- include "sayso.failFor" (list $.name (printf "replicas.min, %d, is above replicas.max, %d." (int $v.replicas.min) (int $v.replicas.max))) }}
{{- end }}
{{- $parallel := gt (int ($v.settings.tensor_parallel | default 1)) 1 }}
{{- $shared := gt (int $v.worker.replicasPerGpu) 1 }}
{{- if and $parallel $shared }}
{{- include "sayso.failFor" (list $.name "worker.replicasPerGpu and settings.tensor_parallel cannot both be above 1.") }}
{{- end }}
{{- if and (not $v.worker.gpu) (or $parallel $shared) }}
{{- include "sayso.failFor" (list $.name "worker.replicasPerGpu and settings.tensor_parallel must be 1, because worker.gpu is false.") }}
{{- end }}
{{- if or (dig "limits" "nvidia.com/gpu" "" $v.worker.resources) (dig "requests" "nvidia.com/gpu" "" $v.worker.resources) }}
{{- include "sayso.failFor" (list $.name "worker.resources cannot name nvidia.com/gpu. A pod's GPUs follow from worker.gpu and settings.tensor_parallel.") }}
{{- end }}
{{- end }}

{{- define "sayso.checkCatalog" -}}
{{- $v := .Values }}
{{- $models := $v.models | default dict }}
{{- $routes := $v.routes | default dict }}
{{- $known := keys $models | sortAlpha | join ", " }}
{{- if and (not $models) (or $routes $v.defaultModel) }}
{{- fail "routes and defaultModel need models, a catalog in place of the one model." }}
{{- end }}
{{- if and $models (or $v.model.name $v.model.revision $v.model.calibration $v.settings.served_name $v.settings.base_model) }}
{{- fail "With models, leave out model, settings.served_name and settings.base_model. Each model has its own." }}
{{- end }}
{{- if and (or $v.defaultModel (gt (len $models) 1)) (not (or (hasKey $models (toString $v.defaultModel)) (hasKey $routes (toString $v.defaultModel)))) }}
{{- fail (printf "defaultModel should name a route or one of the models: %s. It answers the requests that name none." $known) }}
{{- end }}
{{- $bytes := 0 }}
{{- range $models }}{{ $bytes = add $bytes (len (.calibration | default "")) }}{{ end }}
{{- if gt $bytes 400000 }}
{{- fail (printf "The models' calibrations have %d bytes in all, and at most 400000 fit in a release. Put the large ones in a bucket or on a volume, and give their URLs or paths." $bytes) }}
{{- end }}
{{- range $name, $route := $routes }}
{{- if kindIs "string" $route }}{{ $route = dict "model" $route }}{{ end }}
{{- if hasKey $models $name }}{{ fail (printf "routes.%s has a model's name. Give it another." $name) }}{{ end }}
{{- if or (ne (len (omit $route "shadow")) 1) (and $route.shadow (not $route.model)) }}
{{- fail (printf "routes.%s should have exactly one of model, split and cascade, and a shadow only with model." $name) }}
{{- end }}
{{- $named := concat (values (pick $route "model" "shadow")) (keys ($route.split | default dict)) ($route.cascade | default list) }}
{{- range $named }}
{{- if not (hasKey $models .) }}{{ fail (printf "routes.%s names %q, and the models are %s." $name . $known) }}{{ end }}
{{- end }}
{{- if ne (len $named) (len (uniq $named)) }}{{ fail (printf "routes.%s names one model twice." $name) }}{{ end }}
{{- if and (hasKey $route "split") (not (compact (values $route.split))) }}
{{- fail (printf "routes.%s needs a weight above 0." $name) }}
{{- end }}
{{- end }}
{{- end }}
