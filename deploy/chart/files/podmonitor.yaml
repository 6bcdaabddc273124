# The pods' metrics port has to be opened first: see docs/install.md.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kproxy
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kproxy
  podMetricsEndpoints:
    - port: metrics
      # In traffic metrics, `namespace` is the Service's and not this pod's.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        # The alerts and the dashboard look for job="kproxy", whatever a release is named.
        - targetLabel: job
          replacement: kproxy
