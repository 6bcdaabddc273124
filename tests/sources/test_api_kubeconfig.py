"""Kubeconfigs as they come."""

import asyncio
import base64
import json
import os
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from hack.testbed import binaries
from hack.testbed.process import Process
from kproxy.config.settings import ClientConnection
from kproxy.errors import KproxyError
from kproxy.sources.api import exec_plugin, kubeconfig, proxies
from kproxy.sources.api.client import connect
from tests.sources.mock_api import MockApi, asynchronous, encode, refuse, reply, until

# Now, while tests are collected: once they run there is no network to fetch from.
binaries.require("kube-proxy")


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)


@pytest.fixture
def api(server_tls):
    """A TLS server without HTTP/2, whose authority is `ca.crt`, beside the kubeconfig."""
    return MockApi(server_tls)


def config(server="https://127.0.0.1:1", user=None, **cluster):
    return {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user}],
    }


def write(folder, server, user=None, **cluster):
    cluster = {"certificate-authority": "ca.crt"} | cluster
    (folder / "config").write_text(yaml.safe_dump(config(server, user, **cluster)))
    return ClientConnection(kubeconfig=folder / "config")


def write_plugin(folder, script, **fields):
    (folder / "plugin").write_text(f"#!/bin/sh\ncd '{folder}'\n{script}\n")
    (folder / "plugin").chmod(0o700)
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": "./plugin", "env": None, **fields}}


async def request(api, client):
    await client.get("/version")
    return api.requests[-1]


async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()


async def authorization(api, client):
    return (await request(api, client)).headers.get("Authorization")


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, None),
        ({"token": "secret\n"}, "Bearer secret"),
        ({"token": "secret", "exec": {"apiVersion": "v1", "command": "./none"}}, "Bearer secret"),
        ({"username": "a", "password": "b"}, "Basic YTpi"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "a.e30.c"}}}, "Bearer a.e30.c"),
    ],
)
@asynchronous
async def test_fixed_credentials_are_sent(api, tmp_path, user, expected):
    async with api, connect(write(tmp_path, api.url, user)) as client:
        assert await authorization(api, client) == expected


CLUSTER = "cluster: {server: SERVER, certificate-authority: ca.crt}"
NAMED = f"clusters: [{{name: c, {CLUSTER}}}]\nusers: [{{name: u, user: {{token: secret}}}}]\n"
SECRET = {"Authorization": ["Bearer secret"]}


def with_user(user, cluster=""):
    return (
        "current-context: a\ncontexts: [{name: a, context: {cluster: c, user: u}}]\n"
        f"clusters: [{{name: c, {CLUSTER[:-1]}, {cluster}}}}}]\nusers: [{{name: u, user: {user}}}]"
    )


ACCEPTED = {
    "unnamed context": (NAMED + "contexts: [{context: {cluster: c, user: u}}]", SECRET),
    "empty names": (
        NAMED + "current-context:\ncontexts: [{name: '', context: {cluster: c, user: u}}]",
        SECRET,
    ),
    "no context": (f"clusters: [{{{CLUSTER}}}]\nusers: [{{user: {{token: secret}}}}]", SECRET),
    "missing user": (NAMED + "contexts: [{context: {cluster: c, user: other}}]", {}),
    "query in the address": (
        with_user("{token: secret}").replace("SERVER", "'SERVER/a?b'"),
        SECRET,
    ),
    "token beside a missing file": (with_user("{token: secret, tokenFile: none}"), SECRET),
    "key without a certificate": (with_user("{token: secret, client-key: none}"), SECRET),
    "one file for certificate and key": (
        with_user("{client-certificate: bob.pem, client-key: bob.pem}"),
        {"client": "bob"},
    ),
    "nulls in a plugin": (
        with_user(
            "{exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: ./plugin,"
            " args: null, installHint: null, env: [{name: A}]}}"
        ),
        SECRET,
    ),
    "impersonation": (
        with_user("{as: a, as-uid: '1', as-groups: [b, c], as-user-extra: {d.io/e: [f]}}"),
        {
            "Impersonate-User": ["a"],
            "Impersonate-Uid": ["1"],
            "Impersonate-Group": ["b", "c"],
            "Impersonate-Extra-d.io%2Fe": ["f"],
        },
    ),
    "no compression": (with_user("{}", "disable-compression: true"), {"gzip": False}),
}


