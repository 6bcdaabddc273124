import subprocess

import pytest


def test_rules_stay_in_their_namespace(netns):
    with netns.entered():
        subprocess.run(["nft", "add table ip scratch"], check=True)
    assert netns.run("nft", "list tables") == "table ip scratch\n"
    assert "scratch" not in subprocess.check_output(["nft", "list tables"], text=True)


def test_a_failed_command_reports_its_own_words(netns):
    with pytest.raises(RuntimeError, match="Cannot find device"):
        netns.ip("link set absent up")
