"""Guests' ports: how each stands, and finding some among many."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Subquery, bindparam, case, false, func, or_, select

from quantum.core.access import ADMINS
from quantum.core.context import Context
from quantum.core.fields import Clause
from quantum.core.networks import NETWORKS
from quantum.core.overview.scope import Scope
from quantum.db.tables import addresses, agents, networks, ports
from quantum.db.tables.routing import floating_ips
from quantum.db.transaction import Rows
from quantum.model.overview import STATES, GuestPort, GuestPorts, State

RANK = {state: rank for rank, state in enumerate(STATES)}

_COLUMNS = ports.c[
    "id", "name", "device_id", "project_id", "network_id", "mac_address", "host", "status_reason"
]
_ADDRESSES = (
    select(addresses.c.port_id, addresses.c.ip_address)
    .where(addresses.c.port_id.in_(bindparam("ids")))
    .order_by(addresses.c.position)
)
_FLOATING = select(floating_ips.c.port_id, floating_ips.c.floating_ip_address)
_NAMES = select(networks.c.id, networks.c.name).where(networks.c.id.in_(bindparam("ids")))


def ranked(ctx: Context, scope: Scope, *only: Clause) -> Subquery:
    """The scope's guests' ports. Each has a `rank`, which is its state's place in `STATES`."""
    alive = select(agents.c.host).where(agents.c.heard_at > ctx.alive_since)
    # Which ports fall silent together would tell a member which share a host.
    unheard = ports.c.host.not_in(alive) if ctx.caller.is_admin else false()
    rank = case(
        (~ports.c.admin_state_up, RANK["disabled"]),
        (ports.c.host == "", RANK["unplugged"]),
        (ports.c.status != "ACTIVE", RANK["down"]),
        (unheard, RANK["unknown"]),
        else_=RANK["active"],
    )
    is_guest = ~ports.c.device_owner.startswith("network:")
    return select(*_COLUMNS, rank.label("rank")).where(scope.has(ports), is_guest, *only).subquery()


def order(found: Subquery) -> tuple[Any, ...]:
    return found.c.rank, func.coalesce(func.nullif(found.c.name, ""), found.c.device_id), found.c.id


def find(
    ctx: Context,
    scope: Scope,
    *,
    offset: int,
    limit: int,
    search: str = "",
    state: State | None = None,
    network_id: str | None = None,
    host: str | None = None,
) -> GuestPorts:
    only = [_matching(ctx, search.strip())] if search.strip() else []
    if network_id is not None:
        only.append(ports.c.network_id == network_id)
    if host is not None:
        ctx.caller.require(ADMINS, "find ports by host")
        only.append(ports.c.host == host)
    found = ranked(ctx, scope, *only)
    wanted = [found.c.rank == RANK[state]] if state else []
    total = ctx.tx.scalar(select(func.count()).select_from(found).where(*wanted))
    page = select(found).where(*wanted).order_by(*order(found)).offset(offset).limit(limit)
    return GuestPorts(total=total, ports=describe(ctx, ctx.tx.all(page)))


def describe(ctx: Context, rows: Rows) -> list[GuestPort]:
    """For these rows of `ranked`."""
    caller, ids = ctx.caller, [row.id for row in rows]
    fixed, floating = defaultdict(list), defaultdict(list)
    for id, address in ctx.tx.all_among(_ADDRESSES, ids):
        fixed[id].append(address)
    theirs = _FLOATING.where(floating_ips.c.port_id.in_(bindparam("ids")), _floating_seen(ctx))
    for id, address in ctx.tx.all_among(theirs, ids):
        floating[id].append(address)
    seen = _NAMES.where(NETWORKS.seen_by(caller.role))
    named = ctx.tx.all_among(seen, {row.network_id for row in rows}, **caller.scope)
    names = {row.id: row.name for row in named}
    return [
        GuestPort(
            id=row.id,
            name=row.name,
            instance=row.device_id,
            project_id=row.project_id,
            network_id=row.network_id,
            network_name=names.get(row.network_id, ""),
            mac_address=row.mac_address,
            addresses=fixed[row.id],
            floating_ips=sorted(floating[row.id]),
            state=STATES[row.rank],
            host=row.host if caller.is_admin else None,
            reason=row.status_reason if caller.is_admin else None,
        )
        for row in rows
    ]


def _floating_seen(ctx: Context) -> Clause:
    return Scope(None if ctx.caller.is_admin else ctx.caller.project_id).has(floating_ips)


def _matching(ctx: Context, text: str) -> Clause:
    def within(column: Any) -> Any:
        return column.icontains(text, autoescape=True)

    exposed = select(floating_ips.c.port_id).where(within(floating_ips.c.floating_ip_address))
    return or_(
        *map(within, ports.c["name", "device_id", "dns_name"]),
        # Any short word is somewhere inside one of these.
        *(column.istartswith(text, autoescape=True) for column in ports.c["id", "mac_address"]),
        ports.c.id.in_(select(addresses.c.port_id).where(within(addresses.c.ip_address))),
        ports.c.id.in_(exposed.where(_floating_seen(ctx))),
    )
