"""Objects from a Kubernetes API server, and Events to it."""
