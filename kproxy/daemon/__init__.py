"""The running proxy: wiring, the sync loop, HTTP servers and metrics."""
