# Removes kproxy's rules from every node. The rules of a running kube-proxy stay. Stop kproxy
# first: a pod here keeps trying while kproxy runs on its node, and would succeed during a restart.
# That is why this file has a folder of its own, where `kubectl apply -f deploy/` does not look.
#
#   kubectl apply -f deploy/cleanup/
#   kubectl --namespace kube-system rollout status daemonset/kproxy-cleanup
#   kubectl delete -f deploy/cleanup/
#
# Written by `make manifests` from deploy/chart.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kproxy-cleanup
  labels:
    app.kubernetes.io/name: kproxy-cleanup
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kproxy-cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kproxy-cleanup
    spec:
      automountServiceAccountToken: false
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
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: cleanup
          image: localhost/kproxy:0.1.0
          imagePullPolicy: IfNotPresent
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
          image: localhost/kproxy:0.1.0
          imagePullPolicy: IfNotPresent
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
