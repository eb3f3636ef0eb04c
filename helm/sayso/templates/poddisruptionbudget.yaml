{{- /*
A RayCluster has no scale subresource, so a budget can only be a whole minAvailable. A lone pod gets none: it would
block its node's drain for ever.
*/}}
{{- $groups := dict "gateway" .Values.gateway.count }}
{{- range include "sayso.models" . | fromJson }}
{{- $_ := set $groups .group (include "sayso.leastWorkers" (dict "Values" .)) }}
{{- end }}
{{- range $group, $least := $groups }}
{{- if and $.Values.disruptionBudget.enabled (gt (int $least) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "sayso.name" $ }}-{{ $group }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "sayso.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ sub $least 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sayso.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ splitList "-" $group | first }}
      {{- if contains "-" $group }}
      ray.io/group: {{ $group }}
      {{- end }}
{{- end }}
{{- end }}
