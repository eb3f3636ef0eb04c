{{- if .Values.monitoring.enabled }}
{{- $monitoring := .Values.monitoring }}
{{- $release := printf "job=%q, namespace=%q" (include "sayso.name" .) .Release.Namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sayso.name" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (deepCopy $monitoring.labels) (include "sayso.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: sayso
      rules:
        {{- range (.Files.Get "alerts.yaml" | fromYaml).groups | first | dig "rules" list }}
        {{- $expr := replace "job=\"sayso\"" $release .expr }}
        {{- if eq (.alert | default "") "SaysoSlow" }}
        {{- $expr = regexReplaceAllLiteral "> [0-9.]+$" $expr (printf "> %v" $monitoring.slowSeconds) }}
        {{- end }}
        {{- if not (has (.alert | default "") $monitoring.disabledAlerts) }}
        {{- set . "expr" $expr | list | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
{{- end }}
