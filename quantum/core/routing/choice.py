"""Chooses a router's network hosts."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import bindparam, func, select

from quantum.core import network_hosts
from quantum.core.context import Context
from quantum.core.routing import claims, external, homes
from quantum.core.routing.wiring import Wiring
from quantum.db import records
from quantum.db.tables.routing import router_hosts, routers
from quantum.errors import BindingFailed
from quantum.model import Host, Network, Port

_c = router_hosts.c
_OTHERS = (
    select(_c.host, func.count().label("n"))
    .where(_c.host.in_(bindparam("ids")), _c.central, _c.router_id != bindparam("id"))
    .group_by(_c.host)
)
_SIBLINGS = _OTHERS.join_from(router_hosts, routers).where(
    routers.c.project_id == bindparam("project")
)


class Rank(NamedTuple):
    """The least is the best."""

    lost: bool
    unreached: int
    is_new: bool
    siblings: int
    """The project's other routers there. Apart, they give a guest with two NICs two ways out."""
    load: int
    host: str


def wanted(wired: Wiring) -> int:
    return 2 if wired.router.ha else 1


def ranked(ctx: Context, wired: Wiring) -> list[Rank]:
    """The network hosts that could run it, best first. Those that do are kept if they will do."""
    router, current = wired.router, homes.central(ctx, wired.router.id)
    everyone = network_hosts.everyone(ctx)
    able = {name: each for name, each in everyone.items() if each.open or name in current}
    if not able:
        return []
    needs = _needs(ctx, wired)
    others, siblings = (
        Counter({row.host: row.n for row in rows})
        for rows in (
            ctx.tx.all_among(_OTHERS, able, id=router.id),
            ctx.tx.all_among(_SIBLINGS, able, id=router.id, project=router.project_id),
        )
    )
    ranks = []
    for name, each in able.items():
        unreached = sum(not _reaches(ctx, each.host, *need) for need in needs)
        if unreached < len(needs) or not needs:
            load = each.load + others[name]  # A new router has no port yet to count by.
            ranks.append(
                Rank(each.lost, unreached, name not in current, siblings[name], load, name)
            )
    # Of a pair that is to become one, the host that has the connections stays.
    standby = {name for name, home in current.items() if home.state != "active"}
    return sorted(ranks, key=lambda rank: (*rank[:3], rank.host in standby, *rank[3:]))


def could_be_better(wired: Wiring, chosen: Collection[Rank]) -> bool:
    return len(chosen) < wanted(wired) or any(rank.lost or rank.unreached for rank in chosen)


def _needs(ctx: Context, wired: Wiring) -> list[tuple[Port, Network]]:
    """Each port that it must bind, and its network with just the segments that would do."""
    segments = {each.port_id: each.segment_id for each in wired.interfaces}
    needs = [(port, segments[id]) for id, port in records.ports_by_id(ctx.tx, segments).items()]
    if port_id := wired.router.gateway_port_id:
        own = records.port(ctx.tx, port_id)
        needs.append((own, external.segment_of(ctx, own)))
    elif network_id := wired.router.external_network_id:
        needs.append((external.new_port(ctx, network_id, claims.EDGE, ""), None))
    found = []
    for port, segment_id in needs:
        network = records.network(ctx.tx, port.network_id)
        usable = tuple(each for each in network.segments if segment_id in (None, each.id))
        found.append((port, replace(network, segments=usable)))
    return found


def _reaches(ctx: Context, host: Host, port: Port, network: Network) -> bool:
    plugin, handle = ctx.plugin(network.plugin)
    try:
        plugin.bind(handle, replace(port, host=host.name), network, host)
    except BindingFailed:
        return False
    return True
