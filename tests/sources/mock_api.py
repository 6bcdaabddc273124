"""A loopback API server for the faults that a real one cannot stage, and aids to async tests."""

import asyncio
import functools
import json
import time
from collections import defaultdict, deque
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import uvloop
from aiohttp import web

from hack.testbed.wait import DEADLINE
from kproxy.core.objects import KINDS


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(test(*args, **kwargs))

    return run


async def until(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


class Recorder:
    """A sink."""

    def __init__(self):
        self.objects = {kind: {} for kind in KINDS}
        self.updates = []
        self.kinds_listed = []

    def update(self, obj):
        self.objects[type(obj)][obj.key.name] = obj
        self.updates.append(obj.key.name)

    def delete(self, kind, key):
        assert self.objects[kind].pop(key.name).key == key

    def listed(self, kind):
        self.kinds_listed.append(kind)

    def is_listed(self):
        return len(self.kinds_listed) == len(KINDS)


class Request(NamedTuple):
    verb: str
    resource: str
    query: dict
    headers: dict
    body: bytes
    client: str
    time: float


class MockApi:
    """Answers from a script while there is one. Otherwise lists are empty and watches idle."""

    def __init__(self, tls=None):
        self.requests = []
        self._tls = tls
        self._scripts = defaultdict(deque)

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, access_log=None),
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.host = f"127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{'https' if self._tls else 'http'}://{self.host}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def script(self, verb, resource, *replies):
        self._scripts[verb, resource].extend(replies)

    def seen(self, verb, resource):
        return [r for r in self.requests if (r.verb, r.resource) == (verb, resource)]

    async def _handle(self, request):
        verb = "watch" if "watch" in request.query else "list"
        verb = "create" if request.method == "POST" else verb
        verb = "revision" if request.query.get("fieldSelector") == "metadata.name=kproxy" else verb
        resource = request.path.rpartition("/")[2]
        certificate = request.get_extra_info("peercert")
        client = certificate["subject"][0][0][1] if certificate else ""
        query, body = dict(request.query), await request.read()
        self.requests.append(
            Request(verb, resource, query, request.headers, body, client, time.monotonic())
        )
        if script := self._scripts[verb, resource]:
            return await script.popleft()(request)
        usual = {"watch": stream(), "revision": listing("1000000")}
        return await usual.get(verb, listing("1"))(request)


def encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def service(name, version, **spec):
    metadata = {"name": name, "namespace": "default", "resourceVersion": version}
    return {"metadata": metadata, "spec": spec}


def event(event_type, obj):
    return encode({"type": event_type, "object": obj}) + b"\n"


def status(code, message="no", **details):
    return {
        "metadata": {},
        "status": "Failure",
        "code": code,
        "message": message,
        "details": details,
    }


def reply(body, code=200, headers=None):
    async def handle(_):
        response = web.Response(body=body, status=code, headers=headers)
        response.enable_compression()
        return response

    return handle


def listing(version, *items):
    return reply(encode({"metadata": {"resourceVersion": version}, "items": items}))


def refuse(code, message="no", headers=None, **details):
    return reply(encode(status(code, message, **details)), code, headers)


def stream(*steps, then="idle"):
    """Send bytes and wait for asyncio events; then idle until the timeout, end, cut or hang."""

    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for step in steps:
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(step))
        if then == "idle":
            await asyncio.sleep(int(request.query["timeoutSeconds"]))
        elif then == "cut":
            request.transport.close()
        elif then == "hang":
            await asyncio.Event().wait()
        return response

    return handle


async def say_nothing(_):
    await asyncio.Event().wait()
