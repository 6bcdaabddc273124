"""Benchmarks beside the real kube-proxy. README.md here defines the figures."""
