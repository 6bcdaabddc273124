"""The reader of `iptables-save` output."""

from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from kproxy.backends.iptables import counters, layout, render
from kproxy.backends.iptables.describe import describe
from kproxy.core.net import Family
from kproxy.netfilter.iptables import ownership, saved
from tests.iptables_plans import node_plan, random_changes

NODE = node_plan(Family.IPV6, service_metrics=True)
PLANS = {key: plan for key, plan in random_changes(Random(1), Family.IPV6).items() if plan}
LINES = list(render.script(NODE, PLANS))


def test_both_listing_formats_read_the_same():
    save = ["# note", "*nat", ":OUTPUT ACCEPT [1:2]", ":A - [0:0]", ":B - [0:0]", "-A A -j B \r\n"]
    listed = ["-P OUTPUT ACCEPT", "-N A", "-N B", "-A A -j B"]
    assert saved.parse(save) == saved.parse(listed) == {"OUTPUT": (), "A": ("-j B",), "B": ()}


def test_a_comment_cannot_pose_as_a_jump():
    assert saved.target(r'-m comment --comment "a \" -j KPROXY-IP" -g THEIRS') == "THEIRS"
    assert saved.target('-m comment --comment "x -j KPROXY-IP y"') == ""


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.randoms(use_true_random=False), st.lists(st.text(max_size=8), min_size=1, max_size=5))
def test_damaged_output_still_gives_a_listing_of_unique_lines(rng, noise):
    damage = Random(rng.random())
    lines = []
    for line in LINES:
        cut = damage.randrange(len(line))
        spliced = line[:cut] + damage.choice(noise) + line[cut + damage.randrange(3) :]
        lines += damage.choices([line, line[:cut], spliced], k=damage.randrange(3))
    chains = ownership.ours(saved.parse(lines))
    listing = describe(dict.fromkeys(layout.TABLES, chains))
    described = [line for lines in listing.lines.values() for line in lines]
    assert len(described) == len(set(described))
    assert not any(counters.listed_counts(chains).values())
