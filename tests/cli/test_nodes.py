"""--node and --all-nodes, for the faults that tests/e2e cannot stage on two nodes."""

import json

import pytest

from kproxy.cli import proxy_pods
from kproxy.cli.core_api import CoreApi
from kproxy.cli.main import kubectl_plugin, main

NODES = [f"node-{number}" for number in range(1, 13)]


def pod(node, **container):
    return {
        "metadata": {"name": node, "uid": "1", "labels": {"k8s-app": "kube-proxy"}},
        "spec": {"nodeName": node, "containers": [{"name": "kube-proxy", **container}]},
    }


def report(*findings):
    rows = [{"check": c, "status": s, "cause": cause, "nextStep": ""} for c, s, cause in findings]
    return json.dumps({"findings": rows}, indent=2)


@pytest.fixture
def outputs(monkeypatch, tmp_path):
    """What doctor prints on each node. One that has no entry has no pod."""
    printed = {
        node: report(
            ("kproxy", "ok", "running in mode nftables"),
            ("conntrack", "warn", f"{number} of 100 entries in use on {node}"),
            ("drift", "ok", "none"),
        )
        for number, node in enumerate(NODES, 80)
    }

    async def node_names(*_):
        return NODES

    async def pods(*_):
        return list(map(pod, printed))

    async def exec(_, name, *rest):
        return f"note: x\n{printed[name]}\nend"

    for method in (node_names, pods, exec):
        monkeypatch.setattr(CoreApi, method.__name__, method)
    (tmp_path / "config").write_text("clusters: [{cluster: {server: 'http://127.0.0.1:1'}}]")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    return printed


def test_nodes_that_agree_are_one_group_and_the_odd_one_is_named(outputs, capsys):
    assert main(["doctor", "--all-nodes"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4

    outputs["node-1"] = report(("forwarding", "fail", "off\x1b[2J"))
    assert main(["doctor", "--all-nodes"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("11 nodes agree: node-10, ")
    assert lines[-2:] == ["node-1 is the odd one out", r"FAIL  forwarding  off\x1b[2J"]


def test_a_node_that_cannot_be_asked_fails_and_hides_no_other(outputs, capsys):
    del outputs["node-2"]
    outputs["node-3"] = "kproxy: there is no Service default/x"
    outputs["node-4"] = '{\n  "findings": []\n}'
    assert main(["doctor", "--all-nodes", "-ojson"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["healthy"], result["nodes"]["node-1"]["healthy"]) == (False, True)
    assert result["groups"][1:] == [["node-2"], ["node-3"], ["node-4"]]
    assert main(["doctor", "--node=node-3"]) == 2
    assert capsys.readouterr().err == "kproxy: node-3: there is no Service default/x\n"


def test_a_drain_is_done_only_when_every_node_says_so(outputs, capsys):
    def counted(live):
        where = {"service": "a/b", "port": "80", "protocol": "tcp", "endpoint": "e", "node": "n"}
        state = {"state": "draining" if live else "drained", "live": live, "unanswered": 0}
        zeros = dict.fromkeys(("entries", "limit", "unanswered", "toLeftEndpoints", "closed"), 0)
        lists = {"endpoints": [where | state], "clients": [], "otherSources": []}
        return json.dumps(zeros | lists | {"live": live}, indent=2)

    def endpoint():
        status = main(["connections", "a/b", "--all-nodes", "-ojson"])
        [found] = json.loads(capsys.readouterr().out)["endpoints"]
        return status, found["state"], found["live"]

    outputs.update(dict.fromkeys(NODES, counted(0)))
    assert endpoint() == (0, "drained", 0)
    outputs["node-5"], outputs["node-6"] = counted(1), counted(2)
    assert endpoint() == (0, "draining", 3)
    outputs["node-5"] = counted(0).replace("drained", "in use")
    assert endpoint() == (0, "in use", 2)
    del outputs["node-5"], outputs["node-6"]
    assert endpoint() == (1, "draining", 0)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["doctor", "--node=a", "--all-nodes"], "either --node or --all-nodes"),
        (["preflight", "--node=a", "--masquerade-all"], "--masquerade-all cannot be given"),
        (["doctor", "--all-nodes"], "cannot read kubeconfig"),
        (["--proxy-mode=iptables"], "Usage: kubectl kproxy COMMAND"),
        (["-n", "doctor"], "Usage: kubectl kproxy COMMAND"),
    ],
)
def test_what_cannot_work_is_refused(argv, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    assert kubectl_plugin(argv) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "container",
    [
        {"command": ["/usr/local/bin/kube-proxy", "--config=/etc/kube-proxy", "-v", "2"]},
        {"args": ["--config=/etc/kube-proxy", "-v", "2"]},
        {
            "command": ["/go-runner"],
            "args": [
                "--log-file=/log/kube-proxy",
                "kube-proxy",
                "--config=/etc/kube-proxy",
                "-v",
                "2",
            ],
        },
        {
            "command": [
                "sh",
                "-c",
                "exec kube-proxy --config='/etc/kube-proxy' \\\n -v 2 1>>/log 2>&1",
            ]
        },
    ],
)
def test_preflights_pod_has_kube_proxys_flags_and_nothing_that_would_clash(container):
    clashing = {"ports": [{"hostPort": 10249}], "livenessProbe": {}}
    manifest = proxy_pods.preflight_pod(pod("a", **container, **clashing), "image")
    command = ["kproxy", "preflight", "--output=json", "--config=/etc/kube-proxy", "-v", "2"]
    assert manifest["spec"]["containers"] == [
        {"name": "preflight", "image": "image", "command": command}
    ]
    assert "labels" not in manifest["metadata"]