@pytest.mark.parametrize(("text", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_kubeconfig_means_what_it_means_to_kube_proxy(netns, api, pki, tmp_path, text, expected):
    path = tmp_path / "config"
    pem = (pki / "bob.crt").read_text() + (pki / "bob.key").read_text()
    (tmp_path / "bob.pem").write_text(pem)
    issued = {"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential"}
    write_plugin(tmp_path, f"echo '{json.dumps(issued | {'status': {'token': 'secret'}})}'")

    def observe(sent):
        names = [name for name in ("Authorization", *expected) if name in sent.headers]
        seen = {name: sent.headers.getall(name) for name in names}
        return seen | {
            "client": sent.client,
            "gzip": "gzip" in sent.headers.get("Accept-Encoding", ""),
        }

    @asynchronous
    async def compare():
        async with api:
            path.write_text(text.replace("SERVER", api.url))
            async with connect(ClientConnection(kubeconfig=path)) as client:
                ours = observe(await request(api, client))
            # The mock has no Node for it, so it gets no further than asking.
            command = [binaries.find("kube-proxy"), f"--kubeconfig={path}"]
            kube_proxy = Process(netns, [*command, "--conntrack-max-per-core=0"], tmp_path / "log")
            try:
                await until(lambda: kube_proxy.check_running() or len(api.requests) > 1)
            finally:
                kube_proxy.kill()
            assert ours == observe(api.requests[1]) == {"client": "", "gzip": True} | expected

    with netns.entered():
        compare()


@asynchronous
async def test_credentials_are_not_sent_without_tls(tmp_path):
    async with MockApi() as api:
        (tmp_path / "config").write_text(json.dumps(config(api.url, {"token": "secret"})))
        async with connect(ClientConnection(kubeconfig=tmp_path / "config")) as client:
            assert await authorization(api, client) is None


@asynchronous
async def test_a_rotated_token_is_used_at_once_and_outlasts_its_file(api, tmp_path):
    token = tmp_path / "token"
    token.write_text("first\n")
    async with api, connect(write(tmp_path, api.url, {"tokenFile": "token"})) as client:
        assert await authorization(api, client) == "Bearer first"
        token.write_bytes(b"\xef\xbb\xbfsecond\r\n")
        assert await authorization(api, client) == "Bearer second"
        token.write_text("")
        assert await authorization(api, client) == "Bearer second"
        token.unlink()
        assert await authorization(api, client) == "Bearer second"


@asynchronous
async def test_a_rotated_certificate_is_used_once_its_key_is_there(api, pki, tmp_path):
    def install(name, *suffixes):
        for suffix in suffixes:
            (tmp_path / f"me.{suffix}").write_bytes((pki / f"{name}.{suffix}").read_bytes())

    install("alice", "crt", "key")
    user = {"client-certificate": "me.crt", "client-key": "me.key"}
    async with api, connect(write(tmp_path, api.url, user)) as client:
        install("bob", "crt")
        assert (await request(api, client)).client == "alice"
        install("bob", "key")
        assert (await request(api, client)).client == "bob"


@asynchronous
async def test_inline_certificates_need_no_writable_folder(api, pki, tmp_path, monkeypatch):
    def inline(name):
        return base64.encodebytes((pki / name).read_bytes()).decode()  # wrapped, as base64(1) does

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    user = {"client-certificate-data": inline("bob.crt"), "client-key-data": inline("bob.key")}
    cluster = {"certificate-authority": None, "certificate-authority-data": inline("server.crt")}
    async with api, connect(write(tmp_path, api.url, user, **cluster)) as client:
        assert (await request(api, client)).client == "bob"


@asynchronous
async def test_the_server_is_verified_unless_the_kubeconfig_says_otherwise(api, pki, tmp_path):
    stranger = {"certificate-authority": str(pki / "bob.crt")}
    async with api:
        for cluster in (stranger, {"tls-server-name": "other"}):
            async with connect(write(tmp_path, api.url, **cluster)) as client:
                with pytest.raises(KproxyError, match="check the kubeconfig's certificate-auth"):
                    await client.get("/version")
        assert not api.requests
        for cluster in (
            stranger | {"insecure-skip-tls-verify": True},
            {"tls-server-name": "kubernetes"},
        ):
            async with connect(write(tmp_path, api.url, **cluster)) as client:
                assert await client.get("/version")


@asynchronous
async def test_the_kubeconfigs_authority_replaces_the_systems(api, pki, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    stranger = {"certificate-authority": str(pki / "bob.crt")}
    async with api, connect(write(tmp_path, api.url, **stranger)) as client:
        with pytest.raises(KproxyError, match="check the kubeconfig's certificate-auth"):
            await client.get("/version")


@pytest.mark.parametrize("issuer", ["old", "new"])
@pytest.mark.parametrize("bundle", [("old", "new"), ("new", "old"), ("other", "other-too")])
@asynchronous
async def test_any_authority_of_the_issuers_name_may_have_signed(tmp_path, issuer, bundle):
    def make(name, subject, *extensions, flags=""):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {flags} "
            f"-subj /CN={subject} -keyout {name}.key -out {name}.crt"
        ).split() + [f"-addext={extension}" for extension in extensions]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    no_identifiers = "subjectKeyIdentifier=none", "authorityKeyIdentifier=none"
    for name in {issuer, *bundle}:
        make(name, "kubernetes", *(() if name == "new" else no_identifiers))
    leaf = "basicConstraints=CA:FALSE", "subjectAltName=IP:127.0.0.1"
    leaf += no_identifiers if issuer == "old" else ()
    make("server", "server", *leaf, flags=f"-config /dev/null -CA {issuer}.crt -CAkey {issuer}.key")
    (tmp_path / "ca.crt").write_text("".join((tmp_path / f"{n}.crt").read_text() for n in bundle))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    async with MockApi(tls) as api, connect(write(tmp_path, api.url)) as client:
        if issuer in bundle:
            assert all(await asyncio.gather(*(client.get("/version") for _ in range(3))))
        else:
            with pytest.raises(KproxyError, match="check the kubeconfig's certificate-auth"):
                await client.get("/version")


@asynchronous
async def test_without_an_authority_the_systems_are_trusted(api, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    async with api, connect(write(tmp_path, api.url, **{"certificate-authority": None})) as client:
        assert await client.get("/version")


@asynchronous
async def test_a_plugin_runs_again_only_when_its_token_expires_or_is_refused(api, tmp_path):
    def issue(token, expiry):
        status = {"token": token, "expirationTimestamp": f"{expiry}-01-01T00:00:00Z"}
        (tmp_path / "output").write_text(json.dumps({"status": status}))

    script = 'echo "$KUBERNETES_EXEC_INFO" > info; cat "$1"'
    user = write_plugin(tmp_path, script, args=["output"], provideClusterInfo=True)
    issue("expired", 2000)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    async with api, connect(write(tmp_path, api.url, user, extensions=[extension])) as client:
        issue("lasting", 2999)
        assert await authorization(api, client) == "Bearer lasting"
        issue("next", 2999)
        assert await authorization(api, client) == "Bearer lasting"
        api.script("list", "version", refuse(401))
        with pytest.raises(KproxyError, match="renew the token"):
            await client.get("/version")
        assert await authorization(api, client) == "Bearer next"
    told = json.loads((tmp_path / "info").read_text())["spec"]["cluster"]
    assert told.keys() == {"server", "certificate-authority-data", "config"}
    assert told["config"] == {"audience": "a"}


@asynchronous
async def test_a_plugin_may_issue_a_certificate(api, pki, tmp_path):
    status = {
        "clientCertificateData": (pki / "bob.crt").read_text(),
        "clientKeyData": (pki / "bob.key").read_text(),
    }
    (tmp_path / "output").write_text(json.dumps({"status": status}))
    async with (
        api,
        connect(write(tmp_path, api.url, write_plugin(tmp_path, "cat output"))) as client,
    ):
        assert (await request(api, client)).client == "bob"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("printf 'log in\\nfirst' >&2; exit 3", "exited 3: log in first"),
        ("echo hello", "gave no ExecCredential"),
        ("echo '{\"status\": {}}'", "neither a token nor a certificate"),
    ],
)
@asynchronous
async def test_a_failing_plugin_is_quoted(api, tmp_path, script, expected):
    with pytest.raises(KproxyError, match=expected):
        async with connect(write(tmp_path, "127.0.0.1:1", write_plugin(tmp_path, script))):
            pass


@pytest.mark.parametrize(("mode", "token"), [("IfAvailable", "typed"), ("Never", "none")])
def test_at_a_terminal_a_plugin_can_ask_for_a_login(api, tmp_path, mode, token):
    script = """echo 'Password:' >&2; read word; echo "$KUBERNETES_EXEC_INFO" > info
        printf '{"status": {"token": "%s"}}' "${word:-none}" """
    user = write_plugin(tmp_path, script, interactiveMode=mode)
    program = """if True:
        import asyncio, pathlib, sys
        from kproxy.config.settings import ClientConnection
        from kproxy.sources.api.client import connect
        async def main():
            async with connect(ClientConnection(kubeconfig=pathlib.Path(sys.argv[1]))) as client:
                print((await client.credentials.current()).authorization)
        asyncio.run(main())
    """
    command = [sys.executable, "-c", program, write(tmp_path, "127.0.0.1:1", user).kubeconfig]
    screen, terminal = os.openpty()
    with subprocess.Popen(command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE) as run:
        os.close(terminal)
        assert os.read(screen, 100).startswith(b"Password:")
        if token == "typed":
            os.write(screen, b"typed\n")
        assert run.stdout.read() == f"Bearer {token}\n".encode()
    os.close(screen)
    assert json.loads((tmp_path / "info").read_text())["spec"]["interactive"] is (token == "typed")


@asynchronous
async def test_a_plugin_that_hangs_is_stopped(api, tmp_path, monkeypatch):
    monkeypatch.setattr(exec_plugin, "TIME_LIMIT", 0.1)
    with pytest.raises(KproxyError, match="did not finish"):
        async with connect(write(tmp_path, "127.0.0.1:1", write_plugin(tmp_path, "sleep 600"))):
            pass


@asynchronous
async def test_a_pod_uses_its_service_account_also_with_master(api, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("pod")
    async with api:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        for port, master in ((api.host.partition(":")[2], ""), ("1", api.url)):
            monkeypatch.setenv("KUBERNETES_SERVICE_PORT", port)
            async with connect(ClientConnection(master=master)) as client:
                assert await authorization(api, client) == "Bearer pod"
    (tmp_path / "token").unlink()
    with pytest.raises(KproxyError, match="automountServiceAccountToken"):
        kubeconfig.find(ClientConnection())


@asynchronous
async def test_in_a_pod_a_kubeconfig_without_a_server_gives_way(api, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("pod")
    (tmp_path / "config").write_text("kind: Config")
    async with api:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", api.host.partition(":")[2])
        async with connect(ClientConnection(kubeconfig=tmp_path / "config")) as client:
            assert await authorization(api, client) == "Bearer pod"


def test_a_pod_needs_no_authority_of_its_own_and_may_have_ipv6(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("pod")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    assert kubeconfig.find(ClientConnection())[0] == kubeconfig.Cluster("https://[fd00::1]:6443")


def test_without_any_cluster_the_choices_are_named():
    with pytest.raises(KproxyError, match="pass --kubeconfig or set KUBECONFIG"):
        kubeconfig.find(ClientConnection())


def test_in_a_list_of_kubeconfigs_the_first_wins_and_paths_follow_their_file(tmp_path, monkeypatch):
    first = config("https://first") | {"users": None}
    second = config("https://second", {"tokenFile": "token"}) | {"current-context": "other"}
    (tmp_path / "sub").mkdir()
    (tmp_path / "a").write_text("\ufeff" + json.dumps(first, indent="\t"), newline="\r\n")
    (tmp_path / "sub/b").write_text(yaml.safe_dump(second))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "missing::a:sub/b")
    cluster, user = kubeconfig.find(ClientConnection())
    assert (cluster.server, Path(user.token_file)) == ("https://first", tmp_path / "sub/token")
    assert (
        kubeconfig.find(ClientConnection(master="https://[::1]:7/"))[0].server == "https://[::1]:7"
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "No such file"),
        ("", "no current-context"),
        ("users:\n- token: s3cret: x", "config:2: invalid YAML"),
        ("- a list", "Expected `object`"),
        ("\0", "cannot read kubeconfig"),
        pytest.param("[" * 5000, "nest(ed|ing)", id="deep"),
        pytest.param("#" * (5 << 20), "larger than 4 MiB", id="large"),
        (config() | {"current-context": "there"}, "no context named 'there'"),
        (config() | {"clusters": []}, "no server for the cluster 'c'"),
        (config(""), "no server for the cluster 'c'"),
        (config("https://host:port"), "not an API server's address"),
        (config(user={"token": ["s3cret"]}), r"user 'u'.*token"),
        (config(user={"token": "s3cret\nmore"}), "not one line"),
        (config(user={"tokenFile": "none"}), "cannot read the token file"),
        (config(user={"as": "a\nb"}), r"user 'u'.*as"),
        (config(user={"client-certificate-data": "AAAA"}), "not a matching pair"),
        (config(user={"auth-provider": {"name": "oidc"}}), "auth-provider failed"),
        (config(user={"exec": {"apiVersion": "v1", "command": "./none"}}), "cannot be run"),
        (config(**{"certificate-authority-data": "!"}), "base64"),
        (config(**{"certificate-authority": "config"}), "not a PEM certificate"),
        (config(**{"proxy-url": "socks4://me:s3cret@127.0.0.1:1"}), "not a proxy's address"),
        (config(**{"tls-server-name": "a/b"}), "not a host name"),
    ],
)
@asynchronous
async def test_a_wrong_kubeconfig_gives_one_line_of_advice_and_no_secret(
    tmp_path, content, expected
):
    if content is not None:
        (tmp_path / "config").write_text(
            content if isinstance(content, str) else json.dumps(content)
        )
    with pytest.raises(KproxyError, match=expected) as raised:
        async with connect(ClientConnection(kubeconfig=tmp_path / "config")):
            pass
    assert str(raised.value).isprintable()
    assert "; " in str(raised.value)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("10.96.0.1", "", False),
        ("10.96.0.1", "a.example, 10.96.0.0/16", True),
        ("10.97.0.1", "10.96.0.0/16,fd00::/8", False),
        ("10.96.0.1", "10.96.0.1:6443", True),
        ("10.96.0.1", "10.96.0.1:443", False),
        ("[fd00::1]", "fd00::/64", True),
        ("[fd00::1]", "[fd00::1]:6443", True),
        ("api.example", "EXAMPLE", True),
        ("api.example", "*.example", True),
        ("api.example", ".api.example", False),
        ("api.example", "ample", False),
        ("api.example", "*", True),
        ("localhost", "", True),
    ],
)
def test_no_proxy_matches_as_in_go(host, no_proxy, direct):
    environ = {"https_proxy": "proxy.example:3128", "NO_PROXY": no_proxy}
    chosen = proxies.choose(kubeconfig.Cluster(f"https://{host}:6443"), environ)
    assert chosen == (None if direct else "http://proxy.example:3128")


