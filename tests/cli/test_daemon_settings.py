from pathlib import Path

from kproxy.cli.daemon_settings import settings_beside
from kproxy.config.flags import parse_flags
from kproxy.config.options import API_VERSION, KIND
from kproxy.config.settings import Mode
from kproxy.daemon.introspection import DaemonInfo


def beside(daemon_argv, *argv, directory="/etc/kproxy"):
    daemon = DaemonInfo(tuple(daemon_argv), str(directory), Mode.NFTABLES, None)
    return settings_beside(daemon, parse_flags(argv).flags)


def test_the_daemons_paths_are_relative_to_its_directory(tmp_path):
    (tmp_path / "config").write_text(
        f"apiVersion: {API_VERSION}\nkind: {KIND}\nclientConnection: {{kubeconfig: creds}}\n"
    )
    settings, warnings = beside(["--config=config", "--profiling"], directory=tmp_path)
    assert (settings.connection.kubeconfig, warnings) == (tmp_path / "creds", [])
    assert beside(["--manifests=objects"])[0].manifests == Path("/etc/kproxy/objects")


def test_the_users_flags_win():
    daemon = ["--hostname-override=a", "--masquerade-all", "--manifests=objects"]
    settings, _ = beside(daemon, "--hostname-override=b", "--kubeconfig=mine")
    assert (settings.proxy.node_name, settings.proxy.masquerade_all) == ("b", True)
    assert (settings.manifests, settings.connection.kubeconfig) == (None, Path("mine"))
