{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "sayso.name" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (deepCopy .Values.monitoring.labels) (include "sayso.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    {{- include "sayso.everyPod" . | nindent 4 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        type: Bearer
        credentials: {name: {{ quote .Values.secrets.rayToken }}, key: auth_token}
      relabelings:
        - {targetLabel: job, replacement: {{ include "sayso.name" . | quote }}, action: replace}
      metricRelabelings:
        # Ray puts ray_ before every name, and vLLM calls the model's label model_name.
        - {sourceLabels: [__name__], regex: "ray_((?:sayso|vllm)_.+)", targetLabel: __name__, action: replace}
        - {sourceLabels: [model_name], regex: "(.+)", targetLabel: model, action: replace}
{{- end }}
