"""`--fast-path`: long Service connections go through a flowtable, past netfilter and routing.

1. A rule notes each forwarded connection that has had many packets.
2. If it is still open a second later, the daemon judges it by the plan, and labels its entry.
3. The rule offloads what has the label.

So the table holds nothing about Services, and only the devices of long connections are hooked.
"""
