apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kproxy
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kproxy
  # The alerts and the dashboard look for job="kproxy".
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      # In traffic metrics, `namespace` is the Service's and not this pod's.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
