"""The node's kernel, apart from its packet filter: netlink, addresses, routes and sysctls."""
