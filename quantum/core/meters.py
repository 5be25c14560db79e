"""What one server counts as it works. `quantum.core.gauges` has what the database knows."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
_WIRING_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Meters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "quantum_requests",
            "Requests that this server has answered.",
            ("method", "route", "status"),
            registry=registry,
        )
        self.request_seconds = Histogram(
            "quantum_request_seconds",
            "From a request's arrival to its answer, of those that waited for no change.",
            ("method", "route"),
            buckets=_REQUEST_BUCKETS,
            registry=registry,
        )
        wiring = Histogram(
            "quantum_port_wiring_seconds",
            "From a guest port's binding to its host's first report of that stage.",
            ("stage",),
            buckets=_WIRING_BUCKETS,
            registry=registry,
        )
        self.until_ready, self.until_wired = wiring.labels("ready"), wiring.labels("wired")
        self.webhook_failures = Counter(
            "quantum_webhook_failures",
            "This server's failed tries to deliver a webhook.",
            registry=registry,
        )
