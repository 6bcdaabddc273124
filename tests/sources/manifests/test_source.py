import asyncio
import io
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from hack.testbed.wait import until
from kproxy.core.objects import KINDS
from kproxy.errors import KproxyError
from kproxy.sources.manifests import source
from kproxy.sources.manifests.source import ManifestSource


def service(name, port=80):
    return f"---\nkind: Service\nmetadata: {{name: {name}}}\nspec: {{ports: [{{port: {port}}}]}}\n"


def load(*paths):
    return source.read_manifests(paths)


class Recorder:
    def __init__(self):
        self.events = []

    def update(self, obj):
        self.events.append(f"{obj.metadata.name}:{obj.spec.ports[0].port}")

    def delete(self, kind, key):
        self.events.append(f"-{key.name}")

    def listed(self, kind):
        if kind is KINDS[-1]:
            self.events.append("listed")

    def expect(self, *events):
        until(lambda: len(self.events) >= len(events), "the source")
        assert tuple(self.events) == events
        self.events.clear()


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(source, "POLL_SECONDS", 0.02)


@contextmanager
def following(path):
    sink, loop = Recorder(), asyncio.new_event_loop()
    task = loop.create_task(ManifestSource([path]).follow(sink))

    def run():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield sink
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


def test_a_folder_is_read_in_order_without_hidden_or_foreign_files(tmp_path):
    (tmp_path / "z").mkdir()
    (tmp_path / "z/loop").symlink_to(tmp_path)
    (tmp_path / "a.yaml").write_text(service("web", 1) + service("db"))
    (tmp_path / "z/b.YML").write_text(service("web", 2))
    for ignored in (".a.yaml", "a.yaml~", "README.md"):
        (tmp_path / ignored).write_text("[")
    assert [(o.key.name, o.spec.ports[0].port) for o in load(tmp_path)] == [("web", 2), ("db", 80)]


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(service("web").encode())))
    with following(Path("-")) as sink:
        sink.expect("web:80", "listed")


def test_slices_take_the_place_of_legacy_endpoints(tmp_path):
    (tmp_path / "a.yaml").write_text("""
{kind: Endpoints, metadata: {name: web}, subsets: [{addresses: [{ip: 10.0.0.1}]}]}
---
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
""")
    assert [obj.key.name for obj in load(tmp_path)] == ["web-1"]


def test_later_endpoints_replace_all_of_the_earlier(tmp_path):
    def endpoints(*ips):
        subsets = ", ".join(f"{{addresses: [{{ip: {ip}}}]}}" for ip in ips)
        return f"kind: Endpoints\nmetadata: {{name: web}}\nsubsets: [{subsets}]\n"

    (tmp_path / "a.yaml").write_text(endpoints("10.0.0.1", "10.0.0.2"))
    (tmp_path / "b.yaml").write_text(endpoints("10.0.0.9"))
    (tmp_path / "kustomization.yaml").write_text("resources: [a.yaml, b.yaml]")
    assert [e.addresses for each in load(tmp_path) for e in each.endpoints] == [("10.0.0.9",)]


def test_a_missing_path_needs_the_user(tmp_path):
    with pytest.raises(KproxyError, match=r"cannot read .*absent: No such file"):
        asyncio.run(ManifestSource([tmp_path / "absent"]).follow(Recorder()))


def test_only_differences_are_delivered(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text(service("web") + service("db"))
    with following(tmp_path) as sink:
        sink.expect("web:80", "db:80", "listed")
        file.write_text(service("web", 81) + service("db"))
        sink.expect("web:81")
        (tmp_path / ".new").write_text(service("db"))
        (tmp_path / ".new").replace(file)
        sink.expect("-web")
        file.rename(tmp_path / "b.yaml")
        (tmp_path / "c.yaml").write_text(service("dns"))
        sink.expect("dns:80")
        (tmp_path / "b.yaml").unlink()
        sink.expect("-db")


@pytest.mark.parametrize("name", ["", "a.yaml"], ids=["folder", "file"])
def test_a_config_map_volume_is_followed(tmp_path, name):
    for port in (80, 81):
        (tmp_path / f"..{port}").mkdir()
        (tmp_path / f"..{port}/a.yaml").write_text(service("web", port))
    (tmp_path / "..data").symlink_to("..80")
    (tmp_path / "a.yaml").symlink_to("..data/a.yaml")
    with following(tmp_path / name) as sink:
        sink.expect("web:80", "listed")
        (tmp_path / "..data_tmp").symlink_to("..81")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        sink.expect("web:81")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(service("web")[:-5], "a.yaml:5: invalid YAML"), ("", "a.yaml: empty"), (None, "No such")],
    ids=["cut short", "empty", "missing"],
)
def test_a_broken_file_keeps_its_last_good_state(tmp_path, caplog, content, cause):
    file = tmp_path / "a.yaml"
    file.write_text(service("web"))
    with following(file) as sink:
        sink.expect("web:80", "listed")
        file.unlink() if content is None else file.write_text(content)
        until(lambda: cause in caplog.text, "the source")
        file.write_text(service("web") + service("db"))
        sink.expect("db:80")
    assert caplog.text.count(cause) == 1


def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    file, read = tmp_path / "a.yaml", source.files.read
    file.write_text(service("web"))

    def read_during_a_write(path):
        monkeypatch.setattr(source.files, "read", read)
        data = read(path)
        file.write_text(service("web") + service("db"))
        return data

    monkeypatch.setattr(source.files, "read", read_during_a_write)
    with following(file) as sink:
        sink.expect("web:80", "db:80", "listed")


def test_nothing_is_listed_until_a_file_broken_at_the_start_is_mended(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text(service("web"))
    (tmp_path / "b.yaml").write_text(service("db", 0))
    with following(tmp_path) as sink:
        until(lambda: "b.yaml:4: spec.ports[0].port: 0 is not a port" in caplog.text, "the source")
        (tmp_path / "b.yaml").write_text(service("db"))
        sink.expect("web:80", "db:80", "listed")
