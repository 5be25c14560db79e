"""The routes that load balancers and Prometheus ask."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from quantum.api.about import About
from quantum.api.exchange import Encoded, Endpoint, Exchange, Reply
from quantum.core import gauges
from quantum.core.service import Service
from quantum.errors import ServiceUnavailable

HEALTH, READINESS, METRICS = "/healthz", "/readyz", "/metrics"

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_FRESH = [("cache-control", "no-store")]


@dataclass
class _Scrape(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def endpoints(service: Service) -> Iterator[Endpoint]:
    alive = About("Show that the server runs", reply={"status": str}, public=True)
    ready = About(
        "Show that the server can serve", reply={"status": str}, public=True, errors=[503]
    )
    yield Endpoint("GET", HEALTH, _health, alive)
    yield Endpoint("GET", READINESS, partial(_readiness, service), ready)
    yield Endpoint("GET", METRICS, partial(_metrics, service))


def _health(exchange: Exchange) -> Reply:
    return Reply(200, {"status": "ok"}, _FRESH)


def _readiness(service: Service, exchange: Exchange) -> Reply:
    if exchange.stopping:
        raise ServiceUnavailable("The server is stopping. Ask another.")
    service.read(lambda ctx: None)  # Any transaction checks the database, and its schema.
    return _health(exchange)


def _metrics(service: Service, exchange: Exchange) -> Reply:
    scheme, _, token = exchange.request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() == "bearer":
        exchange = exchange.with_token(token.strip())
    metrics = [
        *exchange.read(gauges.read, monitoring=True),
        *service.setup.meters.registry.collect(),
    ]
    for metric in metrics:  # The library's series for when each other began would double them.
        metric.samples = [each for each in metric.samples if not each.name.endswith("_created")]
    return Reply(200, Encoded(_TEXT, generate_latest(_Scrape(metrics))), _FRESH)
