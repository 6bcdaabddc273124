import pytest

from kproxy.core.annotations import Annotations
from kproxy.core.plan import Algorithm

READERS = {
    "weight": Annotations.weight,
    "locality-weights": Annotations.locality_weights,
    "port-ranges": lambda annotations: ",".join(map(str, annotations.port_ranges())),
    "algorithm": lambda annotations: annotations.algorithm(Algorithm.RANDOM),
    "endpoint-health": Annotations.health_checked,
}
SIXTEEN = ",".join(f"tcp:{n}-{n}" for n in range(2, 18))


def read(name, text):
    warnings, slice_name = [], "web-1" if name == "weight" else ""
    value = READERS[name](Annotations({f"kproxy/{name}": text}, warnings, slice_name))
    return value, [warning.message for warning in warnings]


def short(value):
    return value[:20] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("weight", " 3\n", 3),
        ("weight", "1000", 1000),
        ("weight", "0.0", 0),
        ("weight", "+2.00", 2),
        ("locality-weights", "other=1, Node = 8.0,\nzone=2,", (8, 2, 1)),
        ("locality-weights", "zone=4", (4, 4, 1)),
        ("locality-weights", "node=1,other=0", (1, 0, 0)),
        ("port-ranges", "UDP: 10 - 20,\n tcp:10\n", "tcp:10-10,udp:10-20"),
        ("port-ranges", "udp:5-9,udp:1-5,udp:2-3,tcp:4-6", "tcp:4-6,udp:1-9"),
        ("port-ranges", "," * 200_000 + "udp:1", "udp:1-1"),
        ("port-ranges", "", ""),
        ("algorithm", "Round-Robin\n", Algorithm.ROUND_ROBIN),
        ("endpoint-health", "Off ", False),
    ],
    ids=short,
)
def test_values_read_as_people_write_them(name, text, expected):
    assert read(name, text) == (expected, [])


@pytest.mark.parametrize(
    ("name", "text", "expected", "cause"),
    [
        *(("weight", text, None, "1000; skipping it") for text in ("", "nan", "٣")),
        ("weight", "-1", 0, "using 0"),
        ("weight", "0.1", 1, "using 1"),
        ("weight", "2.7", 3, "using 3"),
        ("weight", "9" * 5000, 1000, "using 1000"),
        ("locality-weights", "rack=2,node=3", (3, 1, 1), "'rack=2' is not node=N"),
        ("locality-weights", "node,other=0", (0, 0, 0), "'node' is not node=N"),
        ("locality-weights", "node=3,node=2", (3, 1, 1), "node is given twice"),
        ("locality-weights", "node=many,zone=2", (2, 2, 1), "'many' is not a whole number"),
        ("port-ranges", "10-20,udp:1", "udp:1-1", "is not a range such as"),
        ("port-ranges", f"udp:1,udp:{'9' * 5000}", "udp:1-1", "is not a range such as"),
        ("port-ranges", "icmp:1-2,udp:1", "udp:1-1", "is not tcp, udp or sctp"),
        ("port-ranges", "udp:0-5,udp:1", "udp:1-1", "not from 1 to 65535"),
        ("port-ranges", "udp:5-65536,udp:1", "udp:1-1", "not from 1 to 65535"),
        ("port-ranges", "udp:9-8,udp:1", "udp:1-1", "ends before it starts"),
        ("port-ranges", f"{SIXTEEN},tcp:1", SIXTEEN, "tcp:1-1 is not served"),
        ("port-ranges", "udp:1," * 40_000, "udp:1-1", "over 256 entries"),
        ("algorithm", "fastest", Algorithm.RANDOM, "use one of"),
        ("endpoint-health", "never", True, 'is not "off"'),
    ],
    ids=short,
)
def test_a_mistake_costs_only_its_entry_and_is_named(name, text, expected, cause):
    value, [warning] = read(name, text)
    assert value == expected
    assert cause in warning


@pytest.mark.parametrize(
    ("name", "slice_name", "ending"),
    [
        ("kproxy/algoritm", "", "the nearest is kproxy/algorithm"),
        ("kproxy.io/port-ranges", "", "the nearest is kproxy/port-ranges"),
        ("KProxy/Weights", "web-1", "of web-1: it is unknown; the nearest is kproxy/weight"),
        ("kproxy/weight", "", "only on an EndpointSlice"),
        ("kproxy/algorithm", "web-1", "only on a Service"),
    ],
)
def test_a_misspelt_or_misplaced_annotation_is_named(name, slice_name, ending):
    Annotations({name: "1", "example.com/algorithm": "1"}, warnings := [], slice_name)
    [warning] = warnings
    assert warning.message.endswith(ending)
