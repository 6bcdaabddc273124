"""Kubernetes objects in, plans out. Every policy is decided here, and nothing here does I/O."""
