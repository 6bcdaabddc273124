"""The nftables back end: a few shared chains, with Services as elements of maps.

    layout     the sets and maps, and how their elements are encoded
    skeleton   the chains at the hooks
    translate  one Service's plan to elements and the chains that they need
    picking    the chains that choose an endpoint
    pools      the slots of large and sticky pools, which frontends share
    ruleset    all Services together, and the difference that a change makes
    render     a ruleset as text

Those are pure. `table` keeps one table equal to a ruleset, through `kproxy.netfilter.nft`, and
`backend` is the way in. `gate` and `lease` decide when the table serves.
"""
