"""The state of the whole cloud, as metrics. It is read afresh, so every server says the same.

No label has a value that a project can choose, or make more of.
"""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address

from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import and_, func, or_, select

from quantum.core import ranges
from quantum.core.access import MONITORS
from quantum.core.context import Context
from quantum.core.room import PLENTY
from quantum.db import changelog
from quantum.db.tables import agents, listeners, networks, ports, subnets
from quantum.db.tables.webhooks import webhooks

_Sample = tuple[Sequence[str], float]

_AGENTS = select(*agents.c["host", "heard_at", "lag", "problems"]).order_by(agents.c.host)
_COMMON = or_(networks.c.shared, networks.c.external)
_COMMON_SUBNETS = (
    select(*subnets.c["network_id", "cidr", "allocation_pools", "free"])
    .join_from(subnets, networks)
    .where(_COMMON, subnets.c.free.is_not(None))
    .order_by(subnets.c.network_id, subnets.c.position)
)
_FULL_SUBNETS = (
    select(func.count()).join_from(subnets, networks).where(~_COMMON, subnets.c.free == 0)
)
_PORTS = select(
    func.count().filter(ports.c.status == "ACTIVE").label("active"),
    func.count().filter(ports.c.status != "ACTIVE").label("others"),
    func.count().filter(ports.c.vif_type == "binding_failed").label("failed"),
).where(ports.c.host != "")
_WEBHOOKS = select(
    func.count().label("every"),
    func.count().filter(and_(webhooks.c.status == "ACTIVE", webhooks.c.failures > 0)).label("sick"),
    func.count().filter(webhooks.c.status == "FAILED").label("failed"),
)
_LISTENERS = select(listeners).order_by(listeners.c.id)


def read(ctx: Context) -> list[GaugeMetricFamily]:
    ctx.caller.require(MONITORS, "read the metrics")
    return [each for part in (_agents, _ports, _addresses, _ids, _readers) for each in part(ctx)]


def _gauge(
    name: str, text: str, labels: Sequence[str], samples: Iterable[_Sample]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"quantum_{name}", text, labels=labels)
    for values, number in samples:
        family.add_metric(values, number)
    return family


def _agents(ctx: Context) -> Iterator[GaugeMetricFamily]:
    rows, alive_since = ctx.tx.all(_AGENTS), ctx.alive_since
    due = ctx.tx.seconds - ctx.setup.heartbeat_seconds
    yield _gauge(
        "agent_up",
        "1 if the host's agent has been heard lately.",
        ["host"],
        (([row.host], float(row.heard_at > alive_since)) for row in rows),
    )
    yield _gauge(
        "agent_lag_seconds",
        "For how long the host may have been out of step.",
        ["host"],
        (([row.host], row.lag + max(0, due - row.heard_at)) for row in rows),
    )
    yield _gauge(
        "agent_problems",
        "Faults of the whole host that its agent reports.",
        ["host"],
        (([row.host], len(row.problems)) for row in rows),
    )


def _ports(ctx: Context) -> Iterator[GaugeMetricFamily]:
    (row,) = ctx.tx.all(_PORTS)
    counts = {"active": row.active, "down": row.others - row.failed, "binding_failed": row.failed}
    samples = (([state], count) for state, count in counts.items())
    yield _gauge("ports", "Ports that name a host.", ["state"], samples)


def _addresses(ctx: Context) -> Iterator[GaugeMetricFamily]:
    sizes, free = [], []
    for row in ctx.tx.all(_COMMON_SUBNETS):
        pools = ((ip_address(p["start"]), ip_address(p["end"])) for p in row.allocation_pools)
        size = sum(int(end) - int(start) + 1 for start, end in pools)
        sizes.append(([row.network_id, row.cidr], float(size)))
        free.append(([row.network_id, row.cidr], float(size) if row.free == PLENTY else row.free))
    labels, of = ["network_id", "cidr"], "in the pools of a shared or external subnet."
    yield _gauge("addresses", f"Addresses {of}", labels, sizes)
    yield _gauge("addresses_free", f"Free addresses {of}", labels, free)
    full = [((), ctx.tx.scalar(_FULL_SUBNETS))]
    yield _gauge("project_subnets_full", "Other subnets that have no free address.", [], full)


def _ids(ctx: Context) -> Iterator[GaugeMetricFamily]:
    sizes, free = [], []
    for each in ranges.usage(ctx):
        values = [each.network_type, each.physical_network or "", f"{each.low}:{each.high}"]
        sizes.append((values, size := each.high - each.low + 1))
        free.append((values, size - each.used))
    labels = ["network_type", "physical_network", "range"]
    yield _gauge("segment_ids", "VLAN or VXLAN ids in a range.", labels, sizes)
    yield _gauge("segment_ids_free", "Free VLAN or VXLAN ids in a range.", labels, free)


def _readers(ctx: Context) -> Iterator[GaugeMetricFamily]:
    (row,) = ctx.tx.all(_WEBHOOKS)
    counts = {"healthy": row.every - row.sick - row.failed, "failing": row.sick}
    samples = (([state], count) for state, count in {**counts, "failed": row.failed}.items())
    yield _gauge("webhooks", "Subscriptions. A failed one is no longer tried.", ["state"], samples)
    rows, head = ctx.tx.all(_LISTENERS), changelog.head(ctx.tx)
    yield _gauge(
        "listener_behind",
        "Changes that the listener has yet to hear.",
        ["listener"],
        (([row.id], head - row.seq) for row in rows),
    )
    yield _gauge(
        "listener_failing",
        "1 if the listener's last call failed.",
        ["listener"],
        (([row.id], float(bool(row.error))) for row in rows),
    )
