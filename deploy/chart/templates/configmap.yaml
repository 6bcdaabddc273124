{{- if not .Values.cleanup }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kproxy.metadata" . | nindent 2 }}
  namespace: {{ toYaml .Release.Namespace }}
data:
  # https://HOST:PORT. If empty, the address that the node's kubelet uses.
  apiServer: {{ .Values.apiServer | default "" | quote }}
  config.conf: |
    {{- include "kproxy.config" . | nindent 4 }}
{{- end }}
