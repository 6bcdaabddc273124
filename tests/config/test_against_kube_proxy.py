"""The real kube-proxy and kubeadm say what the flags and the file are."""

import json
import re
import sys

import pytest
import yaml
from msgspec.structs import replace

from hack.testbed import binaries, objects
from hack.testbed.proxy import Implementation, Proxy, Setup
from kproxy.config.options import HIDDEN, OPTIONS

# Now, while tests are collected: once they run there is no network to fetch from.
binaries.require("kube-proxy", "kubeadm")

OUR_OWN_FLAGS = {
    "after-kube-proxy",
    "default-algorithm",
    "endpoint-health",
    "fast-path",
    "manifests",
    "service-metrics",
    "iptables-flavor",
    "discover-to",
    "dry-run",
}

# kproxy's own defaults for these two differ on purpose.
IPTABLES = ["--proxy-mode=iptables", "--iptables-min-sync-period=1s"]
IPVS = ["--proxy-mode=ipvs", "--masquerade-all", "--ipvs-scheduler=lc", "--ipvs-strict-arp"]
IPVS += ["--ipvs-sync-period=9s", "--ipvs-min-sync-period=2s"]
UNUSUAL = [
    "--proxy-mode=nftables",
    "--bind-address=192.0.2.1",
    "--cluster-cidr=10.0.0.0/8,fd00::/56",
    "--conntrack-tcp-be-liberal",
    "--conntrack-udp-timeout=90.5s",
    "--detect-local-mode=BridgeInterface",
    "--feature-gates=AllAlpha=false",
    "--hostname-override=node-a",
    "--iptables-masquerade-bit=0x3",
    "--iptables-min-sync-period=1500us",
    "--iptables-sync-period=1.5h",
    "--ipvs-exclude-cidrs=192.0.2.0/24",
    "--kube-api-qps=2.5",
    "--masquerade_all",
    "--healthz-bind-address=[::]:99",
    "--nodeport-addresses=10.0.0.0/8",
    "--nodeport-addresses=172.16.0.0/12",
    "--pod-bridge-interface=br0",
    "--vmodule=proxier=2",
    "-v1",
]


@pytest.fixture
def kube_proxy(netns):
    return lambda *flags: netns.run(binaries.find("kube-proxy"), *flags)


def test_we_have_every_flag_and_agree_on_which_take_a_value(kube_proxy):
    listed = re.findall(r"^ +(?:-(\w), )?--([\w-]+)( \S+)?  ", kube_proxy("--help"), re.MULTILINE)
    theirs = {flag: (short, not value or "[=" in value) for short, flag, value in listed}
    ours = {
        option.flag: (option.short, bool(option.type.bare))
        for option in OPTIONS
        if option.flag and option.flag not in OUR_OWN_FLAGS and option not in HIDDEN
    }
    assert ours == theirs


@pytest.mark.parametrize("flags", [IPTABLES, IPVS, UNUSUAL], ids=["iptables", "ipvs", "unusual"])
def test_we_write_the_same_file_and_read_it_back(kube_proxy, netns, configure, tmp_path, flags):
    ours, theirs = tmp_path / "ours.yaml", tmp_path / "theirs.yaml"
    kube_proxy(*flags, f"--write-config-to={theirs}")
    netns.run(sys.executable, "-m", "kproxy", *flags, f"--write-config-to={ours}")
    assert yaml.safe_load(ours.read_text()) == yaml.safe_load(theirs.read_text())
    from_file = configure(f"--config={theirs}").settings
    assert replace(from_file, config_file=None) == configure(*flags).settings


@pytest.mark.parametrize(
    ("line", "file", "rest"),
    [
        ("--hostname-override=n1", "hostnameOverride: $(NODE_NAME)", "--hostname-override=n1"),
        ("--hostname-override=$(NODE) --hostname-override=n1", None, "--hostname-override=n1"),
        ("--logging-format=json", "logging: {format: xml}", "--logging-format=json"),
        ("--cluster-cidr=$(POD_CIDR) --proxy-mode=userspace --oom-score-adj=5000", "", ""),
        ("--healthz-port=70000", "", ""),
        ("", "nftables: {masqueradeBit: 99, syncPeriod: -1s}", ""),
        ("", "ipvs: {tcpTimeout: -1s, excludeCIDRs: [none]}", ""),
        ("", "detectLocal: {bridgeInterface: $(BRIDGE)}", ""),
        ("", "detectLocalMode: NodeCIDR\nclusterCIDR: $(POD_CIDR)", "--detect-local-mode=NodeCIDR"),
    ],
)
def test_a_value_that_is_not_in_force_need_not_be_valid(
    kube_proxy, configure, config_file, tmp_path, line, file, rest
):
    flags = line.split() + ([] if file is None else [f"--config={config_file(file)}"])
    kube_proxy(*flags, f"--write-config-to={tmp_path}/validated.yaml")
    ours, expected = configure(*flags).settings, configure(*rest.split()).settings
    assert replace(ours, config_file=None, configz=expected.configz) == expected


def test_an_empty_argument_is_passed_over(kube_proxy, netns, tmp_path):
    kube_proxy("", f"--write-config-to={tmp_path}/theirs")
    netns.run(sys.executable, "-m", "kproxy", "", f"--write-config-to={tmp_path}/ours")
    assert (tmp_path / "ours").exists()


def test_kubeadms_stock_file_means_the_defaults_and_is_quiet(netns, configure, tmp_path):
    path = tmp_path / "kubeadm.yaml"
    command = ["config", "print", "init-defaults", "--component-configs=KubeProxyConfiguration"]
    path.write_text(netns.run(binaries.find("kubeadm"), *command))
    settings, _, warnings = configure(f"--config={path}")
    expected = configure("--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf").settings
    assert replace(settings, config_file=None) == expected
    assert warnings == []


def test_configz_has_both_layouts(control_plane, network, kube_proxy, configure, tmp_path):
    node = network.nodes[0]
    control_plane.connect(node)
    registered = objects.node(node) | {"metadata": {"name": "configz"}}
    control_plane.api.create(registered)
    source = f"--kubeconfig={control_plane.kubeconfig}"
    proxy = Proxy(node, Implementation.KUBE_PROXY, Setup.NFTABLES, tmp_path, source)
    flags = [*UNUSUAL, "--hostname-override=configz", "--metrics-bind-address=127.0.0.1"]
    proxy.start(*flags)
    try:
        proxy.process.until(lambda: proxy.metrics("/configz").status == 200, "/configz")
        theirs = proxy.metrics("/configz").json()
    finally:
        proxy.process.kill()
        control_plane.api.delete(registered)
    # Since 1.36 kube-proxy shows what it would write to a file.
    flags = proxy.command(*flags)[1:]
    kube_proxy(*flags, "--metrics-bind-address=127.0.0.1:10249", f"--write-config-to={tmp_path}/f")
    theirs["kubeproxy.config.k8s.io"] |= yaml.safe_load((tmp_path / "f").read_text())
    assert json.loads(configure(*flags).settings.configz) == theirs
