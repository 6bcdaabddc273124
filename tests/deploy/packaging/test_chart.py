"""What real helm makes of the chart's values."""

import json
import re
import shlex
import subprocess

import pytest
import yaml

from hack import manifests, tools
from hack.manifests import CHART, DEPLOY
from kproxy.config.flags import parse_flags
from kproxy.config.load import load
from kproxy.config.options import OPTIONS

MONITORING = {name: {"enabled": True} for name in ("podMonitor", "alerts", "dashboard")}


def render(*flags, **values):
    release = "kproxy-cleanup" if values.get("cleanup") else "kproxy"
    return by_name(manifests.template(*flags, values=yaml.safe_dump(values), release=release))


def by_name(text):
    objects = filter(None, yaml.safe_load_all(text))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def pod(objects, name="kproxy"):
    return objects[f"DaemonSet/{name}"]["spec"]["template"]


def settings(objects, folder):
    """As kproxy reads the ConfigMap and the daemon's arguments."""
    (path := folder / "config.conf").write_text(objects["ConfigMap/kproxy"]["data"]["config.conf"])
    _, _, *flags = pod(objects)["spec"]["containers"][0]["args"]
    settings, _, warnings = load(parse_flags([f"--config={path}", *flags]).flags)
    assert warnings == []
    return settings


def test_the_plain_manifests_and_the_kustomize_base_are_the_charts_defaults():
    for path, text in manifests.generate().items():
        assert path.read_text() == text, f"run `make manifests`, which writes {path.name}"


def test_helm_finds_nothing_to_warn_of():
    lint = [tools.require("helm"), "lint", "--strict", CHART]
    assert subprocess.run(lint, capture_output=True, text=True, check=True).stderr == ""


def test_the_defaults_size_the_conntrack_table(tmp_path):
    assert settings(render(), tmp_path).conntrack.max_per_core == 32768


def test_values_reach_kproxys_settings(tmp_path):
    objects = render(
        mode="iptables",
        clusterCIDR="10.8.0.0/14,fd00::/56",
        metricsBindAddress="[::]:9249",
        healthzPort=9256,
        fastPath=True,
        conntrack={"maxPerCore": 0, "min": 4_000_000, "udpTimeout": "45s"},
        config={"oomScoreAdj": 0, "iptables": {"masqueradeAll": True}},
        flags={"serviceMetrics": True, "iptablesFlavor": "legacy"},
        extraArgs=["-v", "2"],
    )
    read = settings(objects, tmp_path)
    assert (read.mode, read.iptables_flavor, read.oom_score_adj) == ("iptables", "legacy", 0)
    assert read.proxy.fast_path
    assert list(map(str, read.proxy.cluster_cidrs)) == ["10.8.0.0/14", "fd00::/56"]
    conntrack = read.conntrack
    assert (conntrack.max_per_core, conntrack.min, conntrack.udp_timeout) == (0, 4_000_000, 45)
    assert (read.proxy.masquerade_all, read.proxy.service_metrics) == (True, True)
    assert read.logging.verbosity == 2
    ports = [port["containerPort"] for port in pod(objects)["spec"]["containers"][0]["ports"]]
    assert ports == [read.metrics_address.port, read.healthz_address.port] == [9249, 9256]


@pytest.mark.parametrize(
    ("values", "address"),
    [
        ({}, "127.0.0.1:10249"),
        ({"flags": {"serviceMetrics": True}, "alerts": {"enabled": True}}, "127.0.0.1:10249"),
        ({"podMonitor": {"enabled": True}}, "0.0.0.0:10249"),
        ({"podMonitor": {"enabled": True}, "metricsBindAddress": "[::]:9249"}, "[::]:9249"),
    ],
)
def test_the_metrics_port_is_closed_unless_it_is_to_be_scraped(values, address, tmp_path):
    objects = render(**values)
    assert str(settings(objects, tmp_path).metrics_address) == address
    port = pod(objects)["spec"]["containers"][0]["ports"][0]
    assert port["hostIP"] == address.rpartition(":")[0].strip("[]")


@pytest.mark.parametrize("source", ["docs/install.md", "Makefile"])
def test_one_command_opens_the_plain_manifests_metrics_port_and_changes_the_pod(source):
    [command] = set(re.findall(r"sed '[^']+'", (DEPLOY.parent / source).read_text()))
    opened = by_name(subprocess.check_output([*shlex.split(command), DEPLOY / "daemonset.yaml"]))
    expected = render(metricsBindAddress="0.0.0.0:10249")
    del pod(expected)["metadata"]["annotations"]["checksum/config"]
    assert opened == expected
    assert pod(opened)["spec"] != pod(render())["spec"]


