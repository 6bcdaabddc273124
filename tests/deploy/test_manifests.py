"""What must agree between the shipped files. `make e2e` runs them."""

import re
from pathlib import Path

import yaml

from kproxy import __version__

ROOT = Path(__file__).parents[2]


def load(path):
    return {item["kind"]: item for item in yaml.safe_load_all((ROOT / path).read_text())}


def test_every_manifest_and_page_names_this_versions_image():
    patterns = ["deploy/**/*.yaml", "tests/e2e/*/*.yaml", "docs/*.md"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    tags = {tag for file in files for tag in re.findall(r"/kproxy:([\w.]*\w)", file.read_text())}
    assert tags == {__version__}


def test_the_chart_has_this_version():
    chart = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)


def test_the_pod_monitor_finds_the_daemonsets_metrics_port_and_names_the_job_kproxy():
    monitor = load("deploy/prometheus/podmonitor.yaml")["PodMonitor"]
    daemonset = load("deploy/daemonset.yaml")["DaemonSet"]
    pod, spec = daemonset["spec"]["template"], monitor["spec"]
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}

    assert monitor["metadata"]["namespace"] == daemonset["metadata"]["namespace"]
    assert spec["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    [endpoint] = spec["podMetricsEndpoints"]
    assert ports[endpoint["port"]] == 10249
    assert {"targetLabel": "job", "replacement": "kproxy"} in endpoint["relabelings"]


def test_applying_the_whole_folder_starts_no_clean_up():
    files = [*ROOT.glob("deploy/*.yaml"), *ROOT.glob("deploy/*.json")]
    assert {file.name for file in files} == {"daemonset.yaml", "kind.yaml"}
