"""Notices that etcd was restored to an older revision.

The API server accepts a watch from a resourceVersion that it has not reached, and sends nothing
until it does. The watch alone therefore looks like that of a quiet cluster.
"""

import asyncio
import logging
from collections.abc import Sequence

from kproxy.sources.api import listing
from kproxy.sources.api.client import Client
from kproxy.sources.api.errors import ApiError
from kproxy.sources.api.reflector import Reflector
from kproxy.waiting import is_set_within

log = logging.getLogger(__name__)


async def wait_for_restore(
    client: Client, reflectors: Sequence[Reflector], resumed: asyncio.Event, period: float
) -> None:
    """Return once the server's revision is older than one that it has sent us.

    The server is asked when a watch has `resumed` after a fault, and after each `period` in which
    no newer version arrived. So a cluster whose objects change is not asked at all.
    """
    before, in_doubt = 0, False
    while True:
        if await is_set_within(resumed, period):
            await asyncio.sleep(min(period, 1))  # one question serves all that resume together
            resumed.clear()
            in_doubt = True
        # Kinds may be in different etcd clusters, so a version is compared within its own kind.
        newest = max(reflectors, key=lambda reflector: _number(reflector.version))
        ours = _number(newest.version)
        if ours and (in_doubt or ours == before):
            try:
                theirs = _number(await listing.current_version(client, newest.resource))
            except ApiError as error:
                log.debug("cannot read the API server's revision: %s", error)
                continue
            if 0 < theirs < ours:
                text = "the API server at %s went back from revision %d to %d; listing again"
                log.warning(text, client.server, ours, theirs)
                return
        before, in_doubt = ours, False


def _number(version: str) -> int:
    """A resourceVersion as a number, or 0 if it is none and so cannot be compared."""
    return int(version) if version.isdecimal() and len(version) < 40 else 0
