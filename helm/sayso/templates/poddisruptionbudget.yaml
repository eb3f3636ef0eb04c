{{- /*
A RayCluster has no scale subresource, so a budget can only be a whole minAvailable. A lone pod gets none: it would
block its node's drain for ever.
*/}}
{{- range $role, $least := dict "gateway" .Values.gateway.count "worker" (include "sayso.leastWorkers" .) }}
{{- if and $.Values.disruptionBudget.enabled (gt (int $least) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "sayso.name" $ }}-{{ $role }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "sayso.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ sub $least 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sayso.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
