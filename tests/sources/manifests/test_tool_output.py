"""What helm and kubectl print around manifests. tests/deploy/packaging has the real helm."""

import json

import pytest

from kproxy.errors import KproxyError
from kproxy.sources.manifests import decoding

WEB = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "web"},
    "spec": {"ports": [{"port": 80}]},
}
DB = WEB | {"metadata": {"name": "db"}}
YAML = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {ports: [{port: 80}]}\n"
PULLED = "Pulled: registry.example/charts/shop:1.2.3\nDigest: sha256:8e39\n"
RELEASE = "NAME: shop\nLAST DEPLOYED: Sat Dec 26 09:56:08 2026\nUSER-SUPPLIED VALUES:\nkind: x\n"


def decode_objects(data, origin):
    return decoding.decode(data, origin).objects


def events(*pairs):
    return "\n".join(json.dumps({"type": kind, "object": obj}) for kind, obj in pairs)


@pytest.mark.parametrize("saved", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-16")])
@pytest.mark.parametrize(
    "text",
    [
        f"{PULLED}---\n{YAML}",
        f"---\n{YAML}{PULLED}---\n",
        f"Saving 1 charts\nDownloading a from repo b\n{PULLED}Deleting outdated charts\n{YAML}",
        f"{PULLED}{RELEASE}HOOKS:\nMANIFEST:\n---\n{YAML}\nNOTES:\n1. Run: this: {{\n",
        f'Release "shop" has been upgraded. Happy Helming!\n{RELEASE}MANIFEST:\n---\n{YAML}',
        json.dumps({"name": "shop", "manifest": f"---\n{YAML}"}),
        f"Warning: v1 Endpoints is deprecated in v1.33+\n{json.dumps(WEB)}",
        events(("ADDED", DB), ("MODIFIED", WEB), ("DELETED", DB)),
        json.dumps({"kind": "ResourceList", "items": [WEB]}),
        f"==== START logs for container a of pod b/c ====\n{{\n"
        f"==== END logs for container a of pod b/c ====\n{json.dumps(WEB)}",
    ],
)
def test_it_reads_as_the_manifest_alone(text, saved):
    assert decode_objects(saved(text), "-") == decode_objects(YAML.encode(), "-")


def test_an_error_still_names_its_line():
    text = f"{PULLED}{RELEASE}MANIFEST:\n---\n{YAML.replace('80', '0')}"
    with pytest.raises(KproxyError, match=r"^out:12: spec.ports\[0\].port"):
        decode_objects(text.encode(), "out")


def test_a_table_is_refused_with_advice():
    with pytest.raises(KproxyError, match="give kubectl -o yaml"):
        decode_objects(b"NAME   TYPE        CLUSTER-IP\nweb    ClusterIP   10.96.0.1\n", "-")


def test_a_message_ends_at_a_bare_carriage_return():
    [service] = decode_objects(f"{PULLED}---\n{YAML}".replace("\n", "\r").encode(), "-")
    assert service.key.name == "web"
