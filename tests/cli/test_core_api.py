"""--node against a real API server, which passes exec and logs on to a stand-in for kubelet."""

import asyncio
import json
import signal
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from hack.testbed import wait
from hack.testbed.control_plane import ADDRESS, PORT
from kproxy.cli import core_api, proxy_pods
from kproxy.cli.main import main
from tests.sources.mock_api import encode, until

NAMESPACE, NODE = "proxies", "stand-in"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
FINDING = {"check": "kproxy", "status": "ok", "cause": "caf\xe9", "nextStep": ""}
REPORT = json.dumps({"findings": [FINDING]}, indent=2, ensure_ascii=False).encode()
STDOUT, STDERR, STATUS = b"\1", b"\2", b"\3"
# In two parts that split a character, with a note between them. Then the exit status is 1.
CUT = REPORT.index(b"\xa9")
DOCTOR = [
    STDOUT + REPORT[:CUT],
    STDERR + b"note: x\n",
    STDOUT + REPORT[CUT:],
    STATUS + encode({"status": "Failure", "reason": "NonZeroExitCode", "message": "exit code 1"}),
]


def item(kind, name, namespace=NAMESPACE, **fields):
    version = "rbac.authorization.k8s.io/v1" if "Role" in kind else "v1"
    metadata = {"name": name, "namespace": namespace, "labels": {"k8s-app": "kube-proxy"}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


@pytest.fixture(scope="module")
def api(control_plane):
    """It has a Node with a proxy's pod. The group `operators` may only create an exec there."""
    api = control_plane.api
    container = {"name": "kube-proxy", "image": "kube-proxy", "args": ["--v=2"]}
    rules = [
        {"apiGroups": [""], "resources": [resource], "verbs": verbs}
        for resource, verbs in (("pods", ["get", "list"]), ("pods/exec", ["create"]))
    ]
    for each in (
        item("Namespace", NAMESPACE, ""),
        item("Node", NODE, ""),
        item("ServiceAccount", "default"),
        item("Role", "operator", rules=rules),
        item(
            "RoleBinding",
            "operator",
            roleRef={"kind": "Role", "name": "operator"},
            subjects=[{"kind": "Group", "name": "operators"}],
        ),
        item("Pod", "proxy", spec={"nodeName": NODE, "containers": [container]}),
    ):
        api.create(each)
    api.patch(item("Pod", "proxy"), {"status": {"phase": "Running"}}, "status")
    yield api
    api.delete(item("Node", NODE, ""))


class Kubelet:
    """Serves logs, and exec as in k8s.io/kubelet/pkg/cri/streaming/remotecommand/websocket.go."""

    def __init__(self):
        self.messages, self.requests = DOCTOR, []

    async def handle(self, request):
        self.requests.append(request)
        if request.path.startswith("/containerLogs/"):
            return web.Response(body=b"note: x\n" + REPORT)
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        assert socket.ws_protocol
        for message in (STDOUT, *self.messages):  # The empty one says that the stream is open.
            await socket.send_bytes(message)
        await socket.close()
        return socket


@pytest.fixture
def scenario(api, control_plane, monkeypatch):
    """Runs a coroutine function beside the API server, and gives it the kubelet."""
    monkeypatch.setattr(core_api, "_POLL_SECONDS", 0.01)

    async def with_kubelet(function):
        kubelet, tls = Kubelet(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(control_plane.ca, control_plane.ca.with_suffix(".key"))
        runner = web.ServerRunner(web.Server(kubelet.handle), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
        }
        api.patch(item("Node", NODE, ""), {"status": status}, "status")
        try:
            await function(kubelet)
        finally:
            await runner.cleanup()

    def run(function):
        with control_plane.namespace.entered():
            asyncio.run(with_kubelet(function))

    return run


@pytest.fixture
def kproxy(control_plane, tmp_path, capsys, monkeypatch):
    """Runs a command as the administrator, with these fields added to ~/.kube/config."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    (tmp_path / ".kube").mkdir()

    async def run(*argv, on=f"--node={NODE}", cluster=(), user=()):
        config = json.loads(control_plane.admin_kubeconfig.read_text())
        config["clusters"][0]["cluster"].update(cluster)
        config["users"][0]["user"].update(user)
        (tmp_path / ".kube/config").write_text(json.dumps(config))
        status = await asyncio.to_thread(main, [*argv, on, f"--proxy-namespace={NAMESPACE}"])
        return status, "".join(capsys.readouterr())

    return run


def test_doctor_runs_in_the_proxys_pod(scenario, kproxy):
    @scenario
    async def _(kubelet):
        assert await kproxy("doctor", "web") == (0, f"{NODE}\nok    kproxy  caf\xe9\n")
        [request] = kubelet.requests
        assert request.path == f"/exec/{NAMESPACE}/proxy/kube-proxy"
        command = ["kproxy", "doctor", "--output=json", "default/web"]
        assert request.query.getall("command") == command
        assert request.query.keys() == {"command", "output", "error"}

        _, output = await kproxy("doctor", "-ojson", on="--all-nodes")
        assert json.loads(output)["nodes"][NODE]["findings"] == [FINDING]
        elsewhere = {"server": "https://127.0.0.1:1"}
        master = f"--master=https://{ADDRESS}:{PORT}"
        assert (await kproxy("doctor", master, cluster=elsewhere))[0] == 0
        assert "cannot reach the API server" in (await kproxy("doctor", cluster=elsewhere))[1]

        missing = encode({"status": "Failure", "message": "executable file not found in $PATH"})
        for kubelet.messages, cause in (
            ([STATUS + missing], "its proxy's image has no kproxy"),
            ([STDERR + b"kproxy: no such Service\n", DOCTOR[-1]], "no such Service"),
            ([], "the connection was lost"),
        ):
            assert (await kproxy("doctor"))[1].startswith(f"kproxy: {NODE}: {cause}")


def test_a_role_that_may_not_open_a_websocket_goes_through_kubectl(scenario, kproxy, tmp_path):
    operator = {"as": "jane", "as-groups": ["operators", "others"]}

    @scenario
    async def _(kubelet):
        status, output = await kproxy("doctor", user=operator)
        assert status == 2
        assert 'User "jane" cannot get resource "pods/exec"' in output

        (tmp_path / "kubectl").write_text('#!/bin/sh\necho "$@"')
        (tmp_path / "kubectl").chmod(0o700)
        _, output = await kproxy("doctor", "--context=admin", user=operator)
        assert output == (
            f"kproxy: {NODE}: --kubeconfig={tmp_path}/.kube/config --context=admin "
            f"--namespace={NAMESPACE} exec proxy --container=kube-proxy -- "
            "kproxy doctor --output=json\n"
        )
        assert not kubelet.requests


@asynccontextmanager
async def tunnel(scheme, heard):
    """A proxy that leads to the API server, whatever name it is asked for."""

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        if scheme == "http":
            heard.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            await reader.readexactly((await reader.readexactly(2))[1])
            writer.write(b"\5\0")
            heard.append(await reader.readexactly((await reader.readexactly(5))[4] + 2))
            writer.write(b"\5\0\0\1" + bytes(6))
        from_server, to_server = await asyncio.open_connection(ADDRESS, PORT)
        pipes = pipe(reader, to_server), pipe(from_server, writer)
        await asyncio.gather(*pipes, return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_an_exec_goes_through_the_kubeconfigs_proxy(scenario, kproxy, scheme):
    @scenario
    async def _(kubelet):
        heard = []
        async with tunnel(scheme, heard) as url:
            cluster = {"server": "https://api.test", "proxy-url": url}
            assert "certificate verify failed" in (await kproxy("doctor", cluster=cluster))[1]
            cluster["tls-server-name"] = "kubernetes"
            assert (await kproxy("doctor", cluster=cluster))[0] == 0
        assert len(kubelet.requests) == 1
        assert {(b"api.test" in each, b"Bearer" in each) for each in heard} == {(True, False)}
        assert "through the proxy" in (await kproxy("doctor", cluster=cluster))[1]


def preflight_pods(api):
    pods = api.request("GET", PODS)["items"]
    live = (pod["metadata"] for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return [item("Pod", each["name"]) for each in live if each["name"] != "proxy"]


def in_state(**state):
    status = {"name": "preflight", "image": "a", "imageID": "", "ready": False, "restartCount": 0}
    return {"containerStatuses": [status | {"state": state}]}


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (in_state(terminated={"exitCode": 0}), "ok    kproxy  caf\xe9"),
        (in_state(waiting={"reason": "ErrImagePull"}), "name kproxy's image with --image"),
        ({"phase": "Failed", "reason": "OutOfpods", "message": "full"}, "cannot run: full"),
    ],
)
def test_preflight_runs_in_a_pod_that_is_then_deleted(api, scenario, kproxy, status, expected):
    @scenario
    async def _(kubelet):
        command = asyncio.create_task(kproxy("preflight"))
        await until(lambda: command.done() or preflight_pods(api))
        [pod] = preflight_pods(api)
        assert api.get(pod)["spec"]["containers"][0]["command"][-1] == "--v=2"
        api.patch(pod, {"status": status}, "status")
        assert expected in (await command)[1]
        assert not preflight_pods(api)


def test_a_pod_that_never_ends_is_deleted_at_the_time_limit(api, scenario, kproxy, monkeypatch):
    monkeypatch.setattr(proxy_pods, "TIME_LIMIT_SECONDS", 1)

    @scenario
    async def _(kubelet):
        assert "did not finish in 1 s; is the node ready?" in (await kproxy("preflight"))[1]
        assert not preflight_pods(api)


def test_ctrl_c_deletes_the_pod(api, control_plane):
    command = [sys.executable, "-m", "kproxy", "preflight", f"--node={NODE}"]
    command += [f"--proxy-namespace={NAMESPACE}", f"--kubeconfig={control_plane.admin_kubeconfig}"]
    with control_plane.namespace.entered():
        process = subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c)
    try:
        wait.until(lambda: preflight_pods(api), "the pod")
    finally:
        process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert not preflight_pods(api)


def hear_ctrl_c():
    """A test run in the background passes on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
