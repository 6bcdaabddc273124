"""`render`, `diff` and `--dry-run` against a real kernel and a running daemon."""

import json

import pytest

from hack.testbed import objects
from hack.testbed.network import Family
from hack.testbed.process import Process
from hack.testbed.wait import eventually
from kproxy.backends.iptables.skeleton import HOST_CHAINS


@pytest.fixture
def services(cluster):
    with cluster.batch():
        both = {"families": list(Family)}
        cluster.load_balancer("a1", "b1", externalTrafficPolicy="Local", **both)
        cluster.load_balancer("a1", loadBalancerSourceRanges=["172.18.0.0/24"], protocol="UDP")
        cluster.service("a1", "b1", sessionAffinity="ClientIP", **both)
        cluster.service(protocol="SCTP")
        for algorithm in ("round-robin", "consistent-hash"):
            annotations = {"kproxy/algorithm": algorithm}
            cluster.service("a1", "a2").patch({"metadata": {"annotations": annotations}})
        ranged = cluster.service(**both)
        ranged.annotate("kproxy/port-ranges", "udp:10000-20000,tcp:9000")
        ranged.annotate("kproxy/algorithm", "least-connections")
        ranged.set_endpoints("a1", slice="light")
        ranged.set_endpoints("a2", weight="3")
    # One connection leaves the other endpoint behind, with turns in the kernel.
    for _ in range(2):
        cluster.flow("pod", ranged.cluster_ip).outcome()


def nft_contents(host):
    """What nft itself lists, apart from order, handles and what traffic leaves in sets."""
    items = []
    for entry in json.loads(host.run("nft", "-j", "-s", "-p", "list", "ruleset"))["nftables"]:
        [(kind, fields)] = entry.items()
        if fields.get("table") == "kproxy":
            fields.pop("handle")
            if kind in ("set", "map"):
                fields.pop("type")  # the daemon words it so that older versions of nft can read it
            transient = "timeout" in fields.get("flags", ()) or "turns" in fields.get("name", "")
            elements = [] if transient else fields.get("elem", [])
            fields["elem"] = sorted(map(json.dumps, elements))
            items.append(json.dumps([kind, fields], sort_keys=True))
    return sorted(items)


@pytest.mark.only_in_mode("nftables")
def test_nft_loads_what_render_prints_and_it_equals_the_daemons(cluster, services, kproxy, netns):
    netns.run("nft", "-f", "-", input=kproxy("render").stdout)
    rendered = nft_contents(netns)
    assert any("10.244.2.11" in item for item in rendered)
    # The daemon removes unused chains a little later.
    eventually(lambda: nft_contents(cluster.proxy.node), rendered)


@pytest.mark.only_in_mode("iptables")
def test_iptables_loads_what_render_prints_and_it_equals_the_daemons(
    cluster, services, kproxy, netns
):
    def rules(host, program):
        lines = host.run(f"{program}-save").splitlines()
        ours = (line for line in lines if line.startswith("-A") and "KPROXY" in line)
        # These follow the host's modules, which `render` cannot know.
        return sorted(line for line in ours if line.split()[1] not in HOST_CHAINS)

    program = cluster.setup.value
    netns.run(f"{program}-restore", "--noflush", input=kproxy("render").stdout)
    rendered = rules(netns, program)
    assert any("10.244.2.11" in rule for rule in rendered)
    eventually(lambda: rules(cluster.proxy.node, program), rendered)


def test_diff_is_silent_beside_the_daemon_and_previews_a_file(cluster, services, kproxy):
    web = cluster.service("a1", "b1", type="NodePort")
    done = kproxy("diff")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    edited = objects.service(
        web.name, web.families, [objects.port(80)], type="NodePort", internalTrafficPolicy="Local"
    )
    done = kproxy("diff", "-f", "-", input=json.dumps(edited))
    assert done.returncode == 1
    assert done.stdout.startswith(
        f"default/{web.name}:80 at {web.cluster_ip.address}:80/tcp loses 10.244.2.11:8080\n"
    )
    assert cluster.outcomes("pod", web.cluster_ip) == {"a1", "b1"}


@pytest.mark.only_in_mode("nftables")
def test_a_dry_run_prints_each_batch_and_touches_nothing(cluster, tmp_path):
    web, host = cluster.service("a1", "b1"), cluster.network.node_b
    cluster.proxy_b.start()
    cluster.proxy_b.wait_ready()
    cluster.proxy_b.process.stop()
    sysctl = "net.netfilter.nf_conntrack_udp_timeout"

    def state():
        commands = ("nft --stateless list ruleset", "ss -Hltx", f"sysctl {sysctl}")
        return [host.run(*command.split()) for command in commands]

    web.set_endpoints("a1", "b1", "b2")
    before, events = state(), cluster.api.request("GET", "/api/v1/events")["items"]
    command = cluster.proxy_b.command("--dry-run", "--conntrack-udp-timeout=77s")
    dry_run = Process(host, command, tmp_path / "dry-run.log")
    cluster.defer(dry_run.kill)
    dry_run.until(lambda: f"{web.name}:80 gains 10.244.2.12:8080\n" in dry_run.output(), "a diff")
    web.set_endpoints("b1", "b2")
    dry_run.until(lambda: f"{web.name}:80 loses 10.244.1.11:8080\n" in dry_run.output(), "a diff")

    assert state() == before
    assert dry_run.stop() == 0
    now = cluster.api.request("GET", "/api/v1/events")["items"]
    assert [e for e in now if e not in events and e["reportingInstance"].endswith("node-b")] == []
