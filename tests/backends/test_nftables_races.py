"""Packets that are inside the table at the moment of a commit."""

import math
import random
import socket
from collections import Counter

from hack.testbed import wait
from hack.testbed.background import Background
from kproxy.backends.nftables.backend import NftablesBackend, Session
from kproxy.core.applied import Synced
from kproxy.core.net import Family
from kproxy.core.plan import Algorithm
from kproxy.sync.reconciler import Reconciler
from tests.objects import Objects

# A packet spends most of its time in these, before its first lookup.
DELAY = "\n".join(
    [
        "add chain ip kproxy delay; add chain ip kproxy counters",
        *["add rule ip kproxy counters counter", "add rule ip kproxy delay jump counters"] * 200,
        "insert rule ip kproxy output jump delay",
    ]
)
ENDPOINTS = [f"10.244.0.{host}" for host in range(1, 250)]


def test_no_connection_is_refused_as_its_service_changes_chains(netns):
    netns.ip("route add local 10.0.0.0/8 dev lo table local")
    objects, chance, errors = Objects(), random.Random(0), Counter()
    reconciler = Reconciler(NftablesBackend(Family.IPV4, Session()))

    def change():
        affinity = chance.choice(["None", "ClientIP"])
        objects.add("web", 1, algorithm=chance.choice(list(Algorithm)), sessionAffinity=affinity)
        # Small and large pools are stored in different ways.
        size = chance.randint(1, chance.choice([5, len(ENDPOINTS)]))
        objects.set_endpoints("web", *chance.sample(ENDPOINTS, size))
        assert isinstance(reconciler.sync(objects.tracker.drain()), Synced)

    def connect():
        with netns.socket(socket.AF_INET, socket.SOCK_STREAM) as client:
            client.settimeout(wait.DEADLINE)
            if not (error := client.connect_ex(("10.96.0.1", 80))):
                server.accept()[0].close()
        errors[error] += 1

    with netns.entered(), socket.create_server(("", 8080)) as server:
        change()
        netns.run("nft", "-f", "-", input=DELAY)
        with Background(connect, math.inf):
            for _ in range(100):
                goal = errors.total() + 2
                wait.until(lambda goal=goal: errors.total() >= goal, "connections")
                change()
    assert errors.keys() == {0}, errors
