"""The one table of options. Flags, the config file, --help and /configz all come from it."""

from typing import Any, NamedTuple

from kproxy.config import types
from kproxy.config.settings import IPVS, EndpointHealthMode, IptablesFlavor, Mode
from kproxy.config.types import BOOL, COUNT, DURATION, PATH, PERIOD, TEXT, ValueType
from kproxy.core.plan import Algorithm
from kproxy.core.proxy_config import DetectLocalMode

API_VERSION = "kubeproxy.config.k8s.io/v1alpha1"
KIND = "KubeProxyConfiguration"
# The feature gates that have an effect.
EXTERNAL_IPS_GATE = "AllowServiceExternalIPs"
LOCALHOST_GATE = "KubeProxyNFTablesLocalhostNodePorts"
WATCH_LIST_GATE = "WatchListClient"


class Option(NamedTuple):
    """One setting: its flag, its field in the config file, or both."""

    # The flag's name without dashes. It is empty for a field that has no flag.
    flag: str
    # The dotted path in the config file, where "{mode}" is the section of the mode in use.
    # Empty for a flag that has no field.
    field: str
    type: ValueType
    # The default, as the config file would hold it.
    default: Any
    # What it does or, for an option with no effect, why it has none.
    help: str
    short: str = ""
    # Whether 0 in the file means 0. Otherwise it stands for the default, as null always does.
    keeps_zero: bool = False
    # Whether the flag overrides the file. Most flags are ignored when --config is given.
    beats_file: bool = False

    @property
    def key(self) -> str:
        return self.field or f"--{self.flag}"

    @property
    def per_mode(self) -> bool:
        return self.field.startswith("{mode}.")


_MODE = types.choice([*Mode, IPVS])
_BIT = types.integer(0, 31)

# fmt: off
COMMON = (
    Option("config", "", PATH, "",
           f"a {KIND} file; flags that have a field in it are then ignored, "
           "except --hostname-override, --fast-path and the logging flags"),
    Option("kubeconfig", "clientConnection.kubeconfig", PATH, "",
           "how to reach the API server (default: $KUBECONFIG, then the pod's service account)"),
    Option("master", "", TEXT._replace(placeholder="URL"), "",
           "the API server's address, in place of the kubeconfig's"),
    Option("manifests", "", PATH, "",
           "follow the objects in a YAML or JSON file, or a folder of them, in place of a cluster"),
    Option("hostname-override", "hostnameOverride", types.NODE_NAME, "",
           "this Node's name (default: the hostname)", beats_file=True),
    Option("proxy-mode", "mode", _MODE, "",
           "how to program the kernel (default, and for ipvs: nftables where it works)"),
    Option("cluster-cidr", "clusterCIDR", types.CIDR_PAIR, "",
           "the pods' address range, or one for each IP family"),
    Option("nodeport-addresses", "nodePortAddresses", types.NODE_PORT_ADDRESSES, [],
           "NodePorts answer on the node's addresses in these ranges, and on its \"primary\" ones, "
           "\"localhost\" or \"all\" "
           "(default: primary with --proxy-mode=nftables, otherwise all)"),
    Option("dry-run", "", BOOL, False, "print what each sync would change, and change nothing"),
    Option("service-metrics", "", BOOL, False, "export traffic metrics for each Service"),
    Option("fast-path", "fastPath", BOOL, False,
           "send long Service connections through a flowtable, past every firewall rule",
           beats_file=True),
    Option("default-algorithm", "", types.choice(Algorithm), "",
           "how Services with no kproxy/algorithm annotation pick an endpoint (default: random)"),
    Option("endpoint-health", "", types.choice(EndpointHealthMode), "retry",
           "what to do about endpoints that are ready but fail connections"),
    Option("v", "logging.verbosity", COUNT, 0,
           "log verbosity; 2 or more adds debug lines", short="v", beats_file=True),
    Option("logging-format", "logging.format", types.choice(["text", "json"]), "text",
           "how log lines are written", beats_file=True),
)

ACTIONS = (
    Option("cleanup", "", BOOL, False, "remove the rules of every mode"),
    Option("after-kube-proxy", "", BOOL, False,
           "with --cleanup: first wait until kproxy has stopped and kube-proxy has synced"),
    Option("init-only", "", BOOL, False, "set the sysctls, the one step that needs full root"),
    Option("write-config-to", "", PATH, "", f"write these settings as a {KIND} file"),
    Option("discover-to", "", PATH, "",
           "write these settings to config.conf in this folder, adding the API server's address "
           "and the pod network as kubelet and kubeadm know them"),
    Option("version", "", types.VERSION, "false", "print the version"),
    Option("help", "", BOOL, False, "print this help", short="h"),
)

