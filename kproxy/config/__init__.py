"""Flags and the KubeProxyConfiguration file, resolved to one `Settings` value."""
