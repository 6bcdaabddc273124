"""The daemon's own series on /metrics."""
