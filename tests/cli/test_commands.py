"""The subcommands on files alone, which needs no root."""

import json
import os
import pty
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import yaml

from hack.testbed import objects
from hack.testbed.network import IPV4, IPV6
from kproxy.cli.main import main

NODE = ["--local", "--hostname-override=node-a", "--cluster-cidr=10.244.0.0/16"]
HERE, THERE = objects.endpoint("10.244.1.5", "node-a"), objects.endpoint("10.244.2.5", "node-b")
UNREADY = objects.endpoint("10.244.2.6", "node-b", ready=False)


def service(*endpoints, name="web", algorithm=None, ingress=(), **spec):
    spec = {"clusterIP": "10.96.0.10", "ports": [objects.port(80)]} | spec
    manifest = objects.service(name, [IPV4], **spec)
    manifest["status"] = {"loadBalancer": {"ingress": list(ingress)}}
    if algorithm:
        manifest["metadata"]["annotations"] = {"kproxy/algorithm": algorithm}
    family = IPV6 if ":" in spec["clusterIP"] else IPV4
    return [manifest, objects.endpoint_slice(name, name, family, [objects.port(8080)], endpoints)]


def load_balancer(*endpoints, **spec):
    defaults = {
        "type": "LoadBalancer",
        "externalTrafficPolicy": "Local",
        "ports": [objects.port(80, nodePort=30080)],
        "ingress": [{"ip": "192.0.2.1"}],
    }
    return service(*endpoints, **defaults | spec)


@pytest.fixture
def file(tmp_path):
    numbers = count()

    def write(*groups):
        path = tmp_path / f"{next(numbers)}.yaml"
        path.write_text(yaml.safe_dump_all(item for group in groups for item in group))
        return str(path)

    return write


@pytest.fixture
def kproxy(capsys, monkeypatch):
    monkeypatch.setattr("kproxy.logs.configure", lambda settings: None)

    def run(command, *argv):
        return subprocess.CompletedProcess(
            argv, main([command, *NODE, *argv]), *capsys.readouterr()
        )

    return run


def spawn(*argv, **options):
    return subprocess.run([sys.executable, "-m", "kproxy", *argv, *NODE], **options)


both_modes = pytest.mark.parametrize("mode", ["--proxy-mode=nftables", "--proxy-mode=iptables"])


@both_modes
def test_render_gives_the_same_bytes_whatever_the_order_and_hash_seed(file, mode):
    items = [*load_balancer(HERE, THERE), *service(THERE, name="db", clusterIP="10.96.0.11")]
    first, second = (
        spawn("render", mode, "-f", path, capture_output=True, env=os.environ | seed).stdout
        for path, seed in (
            (file(items), {"PYTHONHASHSEED": "1"}),
            (file(items[::-1]), {"PYTHONHASHSEED": "2"}),
        )
    )
    assert first == second
    assert b"default/web:80" in first
    assert b"default/db:80" in first


def test_render_needs_nothing_of_linux(file):
    program = (
        # Once the platform says macOS, these would import modules that Python for Linux lacks.
        "import asyncio, sysconfig, urllib.request; sysconfig.get_config_vars()\n"
        "import socket, sys; sys.platform = 'darwin'; del socket.AF_NETLINK\n"
        "sys.modules.update(dict.fromkeys(['pyroute2', 'uvloop', 'nftables', 'fcntl']))\n"
        "from kproxy.cli.main import main\n"
        "import kproxy.cli.diff, kproxy.cli.explain, kproxy.cli.nodes, kproxy.cli.discovery\n"
        "modes = [f'--proxy-mode={mode}' for mode in ('nftables', 'iptables')]\n"
        "sys.exit(max(main([*sys.argv[1:], mode]) for mode in modes))"
    )
    argv = [sys.executable, "-c", program, "render", *NODE, "-f", file(service(HERE))]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "10.244.1.5" in done.stdout


