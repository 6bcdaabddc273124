{{- if .Values.cleanup }}
{{- $labels := include "kproxy.labels" (list . (dict "app.kubernetes.io/name" "kproxy-cleanup")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kproxy-cleanup
  labels:
    {{- $labels | nindent 4 }}
  namespace: {{ toYaml .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kproxy-cleanup
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "kproxy.placement" . | nindent 6 }}
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: cleanup
          {{- include "kproxy.image" . | nindent 10 }}
          args: [--cleanup]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      # A DaemonSet's pod cannot finish, so being ready is how it says that its node is clean.
      containers:
        - name: done
          {{- include "kproxy.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsUser: 65534
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
