import json

import pytest
import yaml

from kproxy.core.objects import EndpointSlice, Key, Service
from kproxy.errors import KproxyError
from kproxy.sources.manifests import decoding, mirroring

SERVICE = """\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
  - port: 80
"""
SLICE = """\
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
- addresses: [10.244.1.5]
"""


def decode_objects(data, origin):
    return decoding.decode(data, origin).objects


def decode(text):
    return decode_objects(text.encode(), "f")


def as_list(*texts):
    return json.dumps({"items": [yaml.safe_load(t) for t in texts], "kind": "List"}, indent=1)


def test_the_api_defaults_are_applied():
    service, endpoint_slice = decode(f"{SERVICE}  type: ''\n---\n{SLICE}")
    assert (service.key, service.spec.type) == (Key("default", "web"), "ClusterIP")
    assert (service.spec.ports[0].protocol, service.spec.ports[0].target_port) == ("TCP", 80)
    assert (endpoint_slice.ports[0].name, endpoint_slice.ports[0].protocol) == ("", "TCP")


def test_other_kinds_and_other_groups_are_skipped():
    knative = "apiVersion: serving.knative.dev/v1\nkind: Service\nspec: {ports: 1}"
    text = (
        f"kind: ServiceAccount\n---\napiVersion: apps/v1\nkind: Deployment\n---\n{knative}\n---\n"
    )
    assert decode(text + SERVICE) == decode(SERVICE)
    assert decode("apiVersion: example.com/v1\nkind: AllowList\nitems: [a]") == []


def test_real_fields_that_resemble_those_read_are_not_taken_for_typos():
    more = "    appProtocol: http\n  ipFamilyPolicy: SingleStack\n  loadBalancerClass: a\n"
    assert decode(SERVICE + more) == decode(SERVICE)


def test_fields_that_a_template_left_empty_are_absent():
    text = SERVICE.replace("  name: web", "  name: web\n  labels:") + "    nodePort:\n  selector:\n"
    assert decode(text) == decode(SERVICE)


def test_lists_read_like_their_items():
    expected = decode(f"{SERVICE}---\n{SLICE}")
    assert [type(obj) for obj in expected] == [Service, EndpointSlice]
    assert decode(as_list(SERVICE, SLICE)) == expected
    assert decode(json.dumps(json.loads(as_list(SERVICE, SLICE))["items"])) == expected
    bare = {key: yaml.safe_load(SERVICE)[key] for key in ("metadata", "spec")}
    assert decode(yaml.dump({"kind": "ServiceList", "items": [bare]})) == expected[:1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_large_json_gives_the_same_objects(encoding):
    text = as_list(SERVICE + "  selector:\n", "kind: Namespace", SLICE) + " " * 2**21
    assert decode_objects(text.encode(encoding), "f") == decode(f"{SERVICE}---\n{SLICE}")


@pytest.mark.parametrize("padding", [0, 2**21], ids=["small", "large"])
@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("loadBalancerSourceRange: [10.0.0.0/8]", "unknown field; write loadBalancerSourceRanges"),
        ("healthCheckNodePort: 70000", "70000 is not a port"),
    ],
)
def test_json_of_any_size_is_checked_alike(padding, field, cause):
    text, name = as_list(SLICE, f"{SERVICE}  {field}"), field.partition(":")[0]
    line = text[: text.index(name)].count("\n") + 1
    with pytest.raises(KproxyError, match=rf"f:{line}: items\[1\].spec.{name}: {cause}"):
        decode(text + " " * padding)


def test_lists_within_lists_have_a_limit():
    with pytest.raises(KproxyError, match="f:1: nested more than 100"):
        decode("[" * 200 + "]" * 200)


def test_legacy_endpoints_become_a_slice_for_each_family():
    [endpoints] = decode("""
kind: Endpoints
metadata: {name: web}
subsets:
- addresses: [{ip: 10.0.0.1, nodeName: a}, {ip: "fd00::1"}]
  notReadyAddresses: [{ip: 10.0.0.2}]
  ports: [{port: 8080}]
""")
    v4, v6 = mirroring.mirror(endpoints)
    assert [(e.addresses[0], e.conditions.ready, e.node_name) for e in v4.endpoints] == [
        ("10.0.0.1", True, "a"),
        ("10.0.0.2", False, ""),
    ]
    assert (v6.address_type, v6.ports[0].name, v6.ports[0].port) == ("IPv6", "", 8080)
    assert v4.metadata.labels == {"kubernetes.io/service-name": "web"}


PORTS = "ports: [{port: 80}]"
INGRESS = f"spec: {{{PORTS}}}, status: {{loadBalancer: {{ingress: [%s]}}}}"


