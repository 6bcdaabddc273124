import subprocess
import sys

import pytest


@pytest.fixture
def kproxy(cluster):
    """Runs a command as in node-a's pod: in its namespace, with no flags."""

    def run(*argv, host=cluster.proxy.node, **options):
        with host.entered():
            command = [sys.executable, "-m", "kproxy", *map(str, argv)]
            env = cluster.proxy.env
            return subprocess.run(command, capture_output=True, text=True, env=env, **options)

    return run
