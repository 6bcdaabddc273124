import re
import subprocess
import sys

import pytest


@pytest.mark.long
def test_the_demo_shows_the_spread_a_scale_down_and_a_crash(isolated, pytestconfig):
    rules_before = subprocess.check_output(["nft", "list", "ruleset"])
    output = subprocess.check_output(
        [sys.executable, "-m", "hack.demo"], cwd=pytestconfig.rootpath, text=True
    )
    steps = re.split(r"^\d\. ", output, flags=re.MULTILINE)[1:]
    spread, scaled, cluster, local, healed = (
        dict(re.findall(r"(\w+)  █.* saw (\S+)", s)) for s in steps
    )
    assert spread.keys() == {"a1", "a2", "b1", "b2"}
    assert scaled.keys() == cluster.keys() == {"a1", "b1"}
    assert "172.18.0.100" not in cluster.values()
    assert re.findall(r"(\w+)  █+ +(\d+)", steps[-1]) == [("a1", "200")]
    assert healed.keys() == {"a1"}
    assert local == {"a1": "172.18.0.100"}
    assert subprocess.check_output(["nft", "list", "ruleset"]) == rules_before
