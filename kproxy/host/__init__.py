"""The node's kernel, apart from its rules: netlink, conntrack, addresses and sysctls."""
