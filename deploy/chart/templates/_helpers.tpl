{{/* The name of the objects, and the label by which the DaemonSet selects its pods. */}}
{{- define "kproxy.name" -}}
{{ coalesce .Values.fullnameOverride .Values.nameOverride "kproxy" }}
{{- end }}

{{/* Takes a list: the root context, then sets of labels. Each wins over commonLabels and those before it. */}}
{{- define "kproxy.labels" -}}
{{- $labels := dict }}
{{- range prepend (rest .) (first .).Values.commonLabels }}
{{- $labels = mergeOverwrite $labels (. | default dict) }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{/* The name and labels of one of the proxy's objects. */}}
{{- define "kproxy.metadata" -}}
{{- $name := include "kproxy.name" . -}}
name: {{ toYaml $name }}
labels:
  {{- include "kproxy.labels" (list . (dict "app.kubernetes.io/name" $name)) | nindent 2 }}
{{- end }}

{{/* The metrics port needs no credentials, so it is on loopback unless it is to be scraped. */}}
{{- define "kproxy.metricsAddress" -}}
{{ coalesce .Values.metricsBindAddress (and .Values.podMonitor.enabled "0.0.0.0:10249") "127.0.0.1:10249" }}
{{- end }}

{{/* A container's image and pull policy. */}}
{{- define "kproxy.image" -}}
{{- $image := .Values.image -}}
image: {{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* The fields of a pod that put it on every node, for the proxy and its clean-up alike. */}}
{{- define "kproxy.placement" -}}
hostNetwork: true
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The config file. */}}
{{- define "kproxy.config" -}}
{{- $config := omit (.Values.config | default dict) "apiVersion" "kind" -}}
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# If empty, nftables wherever it works, and iptables elsewhere.
mode: {{ .Values.mode | default "" | quote }}
# The pod network. If empty, kubeadm's podSubnet.
clusterCIDR: {{ .Values.clusterCIDR | default "" | quote }}
# Anyone who can connect to this address can read /metrics and /configz.
{{ dict "metricsBindAddress" (include "kproxy.metricsAddress" .) | toYaml }}
healthzBindAddress: 0.0.0.0:{{ .Values.healthzPort }}
{{- if not (hasKey $config "oomScoreAdj") }}
# What kubelet gives a node-critical pod. Going lower would take another capability.
oomScoreAdj: -997
{{- end }}
{{- if .Values.fastPath }}
fastPath: true
{{- end }}
{{- with .Values.conntrack }}
{{ dict "conntrack" . | toYaml }}
{{- end }}
{{- with $config }}
{{ toYaml . }}
{{- end }}
{{- end }}
