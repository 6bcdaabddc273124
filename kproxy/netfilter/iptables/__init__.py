"""iptables in either flavour: its programs, and quick looks at its tables."""
