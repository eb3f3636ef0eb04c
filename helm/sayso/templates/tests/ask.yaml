{{- /* `helm uninstall` leaves a test's pod behind. An older Helm would delete it before `--logs` has read it. */}}
{{- $deletion := "before-hook-creation" }}
{{- if semverCompare ">=4.2.0-0" .Capabilities.HelmVersion.Version }}{{ $deletion = "before-hook-creation,hook-succeeded" }}{{ end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "sayso.name" . }}-test
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (dict "app.kubernetes.io/name" "sayso-test") (include "sayso.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" $deletion) .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- include "sayso.podBasics" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  {{- with .Values.gateway.nodeSelector }}
  nodeSelector: {{ toJson . }}
  {{- end }}
  {{- with .Values.gateway.tolerations }}
  tolerations: {{ toJson . }}
  {{- end }}
  containers:
    - name: ask
      image: {{ include "sayso.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext:
        {{- include "sayso.containerSecurity" . | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      env:
        - {name: URL, value: {{ include "sayso.url" . | quote }}}
        {{- if .Values.secrets.apiKeys }}
        - {name: KEYS, value: /etc/sayso/keys}
        {{- end }}
      command:
        - bash
        - -c
        - |
          if [[ -n $KEYS ]]; then
            export TYPESAFE_API_KEY=`awk '{sub(/\r$/, "")} NF && $1 !~ /^#/ {print $1; exit}' "$KEYS"`
          fi
          sayso ask --url "$URL" --json <<'END'
          {"state": "Order 4417 arrived broken. I want my money back.",
           "questions": {"refund": {"type": "noul", "instructions": "Does the customer want a refund?"}}}
          END
  {{- if .Values.secrets.apiKeys }}
  {{- $storage := include "sayso.storage" (dict "root" . "role" "test") | fromYaml }}
      volumeMounts: {{ toJson $storage.mounts }}
  volumes: {{ toJson $storage.volumes }}
  {{- end }}