def test_the_schema_has_kproxys_own_choices_for_each_flag():
    schema = json.loads((CHART / "values.schema.json").read_text())
    options = {option.flag: option for option in OPTIONS}
    for key, rule in schema["properties"]["flags"]["properties"].items():
        option = options[re.sub("([A-Z])", r"-\1", key).lower()]
        if "enum" in rule:
            assert set(rule["enum"]) - {""} == set(option.type.placeholder.split("|"))


def test_a_second_release_shares_no_object_and_no_pod_with_the_first():
    first = render(**MONITORING)
    second = render(nameOverride="canary", **MONITORING)
    assert second == render(fullnameOverride="canary", nameOverride="other", **MONITORING)
    assert {key.replace("kproxy", "canary") for key in first} == set(second)

    spec, labels = pod(second, "canary")["spec"], pod(second, "canary")["metadata"]["labels"]
    binding = second["ClusterRoleBinding/canary"]
    references = [
        spec["volumes"][0]["configMap"],
        spec["initContainers"][0]["env"][0]["valueFrom"]["configMapKeyRef"],
        binding["roleRef"],
        *binding["subjects"],
    ]
    assert {spec["serviceAccountName"], *(each["name"] for each in references)} == {"canary"}
    assert labels == {"app.kubernetes.io/name": "canary", "k8s-app": "kproxy"}
    for objects, name in ((first, "kproxy"), (second, "canary")):
        for kind in ("DaemonSet", "PodMonitor"):
            selector = objects[f"{kind}/{name}"]["spec"]["selector"]
            assert selector == {"matchLabels": {"app.kubernetes.io/name": name}}


@pytest.mark.parametrize("name", ["kproxy", "kproxy-cleanup"])
def test_common_labels_are_on_everything_and_cannot_change_a_selector(name):
    labels = {"team": "1", "app.kubernetes.io/name": "other"}
    objects = render(commonLabels=labels, podLabels=labels, cleanup=name != "kproxy", **MONITORING)
    for each in (*objects.values(), pod(objects, name)):
        assert each["metadata"]["labels"]["team"] == "1"
    selector = objects[f"DaemonSet/{name}"]["spec"]["selector"]["matchLabels"]
    assert selector == {"app.kubernetes.io/name": name}
    assert selector.items() <= pod(objects, name)["metadata"]["labels"].items()


def test_the_environment_the_pace_of_updates_and_the_scrape_interval_can_be_set():
    variable = {"name": "HTTPS_PROXY", "value": "http://proxy.example:3128"}
    monitor = {"enabled": True, "interval": "1m30s"}
    objects = render(extraEnv=[variable], minReadySeconds=30, podMonitor=monitor)
    assert pod(objects)["spec"]["containers"][0]["env"][1:] == [variable]
    assert objects["DaemonSet/kproxy"]["spec"]["minReadySeconds"] == 30
    assert objects["PodMonitor/kproxy"]["spec"]["podMetricsEndpoints"][0]["interval"] == "1m30s"


@pytest.mark.parametrize(
    ("labels", "runs"),
    [
        ({}, True),
        ({"eks.amazonaws.com/compute-type": "ec2"}, True),
        ({"eks.amazonaws.com/compute-type": "fargate"}, False),
        ({"eks.amazonaws.com/compute-type": "auto"}, False),
        ({"type": "virtual-kubelet"}, False),
    ],
)
def test_pods_stay_off_nodes_that_have_no_kube_proxy_to_replace(labels, runs):
    spec = pod(by_name((DEPLOY / "daemonset.yaml").read_text()))["spec"]
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    [term] = required["nodeSelectorTerms"]
    rules = term["matchExpressions"]
    assert {rule["operator"] for rule in rules} == {"NotIn"}
    assert all(labels.get(rule["key"]) not in rule["values"] for rule in rules) == runs


def test_without_the_sysctls_container_nothing_is_privileged():
    assert '"privileged"' in json.dumps(render())
    assert '"privileged"' not in json.dumps(render(sysctls={"enabled": False}))


def test_values_that_an_earlier_release_lacks_have_their_defaults():
    """`helm upgrade --reuse-values` takes no default from this chart's values.yaml."""
    new = ["nameOverride", "fullnameOverride", "commonLabels", "sysctls", "extraEnv", "fastPath"]
    assert render(**dict.fromkeys(new), minReadySeconds=None) == render()


@pytest.mark.parametrize("flags", [["--is-upgrade"], []], ids=["helm", "argo-cd"])
def test_one_value_cannot_turn_the_proxys_release_into_the_clean_up(flags):
    with pytest.raises(RuntimeError, match="install one named kproxy-cleanup"):
        manifests.template("--set=cleanup=true", *flags)


def test_arguments_stay_text():
    arguments = ["--a=b: c # d", "no", "{{ .Values }}", "one\ntwo"]
    objects = render(flags={"v": 10_000_000}, extraArgs=arguments)
    given = pod(objects)["spec"]["containers"][0]["args"]
    assert given[-len(arguments) :] == arguments
    assert "--v=10000000" in given


