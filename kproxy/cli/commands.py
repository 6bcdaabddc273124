"""The subcommands and their own flags. Each has a module of its name, with a function `run`."""

import re
from pathlib import Path
from typing import NamedTuple

from kproxy import __version__
from kproxy.config import types
from kproxy.config.options import Option
from kproxy.core.net import Family, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Client

# A command exits 2 on an error. As with `kubectl diff`, 1 means changes or a failed check.
ERROR_STATUS = 2


class Command(NamedTuple):
    """A subcommand's arguments, help and flags."""

    arguments: str
    summary: str
    options: tuple[Option, ...]
    details: str = ""


def _client(text: str) -> Client | bytes | None:
    if not text:
        return None
    return Client(text) if text in list(Client) else parse_ip(text)


def _source(text: str) -> Key | list[bytes] | None:
    if pod := re.fullmatch(r"pods?/(?:([a-z0-9][a-z0-9-]*)/)?([a-z0-9][a-z0-9.-]*)", text):
        return Key(pod[1] or "", pod[2])
    return [parse_ip(each) for each in text.split(",")] if text else None


def _paths(texts: list[str]) -> list[Path]:
    if not all(texts):
        raise ValueError
    return [Path(text) for text in texts]


def _namespace(text: str) -> str:
    if not re.fullmatch("[a-z0-9-]{0,63}", text):
        raise ValueError
    return text


_NAMESPACE = types.ValueType("NAME", "a namespace: up to 63 of a-z, 0-9 and -", _namespace)
_PATHS = types.ValueType("PATH", "a file, a folder or -", _paths, from_flag=lambda text: [text])
_CLIENT = types.ValueType("pod|node|outside|IP", "pod, node, outside or an IP address", _client)
_SOURCE = types.ValueType("pod/NS/NAME|IP", "pod/NAMESPACE/NAME or an IP address", _source)

# fmt: off
_INPUT = (
    Option("filename", "", _PATHS, [],
           "manifests: a file, a folder or -; may be repeated. With a cluster as well, they "
           "replace its objects of the same name", short="f"),
    Option("local", "", types.BOOL, False, "do not take the running kproxy's settings and cluster"),
    Option("context", "", types.TEXT._replace(placeholder="NAME"), "",
           "the kubeconfig's context (default: its current one)"),
    Option("namespace", "", _NAMESPACE, "",
           "for a TARGET or a manifest that names none (default: the context's)", short="n"),
)
_CLUSTER = _INPUT[2:]
_NODE = Option("node", "", types.NODE_NAME, "",
               "the node to answer for; short for --hostname-override")
_NODES = (
    Option("node", "", types.NODE_NAME, "", "run on this node, through the API server"),
    Option("all-nodes", "", types.BOOL, False, "run on every node"),
    Option("proxy-namespace", "", _NAMESPACE, "kube-system", "where the proxy's pods are"),
)
_OUTPUT = Option("output", "", types.choice(["text", "json"]), "text", "the format", short="o")
_TARGET = "TARGET is namespace/name[:port] or ip:port[/udp]."

COMMANDS = {
    "preflight": Command(
        "", "say what would change if kproxy replaced kube-proxy here",
        (*_INPUT, *_NODES,
         Option("image", "", types.TEXT._replace(placeholder="IMAGE"),
                f"localhost/kproxy:{__version__}", "kproxy's image, for --node and --all-nodes"),
         _OUTPUT),
        "Give it kube-proxy's own flags. Exits 0 for go, 1 for look first and 2 for an error.",
    ),
    "render": Command(
        "", "print the whole ruleset for a node",
        (*_INPUT, Option("family", "", types.choice(Family), "",
                         "one IP family (default: both for nftables, IPv4 for iptables)")),
        "`nft -f` loads the result, or `iptables-restore --noflush` with --proxy-mode=iptables.",
    ),
    "diff": Command(
        "", "show what would change in this node's kernel",
        (*_INPUT, Option("from", "", _PATHS, [],
                         "compare with these manifests in place of the kernel"),
         _OUTPUT._replace(type=types.choice(["text", "json", "markdown"]))),
        "Exits 0 for no change, 1 for changes and 2 for an error.",
    ),
    "services": Command(
        "", "list the frontends, policies and endpoints in use", (*_INPUT, _NODE, _OUTPUT),
    ),
    "explain": Command(
        "TARGET", "say where a connection goes, and why",
        (*_INPUT, _NODE,
         Option("client", "", _CLIENT, "", "who connects (default: each kind)"), _OUTPUT),
        _TARGET,
    ),
    "doctor": Command(
        "[TARGET]", "check this node, and find why a Service fails",
        (*_INPUT, *_NODES, _OUTPUT),
        f"{_TARGET} It and its TCP endpoints are connected to. Exits 1 if a check fails.",
    ),
    "trace": Command(
        "TARGET", "follow one packet, and name the rule that stops it",
        (*_INPUT, *_NODES,
         Option("from", "", _SOURCE, "", "the client (default: this node, or any with --wait)"),
         Option("wait", "", types.BOOL, False, "send nothing; follow the client's next attempt"),
         Option("timeout", "", types.PERIOD, "1m", "how long to wait for that"), _OUTPUT),
        f"{_TARGET} A client that is neither this node nor one of its pods is waited for. "
        "Exits 1 if the connection fails.",
    ),
    "connections": Command(
        "[TARGET]", "count the live connections of each endpoint and client",
        (*_INPUT, *_NODES,
         Option("watch", "", types.BOOL, False, "count again every 2 s", short="w"), _OUTPUT),
        _TARGET,
    ),
    "top": Command(
        "[SERVICE]", "show the cluster's Service traffic and its failures, live",
        (*_CLUSTER, *_NODES,
         Option("once", "", types.BOOL, False, "print once, as it does into a pipe"),
         Option("sort-by", "", types.choice(["connections", "failures", "latency", "bytes"]),
                "connections", "the order of the rows"), _OUTPUT),
        "With a SERVICE it shows that one's endpoints and clients. Beside a running kproxy it "
        "shows only that node. Printing once, it exits 1 if a node could not be asked.",
    ),
}
# fmt: on
