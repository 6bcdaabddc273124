import json
import subprocess
import sys
import threading
from contextlib import suppress
from socket import AF_INET, SHUT_RDWR, SOCK_DGRAM

import pytest

from hack.testbed import objects
from kproxy import logs
from kproxy.cli.main import main
from kproxy.diagnosis import path_checks, probes
from kproxy.diagnosis.tracing import capture


@pytest.fixture
def kproxy(cluster):
    """Runs a command as in node-a's pod: in its namespace, with no flags."""

    def run(*argv, host=cluster.proxy.node, **options):
        with host.entered():
            command = [sys.executable, "-m", "kproxy", *map(str, argv)]
            env = cluster.proxy.env
            return subprocess.run(command, capture_output=True, text=True, env=env, **options)

    return run


@pytest.fixture
def call(cluster, capsys, monkeypatch):
    """The same within this process, which is quicker. It gives the status and both outputs."""
    monkeypatch.setattr(logs, "configure", lambda settings: None)
    # A packet crosses the test bed within the call that sends it.
    monkeypatch.setattr(capture, "_CROSSING_SECONDS", 0.02)
    monkeypatch.setattr(path_checks, "_PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(probes, "_PING_SECONDS", 0.05)
    monkeypatch.setenv("XTABLES_LOCKFILE", cluster.proxy.env["XTABLES_LOCKFILE"])

    def run(*argv):
        with cluster.proxy.node.entered():
            return main([*map(str, argv)]), *capsys.readouterr()

    return run


@pytest.fixture
def doctor(call):
    """The findings that are not "ok", and the health port's, by check."""

    def run(*argv):
        status, output, errors = call("doctor", "-ojson", *argv)
        assert output, errors
        findings = json.loads(output)["findings"]
        assert status == any(finding["status"] == "fail" for finding in findings)
        shown = {
            f["check"]: f"{f['status']}: {f['cause']} {f['nextStep']}"
            for f in findings
            if (f["status"] != "ok" or f["check"] == "health port")
            # Whether the daemon has seen a staged fault yet is a matter of timing.
            and f["check"] != "endpoint health"
        }
        assert all(f["nextStep"] for f in findings if f["status"] in ("warn", "fail"))
        # Most tests have no DNS Service.
        return {check: text for check, text in shown.items() if "no cluster DNS" not in text}

    return run


@pytest.fixture
def trace(call):
    """The report as JSON."""

    def run(*argv):
        status, output, errors = call("trace", "-ojson", *argv)
        assert output, errors
        report = json.loads(output)
        assert status == (report["result"] not in ("answered", "sent")) == bool(report["nextStep"])
        return report

    return run


@pytest.fixture
def cluster_dns(cluster):
    """Makes a cluster DNS Service whose one pod gives every query this response code."""

    def start(code=0):
        server = cluster.network["b2"].socket(AF_INET, SOCK_DGRAM)
        server.bind(("", 5353))

        def serve():
            with server:
                while (received := server.recvfrom(512))[0]:
                    query, client = received
                    server.sendto(query[:2] + bytes([0x81, 0x80 | code]) + query[4:], client)

        def stop():
            with suppress(OSError):  # It has no peer, but the reader wakes.
                server.shutdown(SHUT_RDWR)
            thread.join()

        thread = threading.Thread(target=serve)
        thread.start()
        cluster.defer(stop)
        with cluster.batch():
            service = cluster.service(ports=[objects.port(53, "UDP")])
            service.patch({"metadata": {"labels": {"k8s-app": "kube-dns"}}})
            service.set_endpoints("b2", ports=[objects.port(5353, "UDP")])
        return service

    return start
