"""Reads what kube-proxy's live rules do with each frontend, in each of its modes."""
