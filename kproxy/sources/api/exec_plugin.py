"""Runs a kubeconfig's exec plugin.

kubernetes_asyncio's runner cannot stop a plugin that hangs, nor tell it about the cluster.
"""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from kproxy.sources.api.errors import ApiError, one_line
from kproxy.sources.api.formats.json import DECODE_ERRORS
from kproxy.sources.api.kubeconfig import Cluster, Exec

TIME_LIMIT = 30.0
# At a terminal, the plugin may be waiting for someone to log in.
LOGIN_TIME_LIMIT = 600.0
MAX_OUTPUT = 1 << 20
_STDIN, _STDERR = 0, 2
# The extension of a cluster that is meant for its plugin.
_EXTENSION = "client.authentication.k8s.io/exec"
# A credential must still be valid when the request arrives.
_MARGIN = timedelta(seconds=10)


class Credential(msgspec.Struct, rename="camel"):
    """The status of the ExecCredential that a plugin prints."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    @property
    def expired(self) -> bool:
        expiry = self.expiration_timestamp
        return expiry is not None and expiry <= datetime.now(UTC) + _MARGIN


class _Output(msgspec.Struct):
    """The ExecCredential that a plugin prints."""

    status: Credential


async def run(plugin: Exec, cluster: Cluster) -> Credential:
    interactive = os.isatty(_STDIN) and plugin.interactive_mode != "Never"
    at_terminal = interactive or os.isatty(_STDERR)
    limit = LOGIN_TIME_LIMIT if at_terminal else TIME_LIMIT
    try:
        async with asyncio.timeout(limit):
            status, output, stderr = await _execute(plugin, cluster, interactive, at_terminal)
        if status != 0:
            reason = f"exited {status}: {stderr.decode(errors='replace')}".removesuffix(": ")
        else:
            credential = msgspec.json.decode(output, type=_Output).status
            if credential.token or credential.client_certificate_data:
                return credential
            reason = "printed neither a token nor a certificate"
    except TimeoutError:
        reason = f"did not finish in {limit:g} s"
    except OSError as error:
        reason = f"cannot be run: {error.strerror} {plugin.install_hint}"
    except (*DECODE_ERRORS, ValueError) as error:
        reason = f"gave no ExecCredential: {error}"
    raise ApiError(
        f"the credential plugin {plugin.command!r} {one_line(reason)}; "
        "correct the kubeconfig's exec section"
    )


async def _execute(
    plugin: Exec, cluster: Cluster, interactive: bool, at_terminal: bool
) -> tuple[int, bytes, bytes]:
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = details = msgspec.to_builtins(
            msgspec.structs.replace(cluster, extensions=[])
        )
        for each in cluster.extensions:
            if each.name == _EXTENSION:
                details["config"] = each.extension
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    process = await asyncio.create_subprocess_exec(
        plugin.command,
        *plugin.args,
        env=os.environ | variables,
        stdin=_STDIN if interactive else DEVNULL,
        stdout=PIPE,
        stderr=_STDERR if at_terminal else PIPE,  # a prompt or a login address goes here
        # A new session lets us kill the plugin's children too, but cuts it off from the terminal.
        start_new_session=not at_terminal,
    )
    try:
        output, stderr = await asyncio.gather(_read(process.stdout), _read(process.stderr))
        return await process.wait(), output, stderr
    except BaseException:
        with suppress(ProcessLookupError):
            if at_terminal:
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise


async def _read(stream: asyncio.StreamReader | None) -> bytes:
    """Read the stream to its end, and return the first `MAX_OUTPUT` bytes."""
    kept = b""
    while stream and (chunk := await stream.read(MAX_OUTPUT)):
        kept += chunk[: MAX_OUTPUT - len(kept)]
    return kept
