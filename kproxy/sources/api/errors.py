"""Errors from requests to the API server, in words that say what to change."""

import ssl
from http import HTTPStatus

from kproxy.errors import KproxyError
from kproxy.sources.api.formats.base import Status, StatusCause

_MAX_QUOTED = 400


class ApiError(KproxyError):
    """A request failed. `status` is the server's HTTP status, or 0 if it gave no error status."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class RelistNeeded(ApiError):
    """The server cannot send the changes since our resourceVersion, so a new list is needed."""


class Unreachable(ApiError):
    """The connection failed."""


class TimedOut(Unreachable):
    """The response, or its next object, did not arrive in time."""


def from_status(server: str, status: Status, code: int = 0, retry_after: str = "") -> ApiError:
    """Explain an HTTP error, or a watch's ERROR event."""
    code = code or status.code
    message = f"the API server at {server} answered {code}: {one_line(status.message)}"
    if code == HTTPStatus.UNAUTHORIZED:
        message += "; renew the token or client certificate, or check that it is this cluster's"
    elif code == HTTPStatus.FORBIDDEN:
        message += "; grant that right, for example by binding the ClusterRole system:node-proxier"
    delay = float(retry_after) if retry_after.isdecimal() else status.details.retry_after_seconds
    too_new = StatusCause("ResourceVersionTooLarge") in status.details.causes
    error = RelistNeeded if code == HTTPStatus.GONE or too_new else ApiError
    return error(message, code, delay)


def unreachable(server: str, proxy: str | None, error: OSError) -> ApiError:
    """Explain a connection that failed."""
    reason = one_line(str(error)) or type(error).__name__
    advice = (
        "check that it is up, and the address in the kubeconfig or --master "
        "(apiServer in the DaemonSet's ConfigMap)"
    )
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "check the kubeconfig's certificate-authority, server and tls-server-name"
    elif isinstance(error, ssl.SSLError):
        advice = "check the server's scheme and port, and the client certificate"
    elif isinstance(error, TimeoutError):
        reason = "no answer in time"
    if proxy:
        server += f" through the proxy {proxy.rpartition('@')[2]}"
        advice += ", or add it to NO_PROXY"
    kind = TimedOut if isinstance(error, TimeoutError) else Unreachable
    return kind(f"cannot reach the API server at {server}: {reason}; {advice}")


def malformed_response(server: str, what: str) -> ApiError:
    return ApiError(
        f"the API server at {server} sent {what}; check that address and any proxy in front of it"
    )


def one_line(text: str) -> str:
    """Shorten another program's message to one printable line, for quoting in a log."""
    printable = "".join(c if c.isprintable() else " " for c in text[:_MAX_QUOTED])
    return " ".join(printable.split())
