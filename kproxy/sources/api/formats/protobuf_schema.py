"""The protobuf messages of the Kubernetes API, with only the fields that kproxy reads.

The numbers are those of `generated.proto` in k8s.io/api and k8s.io/apimachinery. A message that is
the same in many objects is declared as `bytes`, by which its decoded form can be cached.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.message import DecodeError

# Each field is "NUMBER TYPE", with "[]" before the type if it is repeated.
_MESSAGES = {
    "Unknown": {"raw": "2 bytes"},
    "RawExtension": {"raw": "1 bytes"},
    "WatchEvent": {"type": "1 string", "object": "2 RawExtension"},
    "ListMeta": {"resource_version": "2 string"},
    "Status": {"message": "3 string", "details": "5 StatusDetails", "code": "6 int32"},
    "StatusDetails": {"causes": "4 []StatusCause", "retry_after_seconds": "5 int32"},
    "StatusCause": {"reason": "1 string"},
    "PartialObjectMetadata": {"metadata": "1 ObjectMeta"},
    "ObjectMeta": {
        "name": "1 string",
        "namespace": "3 string",
        "uid": "5 string",
        "resource_version": "6 string",
        "creation_timestamp": "8 bytes",
        "deletion_timestamp": "9 bytes",
        "labels": "11 []MapEntry",
        "annotations": "12 []MapEntry",
    },
    "MapEntry": {"key": "1 string", "value": "2 string"},
    "Time": {"seconds": "1 int64"},
    "Service": {"metadata": "1 ObjectMeta", "spec": "2 ServiceSpec", "status": "3 bytes"},
    "ServiceSpec": {
        "ports": "1 []bytes",
        "selector": "2 []MapEntry",
        "cluster_ip": "3 string",
        "type": "4 string",
        "external_ips": "5 []string",
        "session_affinity": "7 string",
        "load_balancer_ip": "8 string",
        "load_balancer_source_ranges": "9 []string",
        "external_name": "10 string",
        "external_traffic_policy": "11 string",
        "health_check_node_port": "12 int32",
        "session_affinity_config": "14 bytes",
        "cluster_ips": "18 []string",
        "ip_families": "19 []string",
        "allocate_load_balancer_node_ports": "20 bool",
        "internal_traffic_policy": "22 string",
    },
    "ServicePort": {
        "name": "1 string",
        "protocol": "2 string",
        "port": "3 int32",
        "target_port": "4 IntOrString",
        "node_port": "5 int32",
    },
    "IntOrString": {"is_string": "1 bool", "number": "2 int32", "text": "3 string"},
    "SessionAffinityConfig": {"client_ip": "1 ClientIPConfig"},
    "ClientIPConfig": {"timeout_seconds": "1 int32"},
    "ServiceStatus": {"load_balancer": "1 LoadBalancerStatus"},
    "LoadBalancerStatus": {"ingress": "1 []LoadBalancerIngress"},
    "LoadBalancerIngress": {"ip": "1 string", "hostname": "2 string", "ip_mode": "3 string"},
    "EndpointSlice": {
        "metadata": "1 ObjectMeta",
        "endpoints": "2 []Endpoint",
        "ports": "3 []bytes",
        "address_type": "4 string",
    },
    "Endpoint": {
        "addresses": "1 []string",
        "conditions": "2 bytes",
        "target_ref": "4 ObjectReference",
        "node_name": "6 string",
        "zone": "7 string",
        "hints": "8 bytes",
    },
    "ObjectReference": {"name": "3 string"},
    "EndpointConditions": {"ready": "1 bool", "serving": "2 bool", "terminating": "3 bool"},
    "EndpointHints": {"for_zones": "1 []Hint", "for_nodes": "2 []Hint"},
    "Hint": {"name": "1 string"},
    "EndpointPort": {"name": "1 string", "protocol": "2 string", "port": "3 int32"},
    "Node": {"metadata": "1 ObjectMeta", "spec": "2 NodeSpec", "status": "3 NodeStatus"},
    "NodeSpec": {"pod_cidr": "1 string", "taints": "5 []Taint", "pod_cidrs": "7 []string"},
    "Taint": {"key": "1 string"},
    "NodeStatus": {"addresses": "5 []NodeAddress"},
    "NodeAddress": {"type": "1 string", "address": "2 string"},
    "ServiceCIDR": {"metadata": "1 ObjectMeta", "spec": "2 ServiceCIDRSpec"},
    "ServiceCIDRSpec": {"cidrs": "1 []string"},
}


def parse(name: str, data: bytes) -> Any:
    """Parse a message of this name, or raise `DecodeError`."""
    try:
        return _classes("string")[name].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        # Go lets any bytes into a string, such as an annotation. Its JSON replaces them too.
        lenient = _classes("bytes")[name].FromString(data)
        _replace_bad_text(lenient, name)
        return _classes("string")[name].FromString(lenient.SerializeToString())


@cache
def _classes(text_type: str) -> dict[str, Any]:
    """The messages' classes by name, with their strings declared as `text_type`."""
    # In this edition a field knows whether it is present, and a string must be UTF-8.
    file = descriptor_pb2.FileDescriptorProto(
        name="kubernetes.proto", syntax="editions", edition=descriptor_pb2.EDITION_2023
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, declaration in fields.items():
            number, repeated, kind = _split(declaration)
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                scalar = text_type if kind == "string" else kind
                field.type = Field.Type.Value(f"TYPE_{scalar.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _split(declaration: str) -> tuple[int, bool, str]:
    """A field's number, whether it is repeated, and its type."""
    number, kind = declaration.split()
    return int(number), kind.startswith("[]"), kind.removeprefix("[]")


def _replace_bad_text(message: Any, name: str) -> None:
    for field, value in message.ListFields():
        _, repeated, kind = _split(_MESSAGES[name][field.name])
        if kind in _MESSAGES:
            for part in value if repeated else [value]:
                _replace_bad_text(part, kind)
        elif kind == "string" and repeated:
            value[:] = [text.decode(errors="replace").encode() for text in value]
        elif kind == "string":
            setattr(message, field.name, value.decode(errors="replace").encode())
