{{- /* Refuses the values that the schema cannot explain well, or cannot see. It makes no object. */}}

{{- /* Argo CD renders every change as an install, so .Release.IsUpgrade would not protect its releases. */}}
{{- if and .Values.cleanup (ne .Release.Name "kproxy-cleanup") }}
{{- fail "cleanup=true would replace the proxy and remove every node's rules; to mean that, uninstall this release and install one named kproxy-cleanup" }}
{{- end }}

{{- /* With one of these flags the pod would remove the rules, or stop following the cluster. */}}
{{- range .Values.extraArgs }}
{{- if regexMatch "^--(cleanup|manifests|dry-run|init-only|write-config-to|discover-to|help|version)(=|$)" (replace "_" "-" .) }}
{{- fail (printf "extraArgs has %s, with which the pods would not serve the cluster's Services" .) }}
{{- end }}
{{- end }}

{{- $ownValues := dict "mode" "mode" "clusterCIDR" "clusterCIDR" "conntrack" "conntrack" "fastPath" "fastPath" "metricsBindAddress" "metricsBindAddress" "healthzBindAddress" "healthzPort" }}
{{- range $field, $value := $ownValues }}
{{- if hasKey ($.Values.config | default dict) $field }}
{{- fail (printf "config.%s has a value of its own; set %s instead" $field $value) }}
{{- end }}
{{- end }}

{{- if and .Values.podMonitor.enabled (regexMatch `^(127\.|\[::1\])` (include "kproxy.metricsAddress" .)) }}
{{- fail "podMonitor.enabled needs a metricsBindAddress that Prometheus can reach; leave that empty" }}
{{- end }}
