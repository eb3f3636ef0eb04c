{{/* Under an alias, the chart may share its release with itself. */}}
{{- define "sayso.instance" -}}
{{- if or .Chart.IsRoot (eq .Chart.Name "sayso") }}{{ .Release.Name }}
{{- else }}{{ printf "%s-%s" .Release.Name (kebabcase .Chart.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}
{{- end }}

{{- define "sayso.name" -}}
{{ .Values.nameOverride | default .Release.Name }}
{{- end }}

{{- define "sayso.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "sayso.url" -}}
http://{{ include "sayso.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{/* Pods carry no chart version: a changed pod makes KubeRay build a new cluster. */}}
{{- define "sayso.selector" -}}
app.kubernetes.io/name: sayso
app.kubernetes.io/instance: {{ include "sayso.instance" . | quote }}
{{- end }}

{{/* Selects the head too, which must keep KubeRay's own name, or KubeRay's Service for it would select nothing. */}}
{{- define "sayso.everyPod" -}}
matchLabels:
  app.kubernetes.io/instance: {{ include "sayso.instance" . | quote }}
matchExpressions:
  - {key: app.kubernetes.io/name, operator: In, values: [sayso, kuberay]}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "sayso.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary (include "sayso.name" .) "" .Values.serviceAccount.create) }}
{{- end }}

{{- define "sayso.labels" -}}
{{ include "sayso.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The worker pods that the minimum of replicas needs. */}}
{{- define "sayso.leastWorkers" -}}
{{ divf .Values.replicas.min .Values.worker.replicasPerGpu | ceil | int }}
{{- end }}

{{/* A replica's whole cores. A GPU replica takes one, and its pod's other cores are there for vLLM's processes. */}}
{{- define "sayso.cores" -}}
{{- if .Values.worker.gpu }}1
{{- else }}
{{- $cpu := dig "requests" "cpu" (dig "limits" "cpu" 1 .Values.worker.resources) .Values.worker.resources | toString }}
{{- ternary (divf (trimSuffix "m" $cpu) 1000) (float64 $cpu) (hasSuffix "m" $cpu) | floor | max 1 }}
{{- end }}
{{- end }}
