import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kproxy.backends import modes
from kproxy.config.settings import Mode
from kproxy.core.net import Family
from kproxy.core.objects import (
    SERVICE_NAME_LABEL,
    EndpointPort,
    EndpointSlice,
    ObjectMeta,
    Service,
    ServicePort,
    ServiceSpec,
    SliceEndpoint,
)
from kproxy.core.proxy_config import ProxyConfig
from kproxy.diagnosis.comparison import Planned, compare, compare_plans
from kproxy.diagnosis.view import View

# For each Service, its number of endpoints and whether it has a node port.
shapes = st.dictionaries(st.integers(1, 48), st.tuples(st.integers(0, 2), st.booleans()))


def planned(shape):
    objects = []
    for number, (size, exposed) in shape.items():
        meta = ObjectMeta(f"s{number}", "default", labels={SERVICE_NAME_LABEL: f"s{number}"})
        port = ServicePort(80, node_port=exposed * (30000 + number))
        endpoints = tuple(SliceEndpoint((f"10.244.1.{n}",), node_name="a") for n in range(size))
        objects += [
            Service(meta, ServiceSpec(cluster_ip=f"10.96.0.{number}", ports=(port,))),
            EndpointSlice(meta, "IPv4", endpoints, (EndpointPort("", port=8080),)),
        ]
    node, plans, _ = View.planned(ProxyConfig(node_name="a"), objects).families[Family.IPV4]
    return Planned(node, plans)


@pytest.mark.parametrize("mode", Mode)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(staying=shapes, old=shapes, new=shapes)
def test_rendering_only_what_changed_gives_the_whole_difference(mode, staying, old, new):
    renderer, before, after = modes.renderer(mode), planned(staying | old), planned(staying | new)
    whole = compare(Family.IPV4, before.side(renderer), after.side(renderer))
    assert compare_plans(renderer, before, after) == whole
    assert bool(whole) == (before != after)
