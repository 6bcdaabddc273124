"""The API server as a source of objects."""

import asyncio
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Gauge

from kproxy.core.objects import ApiObject
from kproxy.sources.api import listing
from kproxy.sources.api.client import Client
from kproxy.sources.api.errors import ApiError
from kproxy.sources.api.flow_control import Backoff, Retries, retry_when_busy
from kproxy.sources.api.formats.base import Undecodable
from kproxy.sources.api.outage import OutageLog
from kproxy.sources.api.reflector import Reflector, Timing
from kproxy.sources.api.resources import Resource, resources
from kproxy.sources.api.restore import wait_for_restore
from kproxy.sources.base import Sink

TIMING = Timing()


class ApiSource:
    """A `Source` that lists and watches an API server.

    With `everything`, headless Services and other proxies' are included.
    """

    def __init__(
        self,
        client: Client,
        node_name: str,
        registry: CollectorRegistry | None = None,
        *,
        everything: bool = False,
    ) -> None:
        self._client = client
        self._resources = resources(node_name, everything=everything)
        self._staleness = Gauge(
            "kproxy_api_staleness_seconds",
            "Time since the API server last showed that we are up to date. Under 60 when well.",
            ["resource"],
            registry=registry,
        )

    async def follow(self, sink: Sink) -> None:
        outages = OutageLog(self._client.server)
        group: list[Retries] = []
        resumed = asyncio.Event()
        reflectors = []
        for resource in self._resources:
            retries = Retries(Backoff(*TIMING.retry), group)
            reflector = Reflector(self._client, resource, sink, outages, retries, resumed, TIMING)
            self._staleness.labels(resource.name).set_function(reflector.staleness)
            reflectors.append(reflector)
        while True:
            async with asyncio.TaskGroup() as tasks:
                jobs = [self._client.keep_alive(), *(each.run() for each in reflectors)]
                running = [tasks.create_task(job) for job in jobs]
                await wait_for_restore(self._client, reflectors, resumed, TIMING.restore_check)
                for task in running:
                    task.cancel()
            for reflector in reflectors:
                reflector.forget_versions()

    async def load(self) -> list[ApiObject]:
        """Read all objects once, for a command. Any fault raises `ApiError`."""
        objects: list[ApiObject] = []
        for resource in self._resources:
            objects += await self._load(resource)
        return objects

    async def _load(self, resource: Resource) -> list[ApiObject]:
        try:
            return await retry_when_busy(lambda: self._list(resource))
        except ApiError as error:
            if older := resource.for_older_server(error.status):
                return await self._load(older)
            if resource.optional and error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                return []
            raise

    async def _list(self, resource: Resource) -> list[ApiObject]:
        objects: list[ApiObject] = []

        def receive(obj: ApiObject | Undecodable) -> None:
            if isinstance(obj, Undecodable):
                listing.warn_undecodable(resource, obj)
            else:
                objects.append(obj)

        # Someone who has just changed an object expects to see the change.
        await listing.read_list(self._client, resource, listing.LATEST, receive)
        return objects
