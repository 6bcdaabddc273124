"""Every setting that has an effect, validated and with its default applied."""

import enum
from pathlib import Path

from msgspec import Struct

from kproxy.core.net import Address, Cidr
from kproxy.core.proxy_config import ProxyConfig


class Mode(enum.StrEnum):
    """A back end."""

    NFTABLES = "nftables"
    IPTABLES = "iptables"


# kube-proxy's third mode is accepted. kproxy then chooses a back end as if no mode were set.
IPVS = "ipvs"


class IptablesFlavor(enum.StrEnum):
    """The kernel interface that iptables uses."""

    NFT = "nft"
    LEGACY = "legacy"


class EndpointHealthMode(enum.StrEnum):
    """What to do about endpoints that are ready but fail."""

    OFF = "off"
    OBSERVE = "observe"
    RETRY = "retry"
    EJECT = "eject"

    @property
    def retries(self) -> bool:
        return self in (EndpointHealthMode.RETRY, EndpointHealthMode.EJECT)


class ClientConnection(Struct, frozen=True, kw_only=True):
    """Where the API server is, and how to ask it."""

    # With neither `kubeconfig` nor `master`, $KUBECONFIG is used, and then the pod's service
    # account.
    kubeconfig: Path | None = None
    master: str = ""
    # The context to use in place of the kubeconfig's current one.
    context: str = ""
    qps: float = 5
    burst: int = 10
    content_type: str = "application/vnd.kubernetes.protobuf"
    # Media types to accept in place of `content_type`, separated by commas.
    accept_content_types: str = ""
    # Whether to ask for streaming lists.
    watch_list: bool = False


class Conntrack(Struct, frozen=True, kw_only=True):
    """The conntrack sysctls. Zero or False leaves one alone. Times are in seconds."""

    max_per_core: int = 32768
    min: int = 131072
    tcp_established_timeout: float = 86400
    tcp_close_wait_timeout: float = 3600
    tcp_be_liberal: bool = False
    udp_timeout: float = 0
    udp_stream_timeout: float = 0


class Ipvs(Struct, frozen=True, kw_only=True):
    """The settings of kube-proxy's `ipvs` section that apply, besides the scheduler and periods."""

    # Whether the configured mode is ipvs.
    is_mode: bool = False
    # Virtual servers in these ranges are never removed.
    exclude_cidrs: tuple[Cidr, ...] = ()
    strict_arp: bool = False


class Logging(Struct, frozen=True, kw_only=True):
    """How much is logged, and in which format."""

    verbosity: int = 0
    json: bool = False


class Settings(Struct, frozen=True, kw_only=True):
    """All that the daemon is configured with."""

    # None leaves the choice to kproxy.
    mode: Mode | None = None
    iptables_flavor: IptablesFlavor | None = None
    proxy: ProxyConfig
    connection: ClientConnection = ClientConnection()
    # Read objects from here in place of a cluster.
    manifests: Path | None = None
    # The process exits when this file changes, as kube-proxy does.
    config_file: Path | None = None
    sync_period: float = 30
    min_sync_period: float = 0
    # None turns a server off.
    healthz_address: Address | None = Address(bytes(4), 10256)
    metrics_address: Address | None = Address(bytes((127, 0, 0, 1)), 10249)
    bind_address_hard_fail: bool = False
    conntrack: Conntrack = Conntrack()
    ipvs: Ipvs = Ipvs()
    endpoint_health: EndpointHealthMode = EndpointHealthMode.RETRY
    oom_score_adj: int = -999
    logging: Logging = Logging()
    # The JSON body of /configz.
    configz: bytes = b"{}"
