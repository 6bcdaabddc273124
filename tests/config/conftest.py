import json

import pytest

from kproxy.config.flags import parse_flags
from kproxy.config.load import load
from kproxy.config.options import API_VERSION, KIND


@pytest.fixture
def config_file(tmp_path):
    """Writes a config file from YAML text, which starts on line 3, or from a dict, as JSON."""

    def write(body):
        path = tmp_path / "config.conf"
        if isinstance(body, dict):
            path.write_text(json.dumps({"apiVersion": API_VERSION, "kind": KIND} | body))
        else:
            path.write_text(f"apiVersion: {API_VERSION}\nkind: {KIND}\n{body}\n")
        return path

    return write


@pytest.fixture
def configure(config_file):
    def configure(*argv, file=None):
        config = [] if file is None else [f"--config={config_file(file)}"]
        return load(parse_flags([*config, *argv]).flags)

    return configure
