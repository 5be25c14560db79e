"""Works out a bound port's status from what its host reports and what listeners hold."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import bindparam, delete, insert, select, update

from quantum.core import journal, orders
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import bindings, holds, ports
from quantum.db.transaction import AnyRow, Rows
from quantum.hints import one_line
from quantum.model import Port
from quantum.model.hoststate import PortReport

MAX_REASON = 1000
NOT_PLACED = "No host has been given this port. That takes a guest to serve, or a network host."

_BOUND = select(bindings, ports.c.network_id).join_from(bindings, ports)
_BY_ID = _BOUND.where(bindings.c.id.in_(bindparam("ids")))
_AS_REPORTED = _BY_ID.with_only_columns(
    *bindings.c["id", "host", "port_id", "ready", "wired", "reason"], ports.c.network_id
)
_HOLDS = (
    select(holds)
    .where(holds.c.binding_id.in_(bindparam("ids")))
    .order_by(holds.c.listener, holds.c.until_heard)
)
_LIKELIEST = (
    select(bindings)
    .where(bindings.c.port_id == bindparam("port_id"))
    .order_by(bindings.c.wired.desc(), bindings.c.host)
    .limit(8)
)
_OBSERVE = update(bindings).where(bindings.c.id == bindparam("key"))
_ADD_HOLD = insert(holds)
_DROP_HOLD = delete(holds).where(
    holds.c.binding_id == bindparam("binding_id"),
    holds.c.listener == bindparam("listener"),
    holds.c.until_heard == bindparam("until_heard"),
)


class Standing(NamedTuple):
    """How a binding stands. The names are the port's."""

    host_ready: bool
    status: str
    status_reason: str


def plain(text: str) -> str:
    """A reason as it is stored."""
    return one_line(text[:MAX_REASON])


def unheard(listener: str, error: str = "") -> str:
    waiting = f"Waiting for the listener '{listener}'"
    return plain(f"{waiting}, which is failing: {error}" if error else f"{waiting}.")


def bindings_by_id(ctx: Context, ids: Iterable[str]) -> Rows:
    """Each with its port's `network_id`."""
    return ctx.tx.all_among(_BY_ID, ids)


def outdated(ctx: Context, host: str, reports: Sequence[PortReport]) -> dict[str, AnyRow]:
    """The host's bindings of which these tell something new, each with its `network_id`.

    It needs no network's lock, as only the host's own reports change what it compares.
    """
    by_binding = {plain(report.binding_id): report for report in reports}
    rows = ctx.tx.all_among(_AS_REPORTED, by_binding)
    return {row.id: row for row in rows if _news(host, row, by_binding[row.id])}


def observe(ctx: Context, host: str, reports: Sequence[PortReport]) -> None:
    """Take a host's word for its own current bindings. The caller holds their networks' locks."""
    by_binding = {report.binding_id: report for report in reports}
    changed, ready_before = [], set()
    for row in bindings_by_id(ctx, by_binding):
        if news := _news(host, row, by_binding[row.id]):
            timed = _time(ctx, row, ready=news["ready"], wired=news["wired"])
            ctx.tx.run(_OBSERVE, key=row.id, **news, **timed)
            changed.append(row.id)
            if row.ready:
                ready_before.add(row.id)
    _refresh(ctx, changed, ready_before)


def _news(host: str, row: AnyRow, report: PortReport) -> dict[str, Any]:
    """The columns to set in a binding's row, if the report is about it and differs from it."""
    reason = "" if report.wired else plain(report.reason) or f"Host {host} has not wired it."
    ready = report.ready or report.wired
    own = (row.host, row.port_id) == (host, report.port_id)
    if own and (row.ready, row.wired, row.reason) != (ready, report.wired, reason):
        return {"ready": ready, "wired": report.wired, "reason": reason}
    return {}


def _time(ctx: Context, row: AnyRow, *, ready: bool, wired: bool) -> dict[str, None]:
    """Time each stage that a binding reaches for the first time. Gives the columns to clear."""
    meters = ctx.setup.meters
    stages = {
        "unready_since": (ready, meters.until_ready),
        "unwired_since": (wired, meters.until_wired),
    }
    cleared: dict[str, None] = {}
    for column, (reached, histogram) in stages.items():
        if reached and (since := getattr(row, column)):
            ctx.tx.afterwards.append(partial(histogram.observe, max(0, ctx.tx.seconds - since)))
            cleared[column] = None
    return cleared


def set_holds(
    ctx: Context, listener: str, binding_ids: Sequence[str], reason: str | None, until_heard: bool
) -> None:
    """Hold those of these bindings that still exist or, with no reason, release them."""
    ctx.lock_networks(*(row.network_id for row in bindings_by_id(ctx, binding_ids)))
    alive = [row.id for row in bindings_by_id(ctx, binding_ids)]
    keys = [{"binding_id": id, "listener": listener, "until_heard": until_heard} for id in alive]
    ctx.tx.run_many(_DROP_HOLD, keys)
    if reason is not None:
        ctx.tx.run_many(_ADD_HOLD, [{**key, "reason": reason} for key in keys])
    _refresh(ctx, alive)


def gate(ctx: Context, binding_id: str) -> None:
    """Hold a new binding for each listener that must hear of it first."""
    hold = {"binding_id": binding_id, "until_heard": True}
    rows = [{**hold, "listener": name, "reason": unheard(name)} for name in ctx.setup.gates]
    ctx.tx.run_many(_ADD_HOLD, rows)


def standings(ctx: Context, rows: Rows) -> list[Standing]:
    """For each of these rows of `bindings`."""
    held = defaultdict(list)
    for hold in ctx.tx.all_among(_HOLDS, (row.id for row in rows)):
        held[hold.binding_id].append(hold.reason)
    found = []
    for row in rows:
        reason = " ".join(([] if row.wired else [row.reason]) + held[row.id])[:MAX_REASON]
        found.append(
            Standing(row.ready and not held[row.id], "DOWN" if reason else "ACTIVE", reason)
        )
    return found


def note_target(ctx: Context, old: Port, port: Port, rows: Iterable[AnyRow]) -> None:
    """A guest's target may have been ready before the port's profile named it."""
    if _target(port) == _target(old):
        return
    for row in rows:
        if row.host == _target(port) != port.host and standings(ctx, [row])[0].host_ready:
            journal.target_ready(ctx, port, row.host)


def _target(port: Port) -> object:
    return port.profile.get("migrating_to")


def _refresh(ctx: Context, binding_ids: Sequence[str], ready_before: Collection[str] = ()) -> None:
    rows = bindings_by_id(ctx, binding_ids)
    found = records.ports_by_id(ctx.tx, (row.port_id for row in rows))
    for row, standing in zip(rows, standings(ctx, rows), strict=True):
        port = found[row.port_id]
        if row.active:
            orders.advance(ctx, journal.change(ctx, port, replace(port, **standing._asdict())))
        elif row.host == _target(port) and standing.host_ready and row.id not in ready_before:
            journal.target_ready(ctx, port, row.host)
        else:
            journal.tell_waiters(ctx, port.id)
    for port_id in {row.port_id for row in rows if row.role != "guest"}:
        refresh_service(ctx, found[port_id])


def refresh_service(ctx: Context, port: Port) -> Port:
    """A service's port is ACTIVE while any of its hosts has it working."""
    rows = ctx.tx.all(_LIKELIEST, port_id=port.id)
    nowhere = Standing(False, "DOWN", NOT_PLACED)
    best = min(standings(ctx, rows), key=lambda each: each.status != "ACTIVE", default=nowhere)
    return journal.change(ctx, port, replace(port, **best._asdict()))
