"""The alert rules and the dashboard, on a real Prometheus that scrapes the daemon."""

import copy
import itertools
import json
import math
import re
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from string import Template
from urllib.parse import urlencode

import pytest
import yaml

from hack.testbed import objects, unpacked, wait, web
from hack.testbed.network import ECHO_PORTS, IPV4
from hack.testbed.process import Process
from hack.testbed.proxy import METRICS_PORT

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERT_TESTS = Path(__file__).with_name("alerts.yaml")
RULES = yaml.safe_load((DEPLOY / "prometheus/rules.yaml").read_text())["spec"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TRIGGER_TIME = "endpoints.kubernetes.io/last-change-trigger-time"


def alerts():
    return {rule["alert"]: rule["expr"] for group in RULES["groups"] for rule in group["rules"]}


def dashboard_queries():
    """As Grafana sends them with "All" chosen. A variable's query becomes one with its values."""
    variables = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    values = {each["name"]: each["allValue"] for each in variables} | {"__rate_interval": "5m"}
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*)}, (\w+)\)", variable["query"]).groups()
        yield f'{series}, {label}!=""}}'
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield Template(target["expr"]).substitute(values)


class Prometheus:
    def __init__(self, node, folder):
        self._node = node
        job = {"job_name": "kproxy", "static_configs": [{"targets": [f"127.0.0.1:{METRICS_PORT}"]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        flags = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
        self.process = Process(node, [unpacked.find("prometheus"), *flags], folder / "log")

    def has_data(self, query):
        response = web.get(
            self._node, "127.0.0.1", 9090, f"/api/v1/query?{urlencode({'query': query})}"
        )
        assert response.status in (0, 200, 503), response.text  # the others mean "starting"
        series = response.json()["data"]["result"] if response.status == 200 else []
        return any(not math.isnan(float(each["value"][1])) for each in series)


@pytest.fixture
def prometheus(cluster, tmp_path):
    prometheus = Prometheus(cluster.network.node_a, tmp_path)
    yield prometheus
    prometheus.process.kill()


def test_each_alert_fires_when_it_should_and_links_to_what_to_do(tmp_path):
    rules = copy.deepcopy(RULES)
    manual = (DEPLOY.parent / "docs/troubleshooting.md").read_text()
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        link = rule["annotations"].pop("runbook_url")
        assert link == f"docs/troubleshooting.md#{rule['alert'].lower()}"
        assert f"\n### {rule['alert']}\n" in manual
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    command = [unpacked.find("promtool"), "test", "rules", shutil.copy(ALERT_TESTS, tmp_path)]
    subprocess.run(command, check=True)

    tests = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alerts().keys()


@pytest.mark.only_in_mode("nftables")
@pytest.mark.flags("--service-metrics")
def test_prometheus_has_data_for_every_panel_and_no_false_alert(cluster, prometheus):
    served, empty = cluster.service(), cluster.service()
    ports = [objects.port(ECHO_PORTS[0])]
    slice = cluster.api.create(objects.endpoint_slice(served.name, served.name, IPV4, ports, []))
    cluster.defer(cluster.api.delete, slice)
    pods = itertools.cycle(["a1", "a2"])
    queries = list(dashboard_queries())

    def queries_without_data():
        # Rates need something to happen between scrapes.
        now = {"annotations": {TRIGGER_TIME: datetime.now(UTC).isoformat()}}
        endpoints = [objects.endpoint(cluster.address(next(pods)))]
        cluster.api.patch(slice, {"metadata": now, "endpoints": endpoints})
        cluster.sync()
        cluster.probe("pod", served.cluster_ip)
        cluster.probe("pod", empty.cluster_ip)
        prometheus.process.check_running()
        return [query for query in queries if not prometheus.has_data(query)]

    wait.eventually(queries_without_data, [], timeout=120)
    # The Service that has no endpoints may have failed often enough by now.
    quiet = {name: expr for name, expr in alerts().items() if name != "KproxyServiceFailing"}
    wait.eventually(lambda: [name for name, expr in quiet.items() if prometheus.has_data(expr)], [])

    assert prometheus.has_data("0 < kproxy_conntrack_entries < kproxy_conntrack_entries_limit")

    # A misspelt name would keep an alert quiet too.
    metrics = set(re.findall(r"\b(?:kproxy|kubeproxy)_\w+", "\n".join(alerts().values())))
    assert [m for m in metrics if "_iptables_" not in m and not prometheus.has_data(m)] == []
