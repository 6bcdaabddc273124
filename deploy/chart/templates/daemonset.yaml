{{- if not .Values.cleanup }}
{{- $name := include "kproxy.name" . }}
{{- $metrics := include "kproxy.metricsAddress" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kproxy.metadata" . | nindent 2 }}
  namespace: {{ toYaml .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ toYaml $name }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  # The rules keep serving while a pod is replaced.
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- /* k8s-app is the same in every release, so `doctor --all-nodes` finds the pods by it. */}}
        {{- include "kproxy.labels" (list . (dict "k8s-app" "kproxy") .Values.podLabels (dict "app.kubernetes.io/name" $name)) | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum }}
        kubectl.kubernetes.io/default-container: kproxy
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ toYaml $name }}
      {{- include "kproxy.placement" . | nindent 6 }}
      # The cluster's DNS is a Service, so it depends on this pod.
      dnsPolicy: Default
      enableServiceLinks: false
      initContainers:
        # The only container that mounts the node's credentials.
        - name: discover
          {{- include "kproxy.image" . | nindent 10 }}
          args:
            - --config=/etc/kproxy/config.conf
            - --master=$(API_SERVER)
            - --discover-to=/var/lib/kproxy
          env:
            - name: API_SERVER
              valueFrom:
                configMapKeyRef: {name: {{ toYaml $name }}, key: apiServer}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/kproxy, readOnly: true}
            - {name: kubeadm-config, mountPath: /etc/kubeadm, readOnly: true}
            {{- if not .Values.apiServer }}
            - {name: kubernetes, mountPath: /etc/kubernetes, readOnly: true}
            - {name: var-lib, mountPath: /host/var/lib, readOnly: true, recursiveReadOnly: IfPossible}
            {{- end }}
            - {name: discovered, mountPath: /var/lib/kproxy}
        {{- if dig "sysctls" "enabled" true .Values.AsMap }}
        # Only a privileged container can write to /proc/sys.
        - name: sysctls
          {{- include "kproxy.image" . | nindent 10 }}
          args: [--config=/var/lib/kproxy/config.conf, --init-only]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: discovered, mountPath: /var/lib/kproxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
        {{- end }}
      containers:
        - name: kproxy
          {{- include "kproxy.image" . | nindent 10 }}
          args:
            - --config=/var/lib/kproxy/config.conf
            - --hostname-override=$(NODE_NAME)
            {{- range $flag, $value := .Values.flags }}
            {{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
            - {{ printf "--%s=%s" (kebabcase $flag) $text | toJson }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ splitList ":" $metrics | last }}
              hostIP: {{ regexReplaceAll `^\[|\]?:\d+$` $metrics "" | toYaml }}
            - name: health
              containerPort: {{ .Values.healthzPort }}
          # Ready means that the first sync is done.
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          # This fails when syncs are stuck, but not while the API server is away.
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # Legacy iptables reaches the kernel through a raw socket.
              add: [NET_ADMIN, NET_RAW]
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: discovered, mountPath: /var/lib/kproxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: config
          configMap:
            name: {{ toYaml $name }}
        - name: kubeadm-config
          configMap: {name: kubeadm-config, optional: true}
        {{- if not .Values.apiServer }}
        # Each distribution keeps kubelet's kubeconfig below one of these. Whole folders, because a
        # pod that mounts a missing file never starts, and cannot say why.
        - name: kubernetes
          hostPath: {path: /etc/kubernetes, type: DirectoryOrCreate}
        - name: var-lib
          hostPath: {path: /var/lib, type: Directory}
        {{- end }}
        - name: discovered
          emptyDir: {}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