def test_iptables_rules_are_rendered_one_family_at_a_time(kproxy, file):
    path = file(service(objects.endpoint("fd00::5"), clusterIP="fd00:96::10"))
    ipv4 = kproxy("render", "--proxy-mode=iptables", "-f", path)
    assert "fd00::5" not in ipv4.stdout
    assert "--family=IPv6" in ipv4.stderr
    assert (
        "fd00::5" in kproxy("render", "--proxy-mode=iptables", "--family=IPv6", "-f", path).stdout
    )


def test_services_without_a_cluster_ip_or_endpoints_are_reported(kproxy, file):
    done = kproxy("render", "-f", file(service()[:1], service(name="new", clusterIP="")))
    assert done.returncode == 0
    assert "default/new has no rules: it has no ClusterIP yet" in done.stderr
    assert "default/web:80 has no endpoints" in done.stderr


def test_endpoints_without_a_service_are_reported(kproxy, file):
    done = kproxy("services", "-f", file(service(HERE)[1:]))
    assert "the endpoints in default/web belong to no Service" in done.stderr


def test_a_guessed_node_is_named_if_no_endpoint_is_on_it(kproxy, file):
    done = kproxy("services", "--hostname-override=", "-f", file(service(HERE, THERE)))
    assert "name another (node-a, node-b) with --hostname-override" in done.stderr


def test_a_wrong_value_is_exit_status_2(kproxy, file):
    path = file(service(clusterIP="10.96.0"))
    done = kproxy("diff", "-f", path, "--from", os.devnull)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{path}:7: spec.clusterIP: '10.96.0' is not an IP address" in done.stderr


@both_modes
def test_equal_manifests_have_no_diff(kproxy, file, mode):
    old, new = file(service(HERE, THERE)), file(service(THERE, HERE, UNREADY))
    done = kproxy("diff", mode, "--from", old, "-f", new)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@both_modes
def test_a_diff_gives_words_and_then_lines(kproxy, file, mode):
    done = kproxy("diff", mode, "--from", file(service(HERE, THERE)), "-f", file(service(THERE)))
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert lines[:2] == [
        "default/web:80 loses 10.244.1.5:8080",
        "default/web:80 then has 1 endpoint, 100% (random)",
    ]
    assert any(line.startswith("- ") and "10.244.1.5" in line for line in lines)


