"""The token and certificates for each request to the API server. They rotate while kproxy runs."""

import asyncio
import base64
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kproxy.sources.api import exec_plugin, oidc
from kproxy.sources.api.errors import ApiError, one_line
from kproxy.sources.api.kubeconfig import MAX_FILE_SIZE, Cluster, User
from kproxy.sources.api.tls import Tls


class Identity(NamedTuple):
    """The Authorization header and the certificates of a request."""

    authorization: str
    tls: Tls


class Credentials:
    """The current credentials of a kubeconfig's user.

    Files are read for each request: requests are rare, and no rotation can be missed. A file that
    is missing or half written during a rotation leaves the last good one in use.
    """

    def __init__(self, cluster: Cluster, user: User) -> None:
        self._cluster = cluster
        self._user = user
        self._lock = asyncio.Lock()  # one run of a plugin serves all who wait
        self._files: dict[str, bytes] = {}
        if user.token and user.token_file:  # the token serves until the file can be read
            self._files[user.token_file] = user.token.encode()
        self._issued: exec_plugin.Credential | None = None
        self._tls: Tls | None = None
        provider = user.auth_provider or {}
        self._oidc: oidc.Provider | None = None
        if provider.get("name") == "oidc":
            self._oidc = oidc.Provider(provider.get("config", {}), Path(user.origin))

    async def current(self) -> Identity:
        async with self._lock:
            if self._user.exec and (self._issued is None or self._issued.expired):
                self._issued = await exec_plugin.run(self._user.exec, self._cluster_info())
            tls = self._current_tls()
            authorization = (await self._authorization()).strip()
        if not (authorization.isascii() and authorization.isprintable()):
            raise ApiError("the token is not one line of ASCII; correct the kubeconfig's user")
        return Identity(authorization, tls)

    def invalidate(self) -> None:
        """Forget a plugin's credential, which the server has refused before its expiry."""
        self._issued = None

    async def _authorization(self) -> str:
        if self._user.token_file:
            token = self._read(self._user.token_file, "token file")
            return f"Bearer {token.decode('utf-8-sig', 'replace').strip()}"
        if self._user.exec:
            return f"Bearer {self._issued.token}" if self._issued and self._issued.token else ""
        if self._oidc:
            return f"Bearer {await self._oidc.token()}"
        if self._user.auth_provider and self._user.auth_provider.get("name") == "gcp":
            return await _ask_auth_provider(self._user.auth_provider)
        if self._user.token:
            return f"Bearer {self._user.token}"
        if self._user.username:
            pair = f"{self._user.username}:{self._user.password}"
            return f"Basic {base64.b64encode(pair.encode()).decode()}"
        return ""

    def _current_tls(self) -> Tls:
        cluster, user = self._cluster, self._user
        tls = Tls(
            self._authority(),
            user.client_certificate_data
            or self._read(user.client_certificate, "client certificate"),
            user.client_key_data or self._read(user.client_key, "client key"),
            verify=not cluster.insecure_skip_tls_verify,
        )
        if self._issued and self._issued.client_certificate_data:
            certificate, key = self._issued.client_certificate_data, self._issued.client_key_data
            tls = tls._replace(certificate=certificate.encode(), key=key.encode())
        if tls != self._tls:
            try:
                tls.check()
                self._tls = tls
            except ApiError:
                if self._tls is None:
                    raise
        return self._tls

    def _authority(self) -> bytes:
        inline, path = self._cluster.certificate_authority_data, self._cluster.certificate_authority
        return inline or self._read(path, "certificate authority")

    def _cluster_info(self) -> Cluster:
        """The cluster as a plugin expects it, with the authority inline."""
        return msgspec.structs.replace(
            self._cluster, certificate_authority="", certificate_authority_data=self._authority()
        )

    def _read(self, path: str, what: str) -> bytes:
        if not path:
            return b""
        reason = "it is empty"
        try:
            with Path(path).open("rb") as file:
                if content := file.read(MAX_FILE_SIZE).strip():
                    self._files[path] = content
        except OSError as error:
            reason = error.strerror or str(error)
        if path not in self._files:
            raise ApiError(
                f"cannot read the {what} {path}: {reason}; mount it, or correct the kubeconfig"
            )
        return self._files[path]


async def _ask_auth_provider(provider: dict[str, Any]) -> str:
    """The Authorization header from a gcp provider. It renews `provider` in place."""
    # Imported for these users alone: it costs 0.4 s and 40 MB, as it loads every API type.
    from kubernetes_asyncio import client, config

    kubeconfig = {
        "contexts": [{"name": "-", "context": {"cluster": "-", "user": "-"}}],
        "clusters": [{"name": "-", "cluster": {"server": "-"}}],
        "users": [{"name": "-", "user": {"auth-provider": provider}}],
    }
    configuration = client.Configuration()
    try:
        async with asyncio.timeout(exec_plugin.TIME_LIMIT):
            await config.load_kube_config_from_dict(kubeconfig, "-", configuration)
    except Exception as error:  # the provider raises whatever it meets
        raise ApiError(
            f"the kubeconfig's auth-provider failed: {one_line(repr(error))}; "
            "log in again, or use an exec plugin"
        ) from None
    return str(configuration.api_key.get("BearerToken", ""))
