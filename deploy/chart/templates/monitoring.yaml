{{- if not .Values.cleanup }}
{{- $name := include "kproxy.name" . }}
{{- if .Values.podMonitor.enabled }}
{{- $spec := (.Files.Get "files/podmonitor.yaml" | fromYaml).spec }}
{{- $_ := set $spec.selector.matchLabels "app.kubernetes.io/name" $name }}
{{- with .Values.podMonitor.interval }}
{{- $_ := set (first $spec.podMetricsEndpoints) "interval" . }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ toYaml $name }}
  namespace: {{ toYaml .Release.Namespace }}
  labels:
    {{- include "kproxy.labels" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- $spec := (.Files.Get "files/rules.yaml" | fromYaml).spec }}
{{- $docs := .Values.alerts.docsUrl | default "docs" | trimSuffix "/" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ toYaml $name }}
  namespace: {{ toYaml .Release.Namespace }}
  labels:
    {{- include "kproxy.labels" (list . .Values.alerts.labels) | nindent 4 }}
spec:
  {{- toYaml $spec | replace "runbook_url: docs/" (printf "runbook_url: %s/" $docs) | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "kproxy.labels" (list . .Values.dashboard.labels) | nindent 4 }}
data:
  kproxy.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