TRAFFIC = (
    Option("detect-local-mode", "detectLocalMode", types.choice(DetectLocalMode), "ClusterCIDR",
           "how traffic from pods is told from the rest"),
    Option("pod-bridge-interface", "detectLocal.bridgeInterface", types.interface_name(15), "",
           "the pods' bridge, for BridgeInterface"),
    # The kernel's 15 characters must leave room for a wildcard.
    Option("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix",
           types.interface_name(14), "",
           "how the names of the pods' interfaces start, for InterfaceNamePrefix"),
    Option("bind-address", "bindAddress", types.IP, "0.0.0.0",
           "replaces the Node's primary IP, unless it is a wildcard; nothing binds to it"),
    Option("masquerade-all", "{mode}.masqueradeAll", BOOL, False,
           "masquerade all traffic to cluster IPs"),
    Option("iptables-masquerade-bit", "iptables.masqueradeBit", _BIT, 14,
           "the packet mark bit that asks for masquerading; not with --proxy-mode=nftables",
           keeps_zero=True),
    Option("", "nftables.masqueradeBit", _BIT, 14, "the same for mode nftables", keeps_zero=True),
    Option("iptables-localhost-nodeports", "iptables.localhostNodePorts", BOOL, True,
           "NodePorts answer on 127.0.0.1; with --proxy-mode=nftables, only if this flag is given",
           keeps_zero=True),
    Option("feature-gates", "featureGates", types.GATES, {},
           f"{EXTERNAL_IPS_GATE}=false ignores Services' externalIPs; {LOCALHOST_GATE} turns "
           "NodePorts on localhost on or off with --proxy-mode=nftables; "
           f"{WATCH_LIST_GATE}=true asks for streaming lists; others have no effect"),
    Option("iptables-flavor", "", types.choice(["auto", *IptablesFlavor]), "auto",
           "which iptables this node uses"),
    Option("iptables-sync-period", "{mode}.syncPeriod", PERIOD, "30s",
           "how often the rules are checked, in either mode"),
    Option("iptables-min-sync-period", "{mode}.minSyncPeriod", DURATION, "0s",
           "the least time between syncs, in either mode; at 0s they pace themselves"),
)

PROCESS = (
    Option("healthz-bind-address", "healthzBindAddress", types.ADDRESS, "0.0.0.0:10256",
           "where health checks are served; empty turns them off"),
    Option("metrics-bind-address", "metricsBindAddress", types.ADDRESS, "127.0.0.1:10249",
           "where metrics are served; empty turns them off"),
    Option("bind-address-hard-fail", "bindAddressHardFail", BOOL, False,
           "exit if either address is taken, where the default is to keep trying"),
    Option("kube-api-qps", "clientConnection.qps", types.RATE, 5,
           "requests a second to the API server"),
    Option("kube-api-burst", "clientConnection.burst", COUNT, 10,
           "requests that may go to the API server at once"),
    Option("kube-api-content-type", "clientConnection.contentType", TEXT,
           "application/vnd.kubernetes.protobuf",
           "the format to ask the API server for; the other is application/json"),
    Option("", "clientConnection.acceptContentTypes", TEXT, "",
           "formats to ask for in place of contentType, in order, with commas between"),
    Option("oom-score-adj", "oomScoreAdj", types.integer(-1000, 1000), -999,
           "this process's OOM score adjustment", keeps_zero=True),
)

CONNTRACK = (
    Option("conntrack-max-per-core", "conntrack.maxPerCore", COUNT, 32768,
           "tracked connections to allow for each CPU", keeps_zero=True),
    Option("conntrack-min", "conntrack.min", COUNT, 131072,
           "tracked connections to allow however few the CPUs", keeps_zero=True),
    Option("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", DURATION,
           "24h0m0s", "how long an idle TCP connection is remembered", keeps_zero=True),
    Option("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", DURATION,
           "1h0m0s", "the same in CLOSE_WAIT", keeps_zero=True),
    Option("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal", BOOL, False,
           "keep tracking TCP packets that fall outside the window"),
    Option("conntrack-udp-timeout", "conntrack.udpTimeout", DURATION, "0s",
           "how long an unanswered UDP flow is remembered"),
    Option("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout", DURATION, "0s",
           "how long an answered UDP flow is remembered"),
)

