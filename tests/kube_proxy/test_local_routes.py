"""The routes that keep an address local while IPVS drains."""

import pytest

from kproxy.core.net import Family, parse_ip
from kproxy.kube_proxy import local_routes


@pytest.mark.parametrize(("own", "held"), [("192.0.2.1", "10.96.0.1"), ("fd01::1", "fd00::a")])
def test_a_local_route_gives_the_nodes_own_source_and_is_told_from_others(netns, own, held):
    netns.ip(f"address add {own} dev lo")
    before, ip = netns.run("ip", "route", "show", "table", "all"), parse_ip(held)
    with netns.entered():
        for _ in range(2):  # as after a crash
            local_routes.add([ip], {Family.of(ip): parse_ip(own)})
        route = netns.run("ip", "route", "get", held)
        assert route.startswith("local ")
        assert f" src {own} " in route
        assert local_routes.listed() == {ip}
        local_routes.delete([ip])
    assert netns.run("ip", "route", "show", "table", "all") == before
