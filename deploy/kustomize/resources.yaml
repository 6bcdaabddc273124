# Written by `make manifests` from deploy/chart.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kproxy
  labels:
    app.kubernetes.io/name: kproxy
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kproxy
  labels:
    app.kubernetes.io/name: kproxy
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kproxy
  labels:
    app.kubernetes.io/name: kproxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kproxy
subjects:
  - kind: ServiceAccount
    name: kproxy
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kproxy
  labels:
    app.kubernetes.io/name: kproxy
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kproxy
  # The rules keep serving while a pod is replaced.
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kproxy
        k8s-app: kproxy
      annotations:
        kubectl.kubernetes.io/default-container: kproxy
    spec:
      serviceAccountName: kproxy
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - auto
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      # The cluster's DNS is a Service, so it depends on this pod.
      dnsPolicy: Default
      enableServiceLinks: false
      initContainers:
        # The only container that mounts the node's credentials.
        - name: discover
          image: localhost/kproxy:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/kproxy/config.conf
            - --master=$(API_SERVER)
            - --discover-to=/var/lib/kproxy
          env:
            - name: API_SERVER
              valueFrom:
                configMapKeyRef: {name: kproxy, key: apiServer}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/kproxy, readOnly: true}
            - {name: kubeadm-config, mountPath: /etc/kubeadm, readOnly: true}
            - {name: kubernetes, mountPath: /etc/kubernetes, readOnly: true}
            - {name: var-lib, mountPath: /host/var/lib, readOnly: true, recursiveReadOnly: IfPossible}
            - {name: discovered, mountPath: /var/lib/kproxy}
        # Only a privileged container can write to /proc/sys.
        - name: sysctls
          image: localhost/kproxy:0.1.0
          imagePullPolicy: IfNotPresent
          args: [--config=/var/lib/kproxy/config.conf, --init-only]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: discovered, mountPath: /var/lib/kproxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        - name: kproxy
          image: localhost/kproxy:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - --config=/var/lib/kproxy/config.conf
            - --hostname-override=$(NODE_NAME)
            - "--endpoint-health=retry"
            - "--service-metrics=false"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - name: metrics
              containerPort: 10249
              hostIP: 127.0.0.1
            - name: health
              containerPort: 10256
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
            requests:
              cpu: 25m
              memory: 96Mi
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
            name: kproxy
        - name: kubeadm-config
          configMap: {name: kubeadm-config, optional: true}
        # Each distribution keeps kubelet's kubeconfig below one of these. Whole folders, because a
        # pod that mounts a missing file never starts, and cannot say why.
        - name: kubernetes
          hostPath: {path: /etc/kubernetes, type: DirectoryOrCreate}
        - name: var-lib
          hostPath: {path: /var/lib, type: Directory}
        - name: discovered
          emptyDir: {}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
