"""Reads a list of one resource."""

import logging
from collections.abc import Callable
from contextlib import aclosing

from kproxy.core.objects import ApiObject, Key
from kproxy.sources.api import errors
from kproxy.sources.api.client import ANSWER_TIMEOUT, Client
from kproxy.sources.api.formats.base import Undecodable
from kproxy.sources.api.resources import Resource

log = logging.getLogger(__name__)

# Values of resourceVersion for a list. Any other means "from the cache, and no older than this".
CACHED = "0"
LATEST = ""


async def read_list(
    client: Client,
    resource: Resource,
    version: str,
    receive: Callable[[ApiObject | Undecodable], None],
) -> str:
    """Hand over each object as it arrives, and return the list's resourceVersion."""
    query = resource.selectors | ({"resourceVersion": version} if version else {})
    async with client.list(resource.path, query) as answer, aclosing(answer.pieces()) as pieces:
        decoder = answer.format.list_decoder(resource.kind)
        async for piece in pieces:
            if objects := decoder.feed(piece):
                answer.allow(ANSWER_TIMEOUT)
            for obj in objects:
                receive(obj)
        for obj in decoder.finish():
            receive(obj)
    return decoder.resource_version


async def current_version(client: Client, resource: Resource) -> str:
    """The server's latest resourceVersion for a kind. Selecting by name keeps the list cheap."""
    folder = f"{resource.path.removesuffix(resource.name)}namespaces/default"
    path = f"{folder}/{resource.name}" if resource.namespaced else resource.path
    nothing = resource._replace(path=path, selectors={"fieldSelector": "metadata.name=kproxy"})
    return await read_list(client, nothing, LATEST, lambda _: None)


def warn_undecodable(resource: Resource, obj: Undecodable) -> None:
    key = Key(obj.metadata.namespace, obj.metadata.name)
    log.warning("skipping %s %r: %s", resource.kind.kind, str(key), errors.one_line(obj.reason))
