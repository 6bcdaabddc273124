"""Objects, and other programs' tables, that could be mistaken for something else."""

from hack.testbed import rules, wait
from hack.testbed.network import IPV4
from hack.testbed.workload import Workload
from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft.link import TableLink
from tests.faults.manifests import manifest_proxy, outcome, web_manifests, write_manifests
from tests.faults.support import FLAGS, RATE, in_one_setup, logged, nothing_lost

ODD_NAMES = ["flush", "-j", "--", "0.0.0.0", "x" * 253]
HOSTILE_NAMES = ['a";flush ruleset;"', "a\nCOMMIT", "\x1b[2J"]
CONTROLS = '"\nCOMMIT\nflush ruleset\nFORGED \x1b[2J\x9b\u202e\u2028\0'


def assert_only_plain_lines(log):
    lines = log.split("\n")[:-1]
    assert all(line.isprintable() and line[:4].isdigit() for line in lines), log


def test_names_and_annotations_stay_text(network, setup, tmp_path):
    path, items = tmp_path / "manifests.json", []
    addresses = [f"10.96.0.{number}" for number in range(1, len(ODD_NAMES) + 1)]
    for name, address in zip(ODD_NAMES, addresses, strict=True):
        pods = [network[pod].addresses[IPV4] for pod in ("a1", "a2")]
        service, members = web_manifests(name, address, pods, CONTROLS, sessionAffinity="ClientIP")
        service["metadata"]["annotations"] = {"kproxy/algorithm": CONTROLS}
        for item in (service, members):
            item["metadata"]["namespace"] = name.replace(".", "")[:63]
        items += [service, members]
    write_manifests(path, items)
    proxy = manifest_proxy(network.node_a, setup, path)
    proxy.start("--service-metrics")
    try:
        proxy.wait_ready()
        assert rules.differences(proxy) == ""
        for name in HOSTILE_NAMES:
            write_manifests(path, web_manifests(name, addresses[0], []))
            logged(proxy.process, f"{name!r} is not a valid name")
        for address in addresses:
            assert outcome(network.echo, network["pod"], address) in ("a1", "a2")
        assert not any(line.startswith("FORGED") for line in proxy.metrics().text.split("\n"))
    finally:
        proxy.process.kill()
    assert proxy.process.output().count("annotation kproxy/algorithm is") == len(ODD_NAMES)
    assert_only_plain_lines(proxy.process.output())


@in_one_setup
def test_a_value_that_the_api_accepts_but_is_unusable_is_skipped_with_an_event(cluster):
    workload, web = Workload(cluster), cluster.service("a1")
    with nothing_lost(workload.stream(RATE)):
        web.patch({"metadata": {"annotations": {"kproxy/algorithm": CONTROLS}}})
        assert "Using random" in wait.until(web.warnings, "an Event")[0]
        cluster.expect("pod", web.cluster_ip, {"a1"})
    assert_only_plain_lines(cluster.proxy.process.output())


def add_set_from_a_later_nft(kernel):
    """What nft 1.1.3 stores for `set s { type ipv4_addr; }`. Reading it crashes nft 1.0.6."""
    new_set, table, name, key_type, key_size, identity, user_data = 10 << 8 | 9, 1, 2, 4, 5, 10, 13
    body = [
        netlink.string(table, "later"),
        netlink.string(name, "s"),
        netlink.attribute(key_type, (7).to_bytes(4)),
        netlink.attribute(key_size, (4).to_bytes(4)),
        netlink.attribute(identity, (1).to_bytes(4)),
        netlink.attribute(user_data, bytes.fromhex("00040200000003080004040000000100")),
    ]
    kernel.commit([netlink.message(new_set, netlink.CREATE, 2, b"".join(body))])


def test_a_table_that_our_nft_cannot_parse_does_not_stop_a_start(network, setup, tmp_path):
    network.node_a.run("nft", "add table ip later")
    with network.node_a.entered():
        kernel = Connection()
    add_set_from_a_later_nft(kernel)
    path = tmp_path / "manifests.json"
    proxy = manifest_proxy(network.node_a, setup, path)

    def serve(pod):
        pods = [network[pod].addresses[IPV4]]
        write_manifests(path, web_manifests("web", "10.96.0.1", pods, sessionAffinity="ClientIP"))

    serve("a1")
    proxy.start(*FLAGS)
    try:
        proxy.wait_ready()
        serve("b1")
        wait.eventually(lambda: outcome(network.echo, network["pod"], "10.96.0.1"), "b1")
        assert list(TableLink(kernel, Family.IPV4, "later").sets()) == ["s"]
    finally:
        proxy.process.kill()
        kernel.close()
