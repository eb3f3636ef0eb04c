{{/*
KubeRay changes a cluster in place only by adding groups of workers at its end, and Helm sorts a catalog's models. So
an upgrade builds on the groups that the running cluster has. A removed model's group stays, without pods, until the
cluster is next replaced. A tool that only renders the chart sees no cluster.
*/}}

{{/* A digest of each group, by its name, and one of all the rest. Takes `root` and `cluster`. */}}
{{- define "sayso.digests" -}}
{{- $rest := list (omit .cluster "workerGroupSpecs") (include "sayso.name" .root) .root.Values.upgradeStrategy }}
{{- $digests := dict "cluster" (toJson $rest | sha256sum | trunc 16) }}
{{- range .cluster.workerGroupSpecs }}{{ $_ := set $digests .groupName (toJson . | sha256sum | trunc 16) }}{{ end }}
{{- toJson $digests }}
{{- end }}

{{/* The RayService's `name`, `groups` and `digests` of a catalog's cluster that can stay. Takes `root` and `digests`. */}}
{{- define "sayso.running" -}}
{{- $v := .root.Values }}
{{- $namespace := .root.Release.Namespace }}
{{- $newest := dict }}
{{- if and $v.models .root.Release.IsUpgrade }}
{{- range (lookup "ray.io/v1" "RayCluster" $namespace "").items }}
{{- $isOurs := eq (dig "labels" "app.kubernetes.io/instance" "" .metadata) (include "sayso.instance" $.root) }}
{{- $isNewer := ge .metadata.creationTimestamp (dig "metadata" "creationTimestamp" "" $newest) }}
{{- if and $isOurs $isNewer (not .metadata.deletionTimestamp) }}{{ $newest = . }}{{ end }}
{{- end }}
{{- end }}
{{- $theirs := dig "metadata" "annotations" "checksum/groups" "{}" $newest | fromJson }}
{{- if and $theirs (deepEqual (merge dict $theirs .digests) (merge dict .digests $theirs)) }}
{{- $name := get $newest.metadata.labels "ray.io/originated-from-cr-name" }}
{{- with lookup "ray.io/v1" "RayService" $namespace $name }}
{{- $old := include "sayso.routing" .spec.serveConfigV2 | fromJson }}
{{- $new := include "sayso.routing" (include "sayso.serveConfig" $.root) | fromJson }}
{{- /* Only a second cluster can change the models and the routes to them at one moment. */}}
{{- if or (deepEqual $old.models $new.models) (deepEqual $old.routes $new.routes) (eq $v.upgradeStrategy "Recreate") }}
{{- dict "name" $name "groups" $newest.spec.workerGroupSpecs "digests" $theirs | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The `models` of a Serve config's text, and its `routes` with the default. */}}
{{- define "sayso.routing" -}}
{{- $front := first (fromYaml .).applications }}
{{- $models := $front.args.models | default list }}
{{- $routes := list (first $front.deployments).user_config ($front.args.default_model | default (first $models)) }}
{{- dict "models" $models "routes" $routes | toJson }}
{{- end }}
