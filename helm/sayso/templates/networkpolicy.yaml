{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $ours := include "sayso.everyPod" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "sayso.name" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "sayso.labels" . | nindent 4 }}
spec:
  podSelector: {{ toJson $ours }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ toJson $ours }}
    # The Service selects the workers too; Ray's proxy there hands requests on to a gateway.
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      {{- $test := dict "podSelector" (dict "matchLabels" (merge (dict "app.kubernetes.io/name" "sayso-test") $ours.matchLabels)) }}
      from: {{ append . $test | toJson }}
      {{- end }}
    {{- /* An empty `from` would admit everyone. */}}
    {{- with $policy.operator }}
    - ports: [{port: 8265}, {port: 8000}]
      from: {{ toJson . }}
    {{- end }}
    {{- with $policy.prometheus }}
    - ports: [{port: 8080}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