@both_modes
@pytest.mark.parametrize(
    ("new", "sentence"),
    [
        ([], "is no longer served at *:30080/tcp, 10.96.0.10:80/tcp, 192.0.2.1:80/tcp"),
        (load_balancer(HERE, externalIPs=["192.0.2.2"]), "is now served at 192.0.2.2:80/tcp"),
        (load_balancer(HERE, THERE), "gains 10.244.2.5:8080"),
        (load_balancer(HERE, healthCheckNodePort=31000), "health check port from none to 31000"),
        (load_balancer(), "then has no endpoints (rejected)"),
        (load_balancer(THERE), "outside clients have no local endpoint (dropped)"),
        (load_balancer(HERE, sessionAffinity="ClientIP"), "with ClientIP affinity for 10800 s"),
        (load_balancer(HERE, THERE, algorithm="round-robin"), "from random to round-robin"),
        (
            load_balancer(HERE, loadBalancerSourceRanges=["10.0.0.0/8"]),
            "at 192.0.2.1:80/tcp admits 10.0.0.0/8, in place of anyone",
        ),
        (
            load_balancer(HERE, externalTrafficPolicy="Cluster"),
            "outside clients forwarded to Cluster endpoints, masqueraded",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_diff_says_what_changes(kproxy, file, mode, new, sentence):
    done = kproxy("diff", mode, "-ojson", "--from", file(load_balancer(HERE)), "-f", file(new))
    change = json.loads(done.stdout)["changes"][0]
    assert change["service"] == "default/web"
    assert sentence in "\n".join(change["summary"])


def test_a_file_keeps_what_the_cluster_allocated(kproxy, file):
    cluster = file(load_balancer(HERE, healthCheckNodePort=31000))
    applied = load_balancer(clusterIP="", ports=[objects.port(80)], ingress=[])[:1]
    with_file = kproxy("render", f"--manifests={cluster}", "-f", file(applied))
    assert with_file.stdout == kproxy("render", "-f", cluster).stdout
    assert "30080" in with_file.stdout


def test_a_service_that_stops_being_a_load_balancer_loses_its_frontends(kproxy, file):
    applied = file(service(clusterIP="", selector={"app": "other"})[:1])
    done = kproxy("services", f"--manifests={file(load_balancer(HERE))}", "-f", applied)
    assert [line.split()[2] for line in done.stdout.splitlines()[1:]] == ["10.96.0.10:80/tcp"]
    assert "default/web changes its selector or ports" in done.stderr


def test_applied_endpoints_replace_all_of_the_clusters_slices(kproxy, file):
    subset = {"addresses": [{"ip": "10.0.0.9"}], "ports": [{"port": 8080}]}
    applied = file([{"kind": "Endpoints", "metadata": {"name": "web"}, "subsets": [subset]}])
    done = kproxy("services", f"--manifests={file(service(HERE))}", "-f", applied)
    assert "10.0.0.9:8080 (100%)" in done.stdout


def test_services_is_a_table_with_a_row_for_each_frontend(kproxy, file):
    path = file(
        load_balancer(HERE, THERE, UNREADY, algorithm="round-robin"),
        service(name="db", clusterIP="None"),
    )
    rows = [" ".join(row.split()) for row in kproxy("services", "-f", path).stdout.splitlines()]
    assert rows == [
        "SERVICE TYPE FRONTEND POLICY ALGORITHM ENDPOINTS",
        "default/db - - - - no rules: it is headless: DNS gives clients its pods' own addresses",
        "default/web:80 ClusterIP 10.96.0.10:80/tcp Cluster round-robin "
        "10.244.1.5:8080, 10.244.2.5:8080 (50% each)",
        "default/web:80 LoadBalancer 192.0.2.1:80/tcp Local round-robin 10.244.1.5:8080 (100%)",
        "default/web:80 NodePort *:30080/tcp Local round-robin 10.244.1.5:8080 (100%)",
    ]
    listed = json.loads(kproxy("services", "-o", "json", "-f", path).stdout)["services"]
    assert [(each["service"], len(each["frontends"])) for each in listed] == [
        ("default/db", 0),
        ("default/web", 3),
    ]


def test_explain_gives_shares_and_why_other_endpoints_are_left_out(kproxy, file):
    done = kproxy("explain", "192.0.2.1:80", "-f", file(load_balancer(HERE, THERE, UNREADY)))
    assert done.stdout == (
        "default/web:80 at 192.0.2.1:80/tcp (LoadBalancer) on node-a\n"
        "  algorithm: random\n"
        "  from pod: forwarded to Cluster endpoints, client address kept\n"
        "  from node: forwarded to Cluster endpoints, masqueraded\n"
        "    50%       10.244.1.5:8080  node-a\n"
        "    50%       10.244.2.5:8080  node-b\n"
        "    left out  10.244.2.6:8080  node-b  not ready\n"
        "  from outside: forwarded to Local endpoints, client address kept\n"
        "    100%      10.244.1.5:8080  node-a\n"
        "    left out  10.244.2.5:8080  node-b  not on this node, and the traffic policy is Local\n"
        "    left out  10.244.2.6:8080  node-b  not ready\n"
    )


@pytest.mark.parametrize(
    ("client", "summary"),
    [
        ("node", "masqueraded"),
        ("10.244.1.9", "client address kept"),
        ("10.1.1.1", "no endpoint is on this node"),
        ("203.0.113.1", "not in loadBalancerSourceRanges"),
    ],
)
def test_explain_follows_one_client(kproxy, file, client, summary):
    path = file(load_balancer(THERE, loadBalancerSourceRanges=["10.0.0.0/8"]))
    done = kproxy("explain", "192.0.2.1:80", "--client", client, "-ojson", "-f", path)
    [route] = json.loads(done.stdout)["frontends"][0]["routes"]
    assert route["summary"].endswith(summary)


def test_explain_tests_the_node_and_its_pods_against_the_source_ranges(kproxy, file):
    def dropped(admitted):
        path = file(load_balancer(HERE, loadBalancerSourceRanges=[admitted]))
        done = kproxy("explain", "192.0.2.1:80", "--bind-address=172.18.0.2", "-ojson", "-f", path)
        routes = json.loads(done.stdout)["frontends"][0]["routes"]
        return [client for r in routes if r["action"] == "drop" for client in r["clients"]]

    assert dropped("10.0.0.0/8") == dropped("10.244.1.0/24") == ["node"]
    assert dropped("172.18.0.0/24") == ["pod"]


@pytest.mark.parametrize(
    "target", ["web.default", "web.default.svc.cluster.local:80", "web:80/tcp"]
)
def test_a_target_may_be_written_as_clients_know_it(kproxy, file, target):
    path = file(service(HERE))
    assert kproxy("explain", target, "-f", path).stdout.startswith("default/web:80 at")


def test_explain_knows_that_ipv6_localhost_is_served_only_if_named(kproxy, file):
    endpoint = objects.endpoint("fd00:10:244::5", "node-a")
    path = file(load_balancer(endpoint, clusterIP="fd00:10:96::10"))
    explain = ("explain", "[::1]:30080", "-f", path)
    assert "[fd00:10:244::5]:8080" in kproxy(*explain, "--nodeport-addresses=localhost").stdout
    assert "leaves out the address ::1" in kproxy(*explain, "--nodeport-addresses=all").stderr


def test_explain_gives_the_uneven_shares_of_a_hash(kproxy, file):
    path = file(service(HERE, THERE, algorithm="consistent-hash"))
    [frontend] = json.loads(kproxy("explain", "web:80", "-ojson", "-f", path).stdout)["frontends"]
    assert frontend["algorithm"] == "consistent-hash"
    assert [e["share"] for e in frontend["routes"][0]["endpoints"]] == [511 / 1021, 510 / 1021]
    assert "needs nftables" in kproxy("explain", "web", "--proxy-mode=iptables", "-f", path).stdout


def foreign():
    items = service(HERE)
    items[0]["metadata"]["labels"] = {"service.kubernetes.io/service-proxy-name": "other"}
    return items


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        (service(clusterIP="None"), "it is headless"),
        (service(clusterIP="", type="ExternalName"), "it is an ExternalName Service"),
        (foreign(), "hands it to another proxy"),
        (load_balancer(HERE, ingress=[]), "its load balancer is still pending"),
        (load_balancer(HERE, ingress=[{"ip": "192.0.2.1", "ipMode": "Proxy"}]), "ipMode is Proxy"),
        (service(HERE, type="NodePort"), "has no node port yet"),
        (service(HERE, ports=[objects.port(80, name="http")]), "no port 'http'/tcp, only ''/tcp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_explain_says_why_rules_are_missing(kproxy, file, items, reason):
    done = kproxy("explain", "default/web", "-f", file(items))
    assert done.returncode == 0
    assert reason in done.stdout


def test_explain_finds_a_node_port_at_the_nodes_address(kproxy, file):
    flags = ["--bind-address=172.18.0.11", "-f", file(load_balancer(HERE))]
    assert "(NodePort)" in kproxy("explain", "172.18.0.11:30080/tcp", *flags).stdout


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["default/wbe"], "there is no Service default/wbe; did you mean default/web?"),
        (["prod/web"], "did you mean default/web?"),
        (["default/zzz"], "see `kproxy services`"),
        (["web:81"], "default/web has no port 81; it has 80/tcp"),
        (["web:80/udp"], "default/web has no port 80/udp; it has 80/tcp"),
        (["10.96.0.10:80/udp"], "that is an address of default/web, which has 80/tcp"),
        (["172.18.0.99:30080"], "node-a does not have the address 172.18.0.99"),
        (["[fd00::1]:80"], "no Service is at [fd00::1]:80/tcp"),
        (["10.96.0.10"], "is not a target"),
        (["10.96.0.10:80/icmp"], "is not a target"),
        (["web", "--client=fd00::1"], "the target has no IPv6 address"),
        (["web", "--client=me"], "must be pod, node, outside or an IP address"),
        (["web", "db"], 'unexpected argument "db"'),
        ([], "explain needs a TARGET"),
    ],
)
def test_explain_says_what_is_wrong_with_its_arguments(kproxy, file, argv, message):
    done = kproxy("explain", *argv, "-f", file(load_balancer(HERE)))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_text_from_objects_cannot_drive_the_terminal(kproxy, file):
    path = file(service(objects.endpoint("10.244.1.5", "\x1b[2J")))
    assert r"\x1b[2J" in kproxy("explain", "web", "-f", path).stdout


@pytest.mark.parametrize(("no_color", "colored"), [("", True), ("1", False)])
def test_a_terminal_gets_progress_and_colour_unless_told_not_to(file, no_color, colored):
    screen, terminal = pty.openpty()
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    spawn("explain", "web", "-f", file(service(HERE)), stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    shown = b""
    while b"100%" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert b"Reading files..." in shown
    assert (b"\x1b[1m" in shown) == colored


@pytest.mark.parametrize(("argv", "status"), [(["render"], 0), (["diff", "--from", os.devnull], 1)])
def test_a_closed_pipe_is_not_an_error(file, argv, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = spawn(*argv, "-f", file(service(HERE)), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


def test_a_full_disk_is_an_error(file):
    with Path("/dev/full").open("w") as full:
        done = spawn("render", "-f", file(service(HERE)), stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == b"kproxy: cannot write the output: No space left on device\n"


def test_a_commands_help_loads_nothing_slow():
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = spawn("doctor", "--help", capture_output=True, text=True, env=env)
    assert done.stdout.startswith("Usage: kproxy doctor [TARGET]")
    packages = {line.split()[-1].partition(".")[0] for line in done.stderr.splitlines()}
    assert packages & {"kproxy", "aiohttp", "asyncio", "pyroute2", "yaml"} == {"kproxy"}


def test_explain_services_and_diff_show_weights_and_ranges(kproxy, file):
    def sip(weight, ranges):
        manifest, light = service(HERE)
        manifest["metadata"]["annotations"] = {"kproxy/port-ranges": ranges}
        heavy = objects.endpoint_slice("heavy", "web", IPV4, [objects.port(8080)], [THERE])
        heavy["metadata"]["annotations"] = {"kproxy/weight": weight}
        return file([manifest, light, heavy])

    before, after = sip("0", ""), sip("3", "tcp:50-20000")
    assert "its slice has weight 0" in kproxy("explain", "web", "-f", before).stdout
    for target in ("10.96.0.10:15000", "web:15000"):
        explained = " ".join(kproxy("explain", target, "-f", after).stdout.split())
        assert "at 10.96.0.10:50-20000/tcp" in explained
        assert "25% 10.244.1.5 node-a 75% 10.244.2.5 node-b" in explained
    for target in ("10.96.0.10:80", "web:80"):
        assert "20000" not in kproxy("explain", target, "-f", after).stdout
    listed = kproxy("services", "-f", after).stdout
    assert "default/web:50-20000" in listed
    assert "10.244.1.5, 10.244.2.5 (25% to 75% each)" in listed
    changes = kproxy("diff", "--from", before, "-f", after).stdout
    assert "is now served at 10.96.0.10:50-20000/tcp" in changes
    assert "weights changed" in changes
    assert "25% to 75% each" in changes
