"""`doctor` and `preflight` with --node or --all-nodes: ask each node, and group the answers."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec.structs import replace

from kproxy.cli import cluster_settings, core_api, proxy_pods, report, terminal
from kproxy.cli.proxy_pods import TIME_LIMIT_SECONDS
from kproxy.cli.terminal import Color, paint
from kproxy.config.settings import ClientConnection
from kproxy.config.values import Values
from kproxy.diagnosis import targets, words
from kproxy.diagnosis.findings import Disagreement, Finding, Status
from kproxy.errors import KproxyError

_AT_ONCE = 8
# The check that a node fails if the command could not be run there.
_ACCESS = "access"
# The checks that name the mode. They count even when they pass, as nodes may differ in mode.
_MODE_CHECKS = ("kproxy", "mode")
_OWN_FLAGS = {
    *("--node", "--all-nodes", "--proxy-namespace", "--image", "--output"),
    *("clientConnection.kubeconfig", "--master", "--context", "--namespace"),
}
# For each command: the JSON key of its verdict, and the statuses that make that false.
_VERDICTS = {
    "doctor": ("healthy", {Status.FAIL}),
    "preflight": ("safe", {Status.FAIL, Status.WARN}),
}


class Answer(msgspec.Struct, omit_defaults=True):
    """One node's report."""

    findings: Annotated[list[Finding], msgspec.Meta(min_length=1)]
    changes: list[Disagreement] = []

    @property
    def is_inaccessible(self) -> bool:
        return self.findings[0].check == _ACCESS


def run(command: str, flags: Values, arguments: Sequence[str]) -> int:
    if others := [given.origin for key, given in flags.given.items() if key not in _OWN_FLAGS]:
        raise KproxyError(f"{others[0]} cannot be given for other nodes, which use their own flags")
    if flags["--node"] and flags["--all-nodes"]:
        raise KproxyError("give either --node or --all-nodes")
    # As with kubectl's --server, --master replaces only the address in ~/.kube/config.
    connection = cluster_settings.connection(flags, ClientConnection())
    connection = replace(connection, master=flags["--master"])
    if arguments:
        namespace = cluster_settings.namespace(flags, connection)
        arguments = [str(targets.parse_target(arguments[0], namespace))]
    answers = asyncio.run(_collect(connection, command, flags, arguments))
    if all(answer.is_inaccessible for answer in answers.values()):
        first = min(answers)
        raise KproxyError(f"{first}: {answers[first].findings[0].cause}")

    key, bad = _VERDICTS[command]
    good = {node: not any(f.status in bad for f in a.findings) for node, a in answers.items()}
    groups = group(answers)
    with suppress(BrokenPipeError):  # The exit status must not depend on the reader.
        if flags["--output"] == "json":
            nodes = {n: {key: good[n], **msgspec.to_builtins(a)} for n, a in answers.items()}
            terminal.print_json({key: all(good.values()), "groups": groups, "nodes": nodes})
        else:
            terminal.print_lines(show(groups, answers))
    return 0 if all(good.values()) else 1


def group(answers: dict[str, Answer]) -> list[list[str]]:
    """The nodes that say the same apart from their names and numbers; the largest group first."""
    groups: dict[object, list[str]] = {}
    for node, answer in sorted(answers.items()):
        own = re.compile(rf"(?<![\w-]){re.escape(node)}(?![\w-])|kproxy-preflight-\w+|\b\d+\b")
        said = {(f.check, f.status, own.sub("", f.cause)) for f in _notable(answer)}
        changed = {change.frontend for change in answer.changes}
        groups.setdefault((frozenset(said), frozenset(changed)), []).append(node)
    return sorted(
        groups.values(), key=lambda nodes: (-len(nodes), _problem_count(answers[nodes[0]]))
    )


def show(groups: list[list[str]], answers: dict[str, Answer]) -> Iterator[str]:
    for index, nodes in enumerate(groups):
        answer, heading = answers[nodes[0]], words.some(nodes)
        if len(nodes) > 1:
            heading = f"{len(nodes)} nodes agree: {heading}"
        elif index and len(groups[0]) > 1:
            heading += " is the odd one out" if len(groups) == 2 else " differs"
        findings = answer.findings if len(answers) == 1 else _notable(answer)
        if passed := len(answer.findings) - len(findings):
            findings = [*findings, Finding("", Status.OK, words.count(passed, "other check"))]
        if index:
            yield ""
        yield paint(heading, Color.BOLD)
        yield from report.show_findings(findings)
        yield from report.show_changes(answer.changes)


def _notable(answer: Answer) -> list[Finding]:
    """The findings by which nodes are compared: the mode, and every check that did not pass."""
    return [f for f in answer.findings if f.status is not Status.OK or f.check in _MODE_CHECKS]


def _problem_count(answer: Answer) -> int:
    return sum(finding.status in (Status.WARN, Status.FAIL) for finding in answer.findings)


async def _collect(
    connection: ClientConnection, command: str, flags: Values, arguments: Sequence[str]
) -> dict[str, Answer]:
    namespace, node = flags["--proxy-namespace"], flags["--node"]
    selectors = (proxy_pods.KPROXY if command == "doctor" else ()) + proxy_pods.KUBE_PROXY
    async with core_api.connect(connection, namespace) as api:
        with terminal.progress("Finding the nodes"):
            nodes = [node] if node else await api.node_names("kubernetes.io/os!=windows")
            pods = await proxy_pods.by_node(api, selectors, node)
        if not nodes:
            raise KproxyError("the cluster has no nodes")

        async def ask(node: str) -> str:
            if not (pod := pods.get(node)):
                program = "kproxy" if command == "doctor" else "kube-proxy"
                raise KproxyError(f"no {program} pod of the namespace {namespace} runs there")
            if command == "preflight":
                return await api.run_pod(proxy_pods.preflight_pod(pod, flags["--image"]))
            line = ["kproxy", command, "--output=json", *arguments]
            return await api.exec(pod["metadata"]["name"], proxy_pods.container(pod)["name"], line)

        slots = asyncio.Semaphore(_AT_ONCE)
        # On Ctrl-C the group waits for its tasks, so each can still delete its pod.
        async with asyncio.TaskGroup() as tasks:
            answers = {node: tasks.create_task(_answer(ask, node, slots)) for node in sorted(nodes)}
            for count, finished in enumerate(asyncio.as_completed(answers.values())):
                with terminal.progress(f"{count} of {words.count(len(nodes), 'node')} done"):
                    await finished
        return {node: answer.result() for node, answer in answers.items()}


async def _answer(
    ask: Callable[[str], Awaitable[str]], node: str, slots: asyncio.Semaphore
) -> Answer:
    try:
        async with slots, asyncio.timeout(TIME_LIMIT_SECONDS):
            output = await ask(node)
        # A pod's log has the notes from standard error around the report.
        if start := re.search(r"^\{$", output, re.MULTILINE):
            return msgspec.convert(json.JSONDecoder().raw_decode(output, start.start())[0], Answer)
        lines = output.strip().splitlines() or ["the command printed nothing"]
        cause = next((line for line in lines if line.startswith("kproxy: ")), lines[-1])
        if "executable file not found" in cause:
            cause = "its proxy's image has no kproxy; for a node on kube-proxy, use preflight"
    except TimeoutError:
        cause = f"the command did not finish in {TIME_LIMIT_SECONDS} s; is the node ready?"
    except (KproxyError, ValueError, msgspec.ValidationError) as error:
        cause = str(error)
    return Answer([Finding(_ACCESS, Status.FAIL, cause.removeprefix("kproxy: "))])
