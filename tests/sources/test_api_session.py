"""The commands' calls through kubernetes_asyncio keep what a kubeconfig can do."""

import ssl
import subprocess

import pytest

from kproxy.cli import core_api
from kproxy.errors import KproxyError
from tests.sources.mock_api import MockApi, asynchronous, refuse, reply
from tests.sources.test_api_kubeconfig import write, write_plugin


async def list_nodes(connection, times=1):
    async with core_api.connect(connection, "default") as calls:
        for _ in range(times):
            assert await calls.node_names("") == []


@asynchronous
async def test_a_client_certificate_and_every_impersonated_group_are_sent(
    server_tls, pki, tmp_path
):
    user = {"client-certificate": str(pki / "alice.crt"), "client-key": str(pki / "alice.key")}
    user |= {"as": "jane", "as-groups": ["a", "b"]}
    async with MockApi(server_tls) as api:
        await list_nodes(write(tmp_path, api.url, user))
    [request] = api.requests
    assert (request.client, request.headers.getall("Impersonate-Group")) == ("alice", ["a", "b"])
    assert "Authorization" not in request.headers


@asynchronous
async def test_an_expired_token_is_renewed(server_tls, tmp_path):
    status = """'{"status": {"token": "%s", "expirationTimestamp": "2000-01-01T00:00:00Z"}}'"""
    user = write_plugin(tmp_path, f"printf {status} $$")
    async with MockApi(server_tls) as api:
        await list_nodes(write(tmp_path, api.url, user), times=2)
    assert len({request.headers["Authorization"] for request in api.requests}) == 2


@asynchronous
async def test_a_busy_server_is_asked_again_and_a_redirect_gets_no_token(server_tls, tmp_path):
    async with MockApi(server_tls) as api, MockApi(server_tls) as other:
        api.script("list", "nodes", refuse(429), reply(b"", 307, {"Location": other.url}))
        await list_nodes(write(tmp_path, api.url, {"token": "secret"}))
    tokens = [request.headers.get("Authorization") for request in api.requests + other.requests]
    assert tokens == ["Bearer secret", "Bearer secret", None]


@pytest.mark.parametrize(
    ("code", "message"), [(200, "an answer that is not JSON"), (502, "answered 502: <html>")]
)
@asynchronous
async def test_a_gateways_page_is_a_clear_error(server_tls, tmp_path, code, message):
    async with MockApi(server_tls) as api:
        api.script("list", "nodes", reply(b"<html>", code))
        with pytest.raises(KproxyError, match=message):
            await list_nodes(write(tmp_path, api.url))


@pytest.mark.parametrize("issuer", ["first", "second"])
@asynchronous
async def test_either_of_two_authorities_with_one_name_verifies_the_server(tmp_path, issuer):
    def make(name, flags):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {flags} "
            f"-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none "
            f"-keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / f"{name}.crt").read_text()

    bundle = "".join(make(name, "-subj /CN=kubernetes") for name in ("first", "second"))
    (tmp_path / "ca.crt").write_text(bundle)
    signed = f"-config /dev/null -CA {issuer}.crt -CAkey {issuer}.key"
    make("server", f"{signed} -subj /CN=server -addext subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    async with MockApi(tls) as api:
        await list_nodes(write(tmp_path, api.url))


@asynchronous
async def test_an_unknown_authority_is_refused_unless_verification_is_off(server_tls, tmp_path):
    cluster = {"certificate-authority": None}
    async with MockApi(server_tls) as api:
        with pytest.raises(KproxyError, match="check the kubeconfig's certificate-authority"):
            await list_nodes(write(tmp_path, api.url, **cluster))
        await list_nodes(write(tmp_path, api.url, **cluster, **{"insecure-skip-tls-verify": True}))
