"""`--service-metrics`: counts each Service's connections, failures, handshakes and bytes."""
