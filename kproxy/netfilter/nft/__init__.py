"""nftables: chains through libnftables, and sets and elements as netlink messages."""
