import json

import pytest

from kproxy import documents
from kproxy.documents import read_documents
from kproxy.errors import KproxyError

YAML = "# héllo\nkind: Service\nspec:\n  ports:\n  - port: 80\n  - name: dns\n    port: 53\n"
VALUE = {"kind": "Service", "spec": {"ports": [{"port": 80}, {"name": "dns", "port": 53}]}}


def read(text):
    return list(read_documents(text if isinstance(text, bytes) else text.encode(), "f"))


def values(text):
    return [document.value for document in read(text)]


@pytest.mark.parametrize("text", [YAML, json.dumps(VALUE, indent="\t")], ids=["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(text, encoding, newline):
    assert values(text.replace("\n", newline).encode(encoding)) == [VALUE]


def test_empty_documents_are_skipped():
    assert values("---\n# Source: a\n---\n---\na: 1\n...\n---\n\ufeffb: 2\n---\n") == [
        {"a": 1},
        {"b": 2},
    ]
    assert values("") == []


@pytest.mark.parametrize("between", ["", "\n", ",", "\n---\n", " # one\n...\n---\n"])
def test_json_values_may_follow_one_another(between):
    assert values('{"a": 1}' + between + '{"b": 2}') == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("yes", True),
        ("N", False),
        ("None", "None"),
        ("~", None),
        ("010", 8),
        ("0x1F", 31),
        ("1_000", 1000),
        ("1.5", 1.5),
        ("1e3", 1000),
        ("1e999", "1e999"),
        ("'80'", "80"),
        ("!!str 80", "80"),
        ("10.0.0.1", "10.0.0.1"),
        ("2001:1:2:3:4:5:6:7", "2001:1:2:3:4:5:6:7"),
        ("2024-01-02T03:04:05Z", "2024-01-02T03:04:05Z"),
        ("{80: a, true: b}", {"80": "a", "true": "b"}),
    ],
)
def test_scalars_have_the_types_that_kubernetes_gives_them(text, value):
    assert repr(values(f"a: {text}")) == repr([{"a": value}])


@pytest.mark.parametrize("padding", [0, 2**21], ids=["small", "large"])
@pytest.mark.parametrize("text", ['{"a": b}', '{"a": "b",}', '{"a": # why\n"b"}', '"a": "b"'])
def test_yaml_may_start_like_json(text, padding):
    assert values(text + "\n" * padding) == [{"a": "b"}]


def test_anchors_and_merges_are_expanded():
    [value] = values("a: &a {p: 1, q: 1}\nb: &b {p: 2, r: 2}\nc: {<<: [*a, *b], q: 3}\nd: *a")
    assert value["c"] == {"p": 1, "q": 3, "r": 2}
    assert value["d"] == value["a"]


def test_a_yaml_field_knows_its_line():
    _, document = read("a: 1\n---\n" + YAML)
    assert document.line([]) == 4
    assert document.line(["spec", "ports"]) == 6
    assert document.line(["spec", "ports", 1, "port"]) == 9
    assert document.line(["spec", "ports", 1, "absent", 0]) == 8


def test_a_json_field_knows_its_line():
    _, document = read('{"a": 1}\n' + json.dumps(VALUE, indent=2))
    assert document.line([]) == 2
    assert document.line(["spec", "ports", 1, "port"]) == 11
    assert document.line(["spec", "ports", 1, "absent", 0]) == 9
    assert document.line(["kind", "absent"]) == 3


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: [1\nc: 2\n", "f:3: invalid YAML: .* starts on line 2"),
        ("a:\n\tb: 1\n", "f:2: invalid YAML: indented with a tab"),
        ("a:\xa01\nb: 2\n", "f:2: invalid YAML: .*no-break spaces"),
        ("a: 1\nb: \0\n", "f:2: invalid YAML: .*characters"),
        (b"a: 1\nb: \xe9\n", "f:2: not UTF-8 text"),
        ('{"a": 1,\n"b": "c', "f:2: invalid JSON: Unterminated string"),
        ('{"a": 1}\n{"b": 2}\n{"c": 3\n"d": 4}', "f:4: invalid YAML: .* starts on line 3"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 2000}]", "f:2: aliases repeat more than"),
        ("a: 1\nb: {{ .Values.b }}\n", "f:2: .*unrendered template"),
        ("kind: A\nkind: B\n", "f:2: a second kind"),
        ("a: &a [*a]", r"f:1: \*a names no anchor"),
        ("a: {<<: 1}", "f:1: << takes a mapping"),
        (LAUGHS, r"f:\d+: aliases repeat more than 1,000,000 values"),
        ("- " * 100_000, "f:1: nested more than 100"),
        ("[" * 100_000, "f:1: .*nest"),
        ('{"a":' * 100_000, "f:1: nested more than 100"),
        ('{"a":' * 101 + "1" + "}" * 101, "f:1: nested more than 100"),
        (f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a{']' * 60}", "f:2: nested more than 100"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_with_line_and_cause(text, message):
    with pytest.raises(KproxyError, match=message):
        values(text)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_YAML_BYTES"])
def test_a_file_past_a_size_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 1 << 20)
    with pytest.raises(KproxyError, match="than 1 MiB"):
        read("#" * (1 << 20) + "\n")
