"""Finds the cluster and the user: in kubeconfig files, or in the pod's service account."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from kproxy.config.settings import ClientConnection
from kproxy.documents import read_documents
from kproxy.errors import KproxyError
from kproxy.sources.api.urls import ServerUrl

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_FILE_SIZE = 4 << 20

T = TypeVar("T")
# Text without control characters, for values that become a path or an HTTP header.
Line = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f\x7f]*\Z")]


class Extension(Struct):
    """A cluster's extension, which can hold settings for a credential plugin."""

    name: str = ""
    extension: Any = None


class Cluster(Struct, rename="kebab", omit_defaults=True):
    """A kubeconfig's cluster: where the API server is, and how to verify it."""

    server: str = ""
    certificate_authority: Line = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: Line = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class EnvVar(Struct):
    """An environment variable for a credential plugin."""

    name: str
    value: str = ""


class Exec(Struct, rename="camel"):
    """The command line of a credential plugin."""

    command: str
    api_version: str
    args: list[str] = []
    env: list[EnvVar] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class User(Struct, rename="kebab"):
    """A kubeconfig's user: the credentials to present, and whom to impersonate."""

    token: str = ""
    token_file: Line = field(default="", name="tokenFile")
    client_certificate: Line = ""
    client_certificate_data: bytes = b""
    client_key: Line = ""
    client_key_data: bytes = b""
    username: str = ""
    password: str = ""
    auth_provider: dict[str, Any] | None = None
    exec: Exec | None = None
    as_user: Line = field(default="", name="as")
    as_uid: Line = ""
    as_groups: list[Line] = []
    as_user_extra: dict[str, list[Line]] = {}
    # Not a field of the file: the kubeconfig in which an auth-provider saves its tokens.
    origin: str = ""

    def impersonation(self) -> list[tuple[str, str]]:
        """The headers that ask to act as another user. One with an empty value is not sent."""
        return [
            ("Impersonate-User", self.as_user),
            ("Impersonate-Uid", self.as_uid),
            *(("Impersonate-Group", group) for group in self.as_groups),
            *(
                (f"Impersonate-Extra-{quote(key, safe='')}", value)
                for key, values in self.as_user_extra.items()
                for value in values
            ),
        ]


class _Context(Struct):
    """A kubeconfig's context: the cluster and the user to use."""

    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(Struct):
    """A named cluster, user or context. Only those in use are checked further."""

    name: str = ""
    cluster: Any = {}
    user: Any = {}
    context: Any = {}


class _File(Struct, rename="kebab"):
    """One kubeconfig file."""

    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


def find(connection: ClientConnection, *, or_pod: bool = False) -> tuple[Cluster, User]:
    """Find the cluster and the user. The server is a full URL, and all paths are absolute.

    With `or_pod`, as in client-go, the service account is used if the files name no server.
    """
    if paths := _paths(connection):
        files = _read_all(connection)
        cluster, user = _from_files(files)
        if not (cluster.server or connection.master):
            if not (or_pod and _pod_server()):
                raise _no_server(files or {paths[0]: _read(paths[0])})
            cluster, user = _from_pod("")
    elif connection.context:
        raise KproxyError("--context needs a kubeconfig; pass --kubeconfig or set KUBECONFIG")
    else:
        cluster, user = _from_pod(connection.master)
    cluster.server = _url(connection.master or cluster.server, cluster, user)
    # As in kubectl, credentials never travel in the clear.
    return cluster, user if cluster.server.startswith("https:") else User()


def namespace(connection: ClientConnection) -> str:
    """The context's namespace, if it names one."""
    files = _read_all(connection)
    return _entry(files, "context", _current_context(files), _Context)[0].namespace


def _paths(connection: ClientConnection) -> list[Path]:
    listed = [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]
    return [connection.kubeconfig] if connection.kubeconfig else listed


def _read_all(connection: ClientConnection) -> dict[Path, _File]:
    # kubectl skips the listed files that are missing.
    paths = (p for p in _paths(connection) if connection.kubeconfig or os.access(p, os.F_OK))
    files = {path: _read(path) for path in paths}
    if name := connection.context:
        known = [entry.name for file in files.values() for entry in file.contexts]
        if name not in known:
            raise KproxyError(f"there is no context {name!r}; see `kubectl config get-contexts`")
        for file in files.values():
            file.current_context = name
    return files


