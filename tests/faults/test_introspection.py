"""The commands ask the running daemon what it has applied."""

import json
import sys

from hack.testbed import rules, wait
from tests.faults import saboteur
from tests.faults.support import in_one_setup, sabotaged

ASK_AS_NOBODY = """
import os, re, socket
[name] = set(re.findall(r"@(kproxy-\\w+)", open("/proc/net/unix").read()))
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect("\\0" + name)
    stream = daemon.makefile()
    print(stream.readline())
    try:
        daemon.send(b"?")
        print(stream.read())
    except ConnectionError:
        pass
"""


def explained(proxy, service):
    done = rules.kproxy(proxy, "explain", f"default/{service.name}", "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@in_one_setup
def test_explain_shows_the_rules_that_stand_in_for_refused_ones(cluster, tmp_path):
    proxy, switch = cluster.proxy, tmp_path / "switch"
    switch.touch()
    with sabotaged(proxy, saboteur.garble, switch, "1h1m1s"):
        proxy.wait_ready()
        timeout = {"clientIP": {"timeoutSeconds": 3661}}
        web = cluster.service("a1", sessionAffinity="ClientIP", sessionAffinityConfig=timeout)
        explanation = explained(proxy, web)
        assert [each["affinitySeconds"] for each in explanation["frontends"]] == [0]
        assert "without ClientIP affinity" in " ".join(explanation["notes"])
        switch.unlink()
        wait.eventually(lambda: explained(proxy, web)["frontends"][0]["affinitySeconds"], 3661)


@in_one_setup
def test_the_commands_need_no_api_server(cluster):
    web, proxy = cluster.service("a1"), cluster.proxy
    block = "table ip block { chain out { type filter hook output priority 0; %s; }; }"
    proxy.run("nft", block % "oifname api0 tcp flags == syn reject with tcp reset")
    cluster.defer(proxy.run, "nft", "delete table ip block")
    name = f"default/{web.name}"
    for command in (["explain", name], ["services"], ["connections", name], ["trace", name]):
        done = rules.kproxy(proxy, *command)
        assert (done.returncode, cluster.address("a1") in done.stdout) == (0, True), done.stderr
    assert rules.kproxy(proxy, "explain", name, "--masquerade-all").returncode == 2


@in_one_setup
def test_another_user_learns_of_no_service(cluster):
    web = cluster.service("a1")
    said = cluster.proxy.run(sys.executable, "-c", ASK_AS_NOBODY)
    assert json.loads(said)["mode"] == "nftables"
    assert web.name not in said
