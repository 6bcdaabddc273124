"""The command line."""

import argparse
import sys
import tempfile
from pathlib import Path

from hack.soak.run import Options, soak
from hack.testbed import SetupError, binaries, isolation
from hack.testbed.control_plane import ControlPlane
from hack.testbed.proxy import SETUPS, setup_named


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m hack.soak", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, default = parser.add_argument, Options()
    add("--seconds", type=float, default=default.seconds, help="how long faults go on")
    add("--seed", type=int, default=default.seed, help="fixes the changes and the order of faults")
    add("--setup", type=setup_named, choices=SETUPS, default=default.setup, help="mode and flavour")
    add("--rate", type=float, default=default.rate, help="new connections a second")
    add("--churn", type=float, default=default.churn, help="changes a second, between storms")
    add("--services", type=int, default=default.services, help="how many Services churn")
    add("--endpoint-health", default=default.endpoint_health, help="kproxy's flag of that name")
    add("--turnover", type=int, default=default.turnover, help="Services to create and delete")
    add("--backlog", type=int, default=default.backlog, help="events that arrive at once")
    add("--flows", type=int, default=default.flows, help="conntrack entries during UDP churn")
    options = Options(**vars(parser.parse_args()))
    try:
        binaries.require("etcd", "kube-apiserver")
        isolation.isolate()
    except SetupError as error:
        parser.error(str(error))

    folder = Path(tempfile.mkdtemp(prefix="kproxy-soak-"))
    print(f"{options}\nLogs are in {folder}", flush=True)
    try:
        with ControlPlane(folder / "control-plane") as control_plane:
            report = soak(control_plane, options, folder)
    finally:
        isolation.hand_back(folder)
    print(*report.lines(), sep="\n")
    return 1 if report.problems() else 0


sys.exit(main())