def _pod_server() -> str:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    return (
        host and port and (f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")
    )


def _from_pod(master: str) -> tuple[Cluster, User]:
    server, token, authority = _pod_server(), SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt"
    if server and os.access(token, os.R_OK):
        # Without an authority of its own, the server is verified by the system's.
        trusted = str(authority) if authority.exists() else ""
        return Cluster(server, certificate_authority=trusted), User(token_file=str(token))
    if master:
        return Cluster(), User()
    if server:
        raise KproxyError(
            f"cannot read the pod's service account token {token}; "
            "set automountServiceAccountToken: true, or pass --kubeconfig"
        )
    raise KproxyError(
        "no cluster to connect to; pass --kubeconfig or set KUBECONFIG, "
        "or read files with --manifests"
    )


def _from_files(files: dict[Path, _File]) -> tuple[Cluster, User]:
    """The current context's cluster and user. As in client-go, a missing one is empty."""
    context, _ = _entry(files, "context", _current_context(files), _Context)

    cluster, path = _entry(files, "cluster", context.cluster, Cluster)
    cluster.certificate_authority = _within(path.parent, cluster.certificate_authority)

    user, path = _entry(files, "user", context.user, User)
    folder = path.parent
    user.origin = str(path) if user.auth_provider else ""
    user.token_file = _within(folder, user.token_file)
    user.client_certificate = _within(folder, user.client_certificate)
    has_certificate = user.client_certificate or user.client_certificate_data
    user.client_key = _within(folder, user.client_key) if has_certificate else ""
    if user.token or user.token_file or user.username or has_certificate:
        user.exec = None  # as in kubectl, the plugin is the last resort
    if user.exec and os.sep in user.exec.command:
        user.exec.command = _within(folder, user.exec.command)
    return cluster, user


def _current_context(files: dict[Path, _File]) -> str:
    return next((file.current_context for file in files.values() if file.current_context), "")


def _no_server(files: dict[Path, _File]) -> KproxyError:
    context, _ = _entry(files, "context", current := _current_context(files), _Context)
    if current or context.cluster:
        problem = f"no server for the cluster {context.cluster!r}; add one, or pass --master"
    else:
        problem = "no current-context; set one with kubectl config use-context"
    return KproxyError(f"kubeconfig {os.pathsep.join(map(str, files))} has {problem}")


def _read(path: Path) -> _File:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) <= MAX_FILE_SIZE:
            document = next(read_documents(data, str(path)), None)
            return msgspec.convert(_as_go_reads(document.value) if document else {}, _File)
        problem = f"{path}: larger than {MAX_FILE_SIZE >> 20} MiB"
    except OSError as error:
        problem = f"{path}: {error.strerror}"
    except msgspec.ValidationError as error:
        problem = f"{path}: {error}"
    except KproxyError as error:
        problem = str(error)
    raise KproxyError(
        f"cannot read kubeconfig {problem}; correct the file, or name another with --kubeconfig"
    )


def _entry(files: dict[Path, _File], section: str, name: str, shape: type[T]) -> tuple[T, Path]:
    """Return the first entry of this name, and the file that has it."""
    for path, file in files.items():
        for entry in getattr(file, f"{section}s"):
            if entry.name == name:
                try:
                    return msgspec.convert(getattr(entry, section), shape), path.absolute()
                except msgspec.ValidationError as error:
                    raise KproxyError(
                        f"kubeconfig {path}: {section} {name!r}: {error}; correct that field"
                    ) from None
    if name:
        problem = f"kubeconfig {os.pathsep.join(map(str, files))} has no {section} named {name!r}"
        if shape is _Context:
            raise KproxyError(f"{problem}; add it, or change current-context")
        if shape is User:
            log.warning("%s; connecting without credentials", problem)
    return shape(), Path()


def _as_go_reads(value: Any, key: str = "") -> Any:
    """Drop nulls, and white space in base64, as Go's decoder accepts both."""
    if isinstance(value, dict):
        return {name: _as_go_reads(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_go_reads(item) for item in value if item is not None]
    return "".join(value.split()) if isinstance(value, str) and key.endswith("-data") else value


def _within(folder: Path, path: str) -> str:
    return path and str(folder / path)


def _url(server: str, cluster: Cluster, user: User) -> str:
    uses_tls = (
        cluster.certificate_authority
        or cluster.certificate_authority_data
        or cluster.insecure_skip_tls_verify
        or user.client_certificate
        or user.client_certificate_data
    )
    url = server if "://" in server else f"{'https' if uses_tls else 'http'}://{server}"
    try:
        return str(ServerUrl.parse(url))
    except ValueError:
        raise KproxyError(
            f"{server!r} is not an API server's address; "
            "give https://HOST:PORT as the kubeconfig's server or as --master"
        ) from None