@asynchronous
async def test_requests_go_through_the_proxy_whose_password_stays_out_of_errors(api, tmp_path):
    async with MockApi() as proxy:
        cluster = {"proxy-url": f"http://me:s3cret@{proxy.host}"}
        async with connect(write(tmp_path, "http://127.0.0.1:1", **cluster)) as client:
            headers = (await request(proxy, client)).headers
        assert headers["Host"] == "127.0.0.1:1"
        assert headers["Proxy-Authorization"] == "Basic bWU6czNjcmV0"
        proxy.script("list", "", refuse(407))
        async with connect(write(tmp_path, "https://127.0.0.1:1", **cluster)) as client:
            with pytest.raises(KproxyError, match="response 407") as raised:
                await client.get("/version")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(("host", "name"), [("kubernetes", None), ("elsewhere", "kubernetes")])
@asynchronous
async def test_requests_go_through_a_socks_proxy_which_resolves_the_name(api, tmp_path, host, name):
    asked = []

    async def socks(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        length = (await reader.readexactly(5))[4]
        asked.append((await reader.readexactly(length + 2))[:-2])
        server_reader, server_writer = await asyncio.open_connection(*api.host.split(":"))
        writer.write(b"\5\0\0\1" + bytes(6))
        await asyncio.gather(pipe(reader, server_writer), pipe(server_reader, writer))

    proxy = await asyncio.start_server(socks, "127.0.0.1")
    cluster = {"proxy-url": f"socks5://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
    cluster["tls-server-name"] = name
    connection = write(tmp_path, f"https://{host}", {"token": "secret"}, **cluster)
    async with api, connect(connection) as client:
        assert await authorization(api, client) == "Bearer secret"
    assert asked == [host.encode()]
    proxy.close()
    async with connect(connection) as client:
        with pytest.raises(KproxyError, match=r"cannot reach .* through the proxy socks5"):
            await client.get("/version")


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
@asynchronous
async def test_a_proxy_tunnels_to_an_https_server(api, server_tls, tmp_path, monkeypatch, tls):
    asked = []

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        server_reader, server_writer = await asyncio.open_connection(*api.host.split(":"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, server_writer), pipe(server_reader, writer))

    proxy = await asyncio.start_server(tunnel, "127.0.0.1", ssl=server_tls if tls else None)
    address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    monkeypatch.setenv("HTTPS_PROXY", f"https://{address}" if tls else address)
    monkeypatch.setenv("NO_PROXY", "elsewhere.test")
    async with api, connect(write(tmp_path, "https://kubernetes", {"token": "secret"})) as client:
        assert await authorization(api, client) == "Bearer secret"
    assert asked == [[b"CONNECT", b"kubernetes:443"]]
    proxy.close()


def jwt(expiry):
    claims = encode({"exp": expiry, "name": "???>>>"})  # where the two kinds of base64 differ
    return f"a.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c"


def oidc_user(issuer, **settings):
    issuer.script(
        "list", "openid-configuration", reply(encode({"token_endpoint": f"{issuer.url}/token"}))
    )
    issuer.script(
        "create",
        "token",
        reply(encode({"id_token": jwt(2**32), "refresh_token": "second-refresh"})),
    )
    settings |= {"id-token": jwt(1), "refresh-token": "first-refresh", "idp-issuer-url": issuer.url}
    settings |= {"client-id": "kproxy", "client-secret": "secret"}
    return {"auth-provider": {"name": "oidc", "config": settings}}


@pytest.mark.parametrize("trust", ["system", "file", "data"])
@asynchronous
async def test_an_expired_oidc_token_is_renewed_once_and_saved(
    api, server_tls, tmp_path, monkeypatch, trust
):
    authority = tmp_path / "ca.crt"
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    settings = {
        "file": {"idp-certificate-authority": "ca.crt"},
        "data": {
            "idp-certificate-authority-data": base64.b64encode(authority.read_bytes()).decode()
        },
    }
    async with api, MockApi(server_tls) as issuer:
        connection = write(tmp_path, api.url, oidc_user(issuer, **settings.get(trust, {})))
        connection.kubeconfig.chmod(0o600)
        for _ in range(2):
            async with connect(connection) as client:
                assert await authorization(api, client) == f"Bearer {jwt(2**32)}"
    [renewal] = issuer.seen("create", "token")
    assert renewal.body == b"grant_type=refresh_token&refresh_token=first-refresh"
    assert renewal.headers["Authorization"] == "Basic a3Byb3h5OnNlY3JldA=="
    assert "refresh-token: second-refresh" in connection.kubeconfig.read_text()
    assert connection.kubeconfig.stat().st_mode & 0o777 == 0o600


@asynchronous
async def test_an_oidc_issuer_that_cannot_be_verified_gets_nothing(api, server_tls, tmp_path):
    async with api, MockApi(server_tls) as issuer:
        with pytest.raises(KproxyError, match=r"auth-provider failed: .*certificate"):
            async with connect(write(tmp_path, api.url, oidc_user(issuer))):
                pass
    assert not issuer.requests


@pytest.mark.parametrize(
    ("user", "imported"),
    [
        ({"token": "secret"}, False),
        ({"auth-provider": {"name": "gcp", "config": {"access-token": "secret"}}}, True),
    ],
)
def test_only_an_auth_provider_costs_the_import_of_kubernetes_asyncio(
    api, tmp_path, user, imported
):
    program = """if True:
        import asyncio, pathlib, sys
        from kproxy.config.settings import ClientConnection
        from kproxy.sources.api.client import connect
        async def main():
            async with connect(ClientConnection(kubeconfig=pathlib.Path(sys.argv[1]))):
                print("kubernetes_asyncio" in sys.modules)
        asyncio.run(main())
    """
    path = write(tmp_path, "https://127.0.0.1:1", user).kubeconfig
    output = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert output == f"{imported}\n"