@pytest.mark.parametrize(
    "change",
    [{"apiServer": "https://api.example"}, {"mode": "nftables"}, {"config": {"bindAddress": "::"}}],
)
def test_a_change_to_the_config_map_changes_the_pod(change):
    assert pod(render(**change))["metadata"] != pod(render())["metadata"]


def test_a_change_elsewhere_leaves_the_pod_alone():
    assert pod(render(alerts={"enabled": True}, minReadySeconds=5)) == pod(render())


def test_with_an_address_the_pod_mounts_no_credentials():
    objects = render(apiServer="https://api.example")
    volumes = pod(objects)["spec"]["volumes"]
    assert [v["hostPath"]["path"] for v in volumes if "hostPath" in v] == ["/run/xtables.lock"]
    mounts = pod(objects)["spec"]["initContainers"][0]["volumeMounts"]
    assert {mount["name"] for mount in mounts} < {volume["name"] for volume in volumes}
    assert objects["ConfigMap/kproxy"]["data"]["apiServer"] == "https://api.example"


@pytest.mark.parametrize("name", ["kproxy", "kproxy-cleanup"])
def test_the_proxy_and_the_clean_up_run_the_same_image_on_the_same_nodes(name):
    digest = f"sha256:{'0' * 64}"
    image = {"repository": "registry.example:5000/net/kproxy", "tag": "7", "digest": digest}
    placement = {"imagePullSecrets": [{"name": "pull"}], "tolerations": [{"key": "a"}]}
    spec = pod(render(image=image, cleanup=name != "kproxy", **placement), name)["spec"]
    images = {container["image"] for container in spec["initContainers"] + spec["containers"]}
    assert images == {f"{image['repository']}:7@{digest}"}
    assert {field: spec[field] for field in placement} == placement


def test_the_clean_up_is_installed_alone():
    assert list(render(cleanup=True, **MONITORING)) == ["DaemonSet/kproxy-cleanup"]


def test_monitoring_is_the_shipped_files_with_the_given_labels():
    labels = {"release": "prometheus"}
    objects = render(**{name: {"enabled": True, "labels": labels} for name in MONITORING})
    for kind, file in (("PodMonitor", "podmonitor.yaml"), ("PrometheusRule", "rules.yaml")):
        shipped = yaml.safe_load((DEPLOY / "prometheus" / file).read_text())
        shipped["metadata"]["labels"] = labels
        assert objects[f"{kind}/kproxy"] == shipped
    config_map = objects["ConfigMap/kproxy-dashboard"]
    assert config_map["metadata"]["labels"] == labels | {"grafana_dashboard": "1"}
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    assert json.loads(config_map["data"]["kproxy.json"]) == dashboard


def test_every_alert_links_to_the_given_docs():
    objects = render(alerts={"enabled": True, "docsUrl": "https://docs.example/kproxy/"})
    [group] = objects["PrometheusRule/kproxy"]["spec"]["groups"]
    links = {rule["annotations"]["runbook_url"].partition("#")[0] for rule in group["rules"]}
    assert links == {"https://docs.example/kproxy/troubleshooting.md"}


def test_everything_follows_the_releases_namespace():
    assert "kube-system" not in json.dumps(render("--namespace=network", **MONITORING))


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"mode": "userspace"}, "mode"),
        ({"apiserver": "https://api.example"}, "apiserver"),
        ({"apiServer": "api.example:6443"}, "apiServer"),
        ({"clusterCIDR": "10.244.0.0"}, "clusterCIDR"),
        ({"metricsBindAddress": "0.0.0.0"}, "metricsBindAddress"),
        ({"image": {"repository": "example/kproxy:1"}}, "repository"),
        ({"conntrack": {"maxPerCore": -1}}, "maxPerCore"),
        ({"conntrack": {"udpTimeout": 30}}, "udpTimeout"),
        ({"extraArgs": "--v=2"}, "extraArgs"),
        ({"extraArgs": ["--cleanup"]}, "extraArgs has --cleanup"),
        ({"extraArgs": ["--manifests", "/tmp"]}, "extraArgs has --manifests"),
        ({"extraArgs": ["--dry_run=true"]}, "extraArgs has --dry_run"),
        ({"flags": {"cleanup": True}}, "cleanup"),
        ({"flags": {"endpointHealth": "ejct"}}, "endpointHealth"),
        ({"nameOverride": "Canary"}, "nameOverride"),
        ({"podMonitor": {"interval": "30"}}, "interval"),
        ({"podMonitor": {"enabled": True}, "metricsBindAddress": "[::1]:1"}, "can reach"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}, "maxSurge"),
        ({"config": {"healthzBindAddress": "0.0.0.0:1"}}, "set healthzPort instead"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, named):
    with pytest.raises(RuntimeError, match=named):
        render(**values)
