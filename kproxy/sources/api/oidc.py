"""A kubeconfig's `auth-provider: oidc`: an ID token, which is renewed with a refresh token.

kubernetes_asyncio can renew one too, but it does not verify the issuer's certificate.
"""

import asyncio
import base64
import logging
import os
import re
import tempfile
import time
from contextlib import aclosing
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote_plus, urlencode

import msgspec
from msgspec import Struct

from kproxy.sources.api import proxies
from kproxy.sources.api.errors import ApiError, one_line
from kproxy.sources.api.formats.json import DECODE_ERRORS
from kproxy.sources.api.kubeconfig import Cluster, Line
from kproxy.sources.api.tls import Tls
from kproxy.sources.api.transport import Request, Transport
from kproxy.sources.api.urls import ServerUrl

log = logging.getLogger(__name__)

TIME_LIMIT = 60.0
_MAX_ANSWER = 1 << 20
# A token must still be valid when the request arrives.
_MARGIN_SECONDS = 10

T = TypeVar("T")


class _Config(Struct, rename="kebab"):
    """The provider's settings in the kubeconfig."""

    id_token: str = ""
    refresh_token: str = ""
    client_id: str = ""
    client_secret: str = ""
    idp_issuer_url: Line = ""
    idp_certificate_authority: Line = ""
    idp_certificate_authority_data: bytes = b""


class _Discovery(Struct):
    token_endpoint: Line


class _Tokens(Struct):
    id_token: str
    refresh_token: str = ""


class _Claims(Struct):
    exp: float = float("inf")


class Provider:
    """The ID token of one kubeconfig's user."""

    def __init__(self, config: Any, kubeconfig: Path) -> None:
        try:
            self._config = msgspec.convert(config, _Config)
        except msgspec.ValidationError as error:
            raise _failure(error) from None
        self._kubeconfig = kubeconfig

    async def token(self) -> str:
        config = self._config
        if _expiry(config.id_token) < time.time() + _MARGIN_SECONDS:
            try:
                async with asyncio.timeout(TIME_LIMIT), aclosing(Transport()) as transport:
                    new = await self._renew(transport)
            except (OSError, ValueError, *DECODE_ERRORS) as error:
                raise _failure(error) from None
            if new.refresh_token not in ("", config.refresh_token):
                self._save({config.refresh_token: new.refresh_token, config.id_token: new.id_token})
                config.refresh_token = new.refresh_token
            config.id_token = new.id_token
        return config.id_token

    async def _renew(self, transport: Transport) -> _Tokens:
        config = self._config
        if not (config.refresh_token and config.idp_issuer_url):
            raise ValueError("it has no valid id-token, and no refresh-token or idp-issuer-url")
        authority = config.idp_certificate_authority_data
        if config.idp_certificate_authority and not authority:
            authority = (self._kubeconfig.parent / config.idp_certificate_authority).read_bytes()
        tls = Tls(authority)
        tls.check()

        url = f"{config.idp_issuer_url.rstrip('/')}/.well-known/openid-configuration"
        url = (await _fetch(transport, tls, url, _Discovery)).token_endpoint
        if config.idp_issuer_url.startswith("https:") and not url.startswith("https:"):
            raise ValueError("its issuer names a token endpoint without TLS")
        form = {"grant_type": "refresh_token", "refresh_token": config.refresh_token}
        client = f"{quote_plus(config.client_id)}:{quote_plus(config.client_secret)}"
        basic = ("Authorization", f"Basic {base64.b64encode(client.encode()).decode()}")
        return await _fetch(transport, tls, url, _Tokens, urlencode(form), basic)

    def _save(self, replacements: dict[str, str]) -> None:
        """Put the new tokens in the kubeconfig: the issuer no longer accepts the old ones.

        They are replaced in its text, so that everything else in the file stays as it is.
        """
        try:
            path = self._kubeconfig.resolve()
            text = path.read_bytes()
            for old, new in replacements.items():
                if old and not (old.encode() in text and re.fullmatch(r"[\w.~+/=-]+", new)):
                    raise ValueError("a token cannot be replaced in its text")
                text = text.replace(old.encode(), new.encode()) if old else text
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                (copy := Path(folder, path.name)).write_bytes(text)
                status = path.stat()
                os.chown(copy, status.st_uid, status.st_gid)
                copy.chmod(status.st_mode)
                copy.replace(path)
        except (OSError, ValueError) as error:
            log.warning("cannot save the renewed OIDC tokens in %s: %s", self._kubeconfig, error)


async def _fetch(
    transport: Transport,
    tls: Tls,
    url: str,
    shape: type[T],
    form: str = "",
    *headers: tuple[str, str],
) -> T:
    proxy = proxies.choose(Cluster(str(ServerUrl.parse(url))), os.environ)
    request = Request("POST" if form else "GET", url, headers, form.encode(), tls, proxy)
    body = b""
    async with transport.send(request, TIME_LIMIT) as response:
        if response.status != HTTPStatus.OK:
            raise ValueError(f"{url} answered {response.status}")
        while len(body) < _MAX_ANSWER and (data := await response.read(_MAX_ANSWER)):
            body += data
    return msgspec.json.decode(body, type=shape)


def _expiry(token: str) -> float:
    """When a JWT expires, or 0 if this is none."""
    try:
        _, payload, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{payload}=="), type=_Claims).exp
    except (ValueError, *DECODE_ERRORS):
        return 0


def _failure(error: Exception) -> ApiError:
    reason = one_line(str(error)) or "no answer in time"
    return ApiError(
        f"the kubeconfig's auth-provider failed: {reason}; log in again, "
        "or check its idp-issuer-url and idp-certificate-authority"
    )
