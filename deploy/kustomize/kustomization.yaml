apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - resources.yaml
# The ConfigMap's name ends in a hash of its data, so a change rolls the pods.
configMapGenerator:
  - name: kproxy
    namespace: kube-system
    options:
      labels: {app.kubernetes.io/name: kproxy}
    files:
      - config.conf
    literals:
      # https://HOST:PORT. If empty, the address that the node's kubelet uses.
      - apiServer=
