"""The iptables back end, in both flavours. docs/iptables.md shows the layout."""
