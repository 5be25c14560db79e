"""Chooses network hosts, and notices when one is lost.

The looking is done when another network host reports, so it needs no timer and no leader. That
host must have been heard steadily for a whole time-out first: after an outage of the network to the
servers, all hosts look dead.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, func, select, update

from quantum.core.context import Context
from quantum.core.facts import HostChanged
from quantum.db import records
from quantum.db.tables import agents, bindings, segments
from quantum.db.transaction import AnyRow
from quantum.model import Host, Segment

CHOOSING = "placement"
"""Held by whoever chooses among them, and by one that arrives, so that neither misses the other."""

_LOAD = (
    select(func.count())
    .where(bindings.c.host == agents.c.host, bindings.c.central)
    .scalar_subquery()
)
_ALL = select(agents, _LOAD.label("load")).where(agents.c.network_host)
_FLAT = select(segments).where(segments.c.network_type == "flat")
_GIVE_UP = (
    update(agents)
    .where(agents.c.network_host, ~agents.c.lost, agents.c.heard_at < bindparam("since"))
    .values(lost=True)
    .returning(agents.c.host)
)


class NetworkHost(NamedTuple):
    host: Host
    lost: bool
    """What it ran should move, if there is anywhere to move it to."""
    open: bool
    """It is alive and enabled, so it takes more."""
    load: int


def everyone(ctx: Context) -> dict[str, NetworkHost]:
    rows = ctx.tx.all(_ALL)
    if not rows:
        return {}
    made, since = _made_uplinks(ctx), ctx.alive_since

    def host(row: AnyRow) -> Host:
        registered = msgspec.convert(row.registration, Host)
        return replace(registered, uplinks=registered.uplinks | made)

    return {
        row.host: NetworkHost(
            host=host(row),
            lost=row.lost,
            open=row.admin_state_up and not row.lost and row.heard_at > since,
            load=row.load,
        )
        for row in rows
    }


def _made_uplinks(ctx: Context) -> dict[str, str]:
    """The physical networks that every host reaches, as a plugin has its agent make the uplink."""
    rows = ctx.tx.all(_FLAT)
    return {
        row.physical_network: bridge.name
        for row, segment in zip(rows, records.convert(rows, Segment), strict=True)
        if (bridge := ctx.plugin(row.plugin)[0].host_bridge(segment))
    }


def best_first(hosts: Iterable[NetworkHost], needs: Collection[Collection[Segment]]) -> list[str]:
    """The open ones that reach some segment of each of `needs`, least loaded first."""
    able = (h for h in hosts if h.open and all(any(map(h.host.reaches, each)) for each in needs))
    return [each.host.name for each in sorted(able, key=lambda each: (each.load, each.host.name))]


def heard(ctx: Context, agent: AnyRow) -> dict[str, object]:
    """The columns to set in the row of an agent that has just been heard."""
    patience = ctx.setup.agent_down_seconds
    silence = ctx.tx.seconds - agent.heard_at
    steady_since = agent.steady_since if silence < patience / 2 else ctx.tx.seconds
    if agent.network_host and (agent.lost or silence >= patience):
        ctx.facts.append(HostChanged(agent.host, only_life=True))
    elif agent.network_host and ctx.tx.seconds - steady_since >= patience:
        lost = ctx.tx.all(_GIVE_UP, since=ctx.alive_since)
        ctx.facts.extend(HostChanged(row.host, only_life=True) for row in lost)
    return {"heard_at": ctx.tx.seconds, "steady_since": steady_since, "lost": False}