@pytest.mark.parametrize(
    ("kind", "fields", "wrong"),
    [
        ("Service", "metadata: {}", "metadata.name"),
        *(
            ("Service", f"spec: {{{PORTS}, {name}: {value}}}", f"spec.{name}")
            for name, value in [
                ("type", "nodePort"),
                ("internalTrafficPolicy", "local"),
                ("externalTrafficPolicy", "local"),
                ("sessionAffinity", "ClientIp"),
                ("clusterIPs", "[a]"),
                ("clusterIP", "10.0.0.1, clusterIPs: [10.0.0.2]"),
                ("externalIPs", "[a]"),
                ("loadBalancerSourceRanges", "[10.0.0.0/33]"),
            ]
        ),
        ("Service", "spec: {ports: [{port: 1, nodePort: 65536}]}", "spec.ports[0].nodePort"),
        ("Service", "spec: {ports: [{port: 1, targetPort: -1}]}", "spec.ports[0].targetPort"),
        ("Service", INGRESS % "{ip: a}", "status.loadBalancer.ingress[0].ip:"),
        ("Service", INGRESS % "{ipMode: vip}", "status.loadBalancer.ingress[0].ipMode"),
        ("EndpointSlice", "addressType: IPv4, ports: [{port: 65536}]", "ports[0].port"),
        ("EndpointSlice", "addressType: IPv4, endpoints: [{}]", "endpoints[0].addresses"),
        ("EndpointSlice", "addressType: IPv4, endpoints: [{addresses: [a]}]", "endpoints[0].add"),
        ("Endpoints", "subsets: [{ports: [{protocol: tcp}]}]", "subsets[0].ports[0].protocol"),
        ("Endpoints", "subsets: [{addresses: [{ip: a}]}]", "subsets[0].addresses[0].ip"),
        ("Node", "spec: {podCIDR: a}", "spec.podCIDR:"),
        ("Node", "spec: {podCIDRs: [a]}", "spec.podCIDRs[0]"),
        ("ServiceCIDR", "spec: {cidrs: [a]}", "spec.cidrs[0]"),
    ],
)
def test_every_field_that_is_read_is_validated(kind, fields, wrong):
    with pytest.raises(KproxyError) as error:
        decode(f"{{kind: {kind}, metadata: {{name: a}}, {fields}}}")
    assert str(error.value).startswith(f"f:1: {wrong}")


def test_values_that_an_old_cluster_could_store_get_through():
    [service] = decode(f"""{SERVICE}
  loadBalancerSourceRanges: [" 10.0.0.5/8 ", "fd00::/8"]
  externalIPs: [192.0.2.1, 192.0.2.1]
status: {{loadBalancer: {{ingress: [{{ip: 192.0.2.010}}, {{ip: "fd00::192.0.2.1"}}]}}}}
""")
    assert [i.ip for i in service.status.load_balancer.ingress] == [
        "192.0.2.010",
        "fd00::192.0.2.1",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("port: 80\n", "port: '80'\n", "8: spec.ports[0].port: expected a whole number, got text"),
        ("port: 80\n", "port: true\n", "8: spec.ports[0].port: expected a whole number, got true"),
        ("- port: 80\n", "- 80\n", "8: spec.ports[0]: expected a mapping, got a whole number"),
        ("- port: 80\n", "  port: 80\n", "7: spec.ports: expected a list, got a mapping"),
        ("port: 80\n", "port: 70000\n", "8: spec.ports[0].port: 70000 is not a port"),
        ("port: 80\n", "name: a\n", "8: spec.ports[0].port: is required"),
        ("  - port: 80\n", "", "7: spec.ports: is required"),
        ("- port: 80\n", "- port: 80\n  - port: 81\n", "9: spec.ports[1].name: each port needs"),
        ("80\n", "80\n    protocol: tcp\n", "9: spec.ports[0].protocol: 'tcp' is not one of TCP,"),
        ("0.10", "0.300", "6: spec.clusterIP: '10.96.0.300' is not an IP address"),
        ("clusterIP", "clusterIp", "6: spec.clusterIp: unknown field; write clusterIP"),
        ("  ports:\n", "  externalTraficPolicy: Local\n  ports:\n", "7: spec.externalTraficP"),
        ("endpoints:", "endpoint:", "15: endpoint: unknown field; write endpoints"),
        ("  ports:\n", "  selector:\n    v: 1\n  ports:\n", "8: spec.selector.v: expected text"),
        ("apiVersion: v1", "apiVersion: core/v1", "1: apiVersion: write v1, not 'core/v1'"),
        ("k8s.io/v1", "k8.io/v1", "10: apiVersion: write discovery.k8s.io/v1, not"),
        ("name: web\n", "name: no\n", "4: metadata.name: expected text, got true or false; put"),
        ("name: web\n", 'name: "a\\nb"\n', "4: metadata.name: 'a\\nb' is not a valid name"),
        ("name: web\n", "name: web\n  namespace: a.b\n", "5: metadata.namespace: 'a.b' is not a"),
        ("kind: Service", "kind: service", "2: kind: write Service, not 'service'"),
        ("kind: Service", "kind: Servcie", "2: kind: write Service, not 'Servcie'"),
        ("kind: Service", "", "1: kind: is required"),
        ("10.244.1.5", "'fd00::1'", "16: endpoints[0].addresses[0]: 'fd00::1' is not an IPv4"),
        ("addressType: IPv4", "", "10: addressType: '' is not one of IPv4, IPv6"),
        (SERVICE, "kind: list\nitems: [a]\n", "1: kind: write List, not 'list'"),
        (SERVICE, "Error from server\n", "1: expected a Kubernetes object, got 'Error from"),
    ],
)
def test_a_wrong_value_gets_file_line_field_and_cause(old, new, message):
    with pytest.raises(KproxyError) as error:
        decode(f"{SERVICE}---\n{SLICE}".replace(old, new))
    assert str(error.value).startswith(f"f:{message}")
