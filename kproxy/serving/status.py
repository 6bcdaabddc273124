"""The metrics port: /metrics, and the pages that kube-proxy serves beside it."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from kproxy.config.settings import Mode
from kproxy.serving.messages import NOT_FOUND, Request, Response, respond, respond_text
from kproxy.traffic.meter import ServiceTraffic

_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"
_WHOLE_BOUND = re.compile(rb'(le="\d+)\.0"')


class StatusPages:
    """Answers the metrics port."""

    def __init__(
        self,
        registry: CollectorRegistry,
        traffic: ServiceTraffic | None,
        mode: Mode,
        configz: bytes,
    ) -> None:
        self._registry, self._traffic = registry, traffic
        self._mode, self._configz = mode, configz
        self._process = CollectorRegistry(auto_describe=True)
        ProcessCollector(registry=self._process)
        self._scraper = ThreadPoolExecutor(1, "scrape")

    def handle(self, request: Request) -> Response | asyncio.Future[Response]:
        match request.path:
            case "/metrics":
                # With traffic metrics a scrape reads the kernel, so it stays off the loop.
                return asyncio.wrap_future(self._scraper.submit(self._scrape))
            case "/metrics/slis":
                started = self._process.restricted_registry(["process_start_time_seconds"])
                return respond(generate_latest(started), _EXPOSITION)
            case "/healthz":
                return respond_text("ok")
            case "/proxyMode":
                return respond_text(self._mode)
            case "/configz":
                return respond(self._configz, "application/json")
        return NOT_FOUND

    def _scrape(self) -> Response:
        # Prometheus 2 compares bucket bounds as text. kube-proxy writes le="1", so queries made for
        # it would miss le="1.0".
        page = _WHOLE_BOUND.sub(rb'\1"', generate_latest(self._registry))
        return respond(page + self._traffic.scrape() if self._traffic else page, _EXPOSITION)