IPVS_MODE = (
    Option("ipvs-scheduler", "ipvs.scheduler", TEXT, "",
           "stands for the default algorithm (default: rr, which is round-robin)"),
    Option("ipvs-strict-arp", "ipvs.strictARP", BOOL, False,
           "each interface answers and sends ARP only for its own addresses"),
    Option("ipvs-sync-period", "ipvs.syncPeriod", DURATION, "0s",
           "in place of --iptables-sync-period; 0s means 30s"),
    Option("ipvs-min-sync-period", "ipvs.minSyncPeriod", DURATION, "0s",
           "in place of --iptables-min-sync-period"),
    Option("ipvs-exclude-cidrs", "ipvs.excludeCIDRs", types.CIDRS, [],
           "IPVS virtual servers in these ranges are never removed, in any mode"),
)

# kube-proxy has deprecated these and leaves them out of its help.
HIDDEN = (
    Option("healthz-port", "", types.PORT, 10256, "the port for a bare --healthz-bind-address"),
    Option("metrics-port", "", types.PORT, 10249, "the port for a bare --metrics-bind-address"),
)

_NO_WINDOWS = "kproxy runs only on Linux"
_ONE_STREAM = "every log line goes to stderr at once"
_UNUSED = "nothing uses it"

WITHOUT_EFFECT = (
    Option("boot-id-file", "", TEXT, "/proc/sys/kernel/random/boot_id", _UNUSED),
    Option("machine-id-file", "", TEXT, "/etc/machine-id,/var/lib/dbus/machine-id", _UNUSED),
    Option("", "portRange", TEXT, "", _UNUSED),
    Option("config-sync-period", "configSyncPeriod", PERIOD, "15m0s",
           "kproxy keeps no cache that needs replaying"),
    Option("profiling", "enableProfiling", BOOL, False, "kproxy has no Go profiling pages"),
    Option("show-hidden-metrics-for-version", "showHiddenMetricsForVersion", TEXT, "",
           "kproxy hides no metrics"),
    Option("vmodule", "logging.vmodule", types.VMODULE, [],
           "one verbosity covers all of kproxy", beats_file=True),
    Option("log-flush-frequency", "logging.flushFrequency", types.DURATION_OR_NANOSECONDS, "5s",
           _ONE_STREAM, beats_file=True),
    Option("log-json-info-buffer-size", "logging.options.json.infoBufferSize", types.QUANTITY, "0",
           _ONE_STREAM, beats_file=True),
    Option("log-json-split-stream", "logging.options.json.splitStream", BOOL, False,
           _ONE_STREAM, beats_file=True),
    Option("log-text-info-buffer-size", "logging.options.text.infoBufferSize", types.QUANTITY, "0",
           _ONE_STREAM, beats_file=True),
    Option("log-text-split-stream", "logging.options.text.splitStream", BOOL, False,
           _ONE_STREAM, beats_file=True),
    Option("ipvs-tcp-timeout", "ipvs.tcpTimeout", DURATION, "0s",
           "conntrack.tcpEstablishedTimeout says how long an idle TCP connection lasts"),
    Option("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout", DURATION, "0s",
           "conntrack.tcpCloseWaitTimeout says how long a half-closed connection lasts"),
    Option("ipvs-udp-timeout", "ipvs.udpTimeout", DURATION, "0s",
           "conntrack.udpTimeout and udpStreamTimeout say how long a UDP flow lasts"),
    Option("", "windowsRunAsService", BOOL, False, _NO_WINDOWS),
    Option("", "winkernel.enableDSR", BOOL, False, _NO_WINDOWS),
    Option("", "winkernel.forwardHealthCheckVip", BOOL, False, _NO_WINDOWS),
    Option("", "winkernel.networkName", TEXT, "", _NO_WINDOWS),
    Option("", "winkernel.rootHnsEndpointName", TEXT, "", _NO_WINDOWS),
    Option("", "winkernel.sourceVip", TEXT, "", _NO_WINDOWS),
)
# fmt: on

OPTIONS = (*COMMON, *ACTIONS, *TRAFFIC, *PROCESS, *CONNTRACK, *IPVS_MODE, *HIDDEN, *WITHOUT_EFFECT)
