"""A kube-proxy replacement whose syncs cost only what changed."""

__version__ = "0.1.0"
