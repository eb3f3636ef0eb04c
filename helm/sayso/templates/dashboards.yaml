{{- if .Values.monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sayso.name" $ }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- merge (deepCopy $.Values.monitoring.dashboards.labels) (include "sayso.labels" $ | fromYaml) | toYaml | nindent 4 }}
data:
  sayso-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
