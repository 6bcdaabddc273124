# Either of these replaces "kproxy" in the objects' names and in the pods' selector, as a second
# release needs. If both are set, fullnameOverride counts.
nameOverride: ""
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

image:
  repository: localhost/kproxy
  # If empty, the chart's appVersion.
  tag: ""
  # sha256:…, to pin the image.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# https://HOST:PORT, and not the `kubernetes` Service. If empty, the address that each node's
# kubelet uses. If given, the pod mounts none of the node's credentials.
apiServer: ""
# nftables or iptables. If empty or ipvs, nftables wherever it works.
mode: ""
# The pod network: one range, or one for each IP family with a comma between them.
# If empty, kubeadm's podSubnet, which only a release in kube-system can read.
clusterCIDR: ""
# Where /metrics and /configz are served, to anyone who can connect. If empty, 127.0.0.1:10249,
# or 0.0.0.0:10249 with podMonitor.enabled.
metricsBindAddress: ""
healthzPort: 10256
# Send long Service connections through a flowtable, past every firewall rule: see docs/fast-path.md.
fastPath: false
# The section `conntrack` of the config file. Unless maxPerCore is given, the table is sized on
# real machines, and left alone on nodes that are containers.
conntrack:
  # Or conntrack would leave a late packet untranslated, and its receiver would answer RST.
  tcpBeLiberal: true
# Any other field of a KubeProxyConfiguration, such as `nodePortAddresses: [primary]`.
config: {}
# The one privileged container, which sets sysctls and loads modules before the proxy starts.
# Without it the nodes must come with those: see docs/install.md.
sysctls:
  enabled: true

# Settings that have a flag and no field. Each key becomes its flag: serviceMetrics is
# --service-metrics. The others are defaultAlgorithm, iptablesFlavor, loggingFormat and v.
flags:
  # Export traffic metrics for each Service.
  serviceMetrics: false
  # What to do about endpoints that are ready but fail: "off", "observe", "retry" or "eject".
  endpointHealth: retry
# More arguments for the daemon, after all others.
extraArgs: []
# More environment variables for the daemon, such as `{name: HTTPS_PROXY, value: …}`.
extraEnv: []

# No limits: use grows with the cluster, and a killed proxy leaves stale rules.
resources:
  requests: {cpu: 25m, memory: 96Mi}
# The rules keep serving while a pod is replaced.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1
# How long a new pod must stay ready before an update goes on to the next node.
minReadySeconds: 0
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# These nodes run no DaemonSet or have a proxy built in. A pod that stayed Pending on one of them
# would hold up every update.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
podLabels: {}
podAnnotations: {}

# These two need the Prometheus Operator. Give the labels that your Prometheus selects by.
podMonitor:
  # This opens the metrics port to the network.
  enabled: false
  labels: {}
  # Such as 30s. If empty, Prometheus's own.
  interval: ""
alerts:
  enabled: false
  labels: {}
  # Where your copy of kproxy's docs folder is served, for each alert's runbook_url.
  docsUrl: docs
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  # If empty, the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"

# Install no proxy, but a DaemonSet that removes kproxy's rules from every node. Only a release
# named kproxy-cleanup may set this.
cleanup: false
