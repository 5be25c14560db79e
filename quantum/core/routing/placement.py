"""Puts a router on the hosts that should run it, and takes it off the others."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace
from sqlalchemy import bindparam, or_, select, union, update

from quantum.core import presence, status
from quantum.core.context import Context
from quantum.core.routing import choice, external, homes, standing, translations, wiring
from quantum.core.routing.homes import Home
from quantum.core.routing.wiring import Wiring
from quantum.db import records
from quantum.db.tables import agents, bindings, segments, subnets
from quantum.db.tables.routing import router_hosts, router_interfaces, routers
from quantum.errors import BindingFailed

_b = bindings.c
_LINUX_GUESTS = (
    select(_b.host)
    .join_from(bindings, agents, agents.c.host == _b.host)
    .join(segments, segments.c.id == _b.segment_id)
    .where(_b.role == "guest", agents.c.runs_services)
)
ROUTED_GUESTS = (
    _LINUX_GUESTS.join(subnets, subnets.c.network_id == segments.c.network_id)
    .join(router_interfaces)
    .where(or_(subnets.c.segment_id.is_(None), subnets.c.segment_id == segments.c.id))
)
_GUESTS = ROUTED_GUESTS.where(router_interfaces.c.router_id == bindparam("router_id"))
_GUEST_HOSTS = _GUESTS.distinct()
_A_GUEST_ON = _GUESTS.where(
    _b.host == bindparam("host"), segments.c.network_id.in_(bindparam("ids"))
).limit(1)
_MAY_RUN = union(
    _LINUX_GUESTS.where(segments.c.network_id.in_(bindparam("ids"))),
    select(router_hosts.c.host).where(router_hosts.c.router_id == bindparam("router_id")),
    select(agents.c.host).where(agents.c.network_host),
)
_BOUND = select(_b.port_id, _b.central).where(
    _b.port_id.in_(bindparam("ids")), _b.host == bindparam("host")
)
_MARK = update(routers).where(routers.c.id == bindparam("key"))


def lock(ctx: Context, router_id: str, inner: Collection[str], outer: Collection[str]) -> None:
    """All that a change to a router may touch, given any networks that it is to join."""
    if ctx.tx.postgres:
        found = wiring.read_all(ctx, [router_id]).values()
        ids = [*inner, *(each.network_id for wired in found for each in wired.interfaces)]
        ctx.lock_hosts(*(row.host for row in ctx.tx.all(_MAY_RUN, ids=ids, router_id=router_id)))
        wiring.take(ctx, [router_id], *inner, *outer)


def has_guest_on(ctx: Context, router_id: str, host: str, network_ids: Iterable[str]) -> bool:
    return bool(ctx.tx.all_among(_A_GUEST_ON, network_ids, router_id=router_id, host=host))


def everywhere(ctx: Context, wired: Wiring, chosen: Collection[choice.Rank] | None = None) -> None:
    """After a change to the router itself. Each of its hosts is told."""
    id = wired.router.id
    rows = ctx.tx.all(_GUEST_HOSTS, router_id=id) if wired.router.distributed else ()
    central, guests = _choose(ctx, wired, chosen), {row.host for row in rows}
    found = homes.of_router(ctx, id)
    ctx.lock_hosts(*central, *guests, *found)
    _settle(ctx, wired, found, central | guests, central, retell=True)
    _conclude(ctx, wired, None)


def on_hosts(ctx: Context, wired: Wiring, hosts: Collection[str], *, choose: bool = False) -> None:
    """After a change to these hosts, or to their guests. No other is touched, unless chosen."""
    id = wired.router.id
    central = before = set(homes.central(ctx, id))
    if choose:
        central = _choose(ctx, wired, None)
        hosts = {*hosts, *before, *central}
    ctx.lock_hosts(*hosts)
    distributed = wired.router.distributed
    networks = wired.network_ids if distributed else ()
    wanted = {host for host in hosts if host in central or has_guest_on(ctx, id, host, networks)}
    retell = wired.router.ha and central != before
    _settle(ctx, wired, homes.of_router(ctx, id, hosts), wanted, central, retell=retell)
    _conclude(ctx, wired, hosts if distributed and not choose else None)


def nowhere(ctx: Context, wired: Wiring) -> None:
    _settle(ctx, wired, homes.of_router(ctx, wired.router.id), (), (), retell=False)


def _choose(ctx: Context, wired: Wiring, chosen: Collection[choice.Rank] | None) -> set[str]:
    if chosen is None:
        chosen = choice.ranked(ctx, wired)[: choice.wanted(wired)]
    ctx.tx.run(_MARK, key=wired.router.id, waiting=choice.could_be_better(wired, chosen))
    return {rank.host for rank in chosen}


def _conclude(ctx: Context, wired: Wiring, hosts: Iterable[str] | None) -> None:
    translations.review(ctx, wired, translations.of_router(ctx, wired.router.id, hosts))
    standing.refresh(ctx, wired)


def _settle(
    ctx: Context,
    wired: Wiring,
    found: dict[str, Home],
    wanted: Collection[str],
    central: Collection[str],
    *,
    retell: bool,
) -> None:
    for home in found.values():  # First, as an address that one frees may be the last.
        if home.host not in wanted:
            _leave(ctx, wired, home)
    for host in sorted(wanted):
        old = found.get(host)
        blank = old or Home(router_id=wired.router.id, host=host)
        home = replace(blank, central=host in central, fault="", fault_detail="", starved_on=None)
        home, gained = _bind_interfaces(ctx, wired, home)
        home = _bind_gateway(ctx, wired, home)
        if retell or gained or home != old:
            homes.tell(ctx, home, is_new=old is None)
        if old and old.gateway_id and old.gateway_id != home.gateway_id:
            external.let_go(ctx, old.gateway_id, host)


def _leave(ctx: Context, wired: Wiring, home: Home) -> None:
    homes.remove(ctx, home)
    for port_id in sorted({each.port_id for each in wired.interfaces}):
        presence.detach(ctx, records.port(ctx.tx, port_id), home.host)
    if home.gateway_id:
        external.let_go(ctx, home.gateway_id, home.host)


def _bind_interfaces(ctx: Context, wired: Wiring, home: Home) -> tuple[Home, bool]:
    """Also says whether the set of them may have changed."""
    needs = {each.port_id: each.segment_id for each in wired.interfaces}
    bound = {row.port_id: row.central for row in ctx.tx.all_among(_BOUND, needs, host=home.host)}
    for port_id, segment_id in needs.items():
        if bound.get(port_id) != home.central:
            port = records.port(ctx.tx, port_id)
            try:
                presence.attach(
                    ctx, port, home.host, "router", central=home.central, segment_id=segment_id
                )
            except BindingFailed as error:
                home = replace(home, fault="partial", fault_detail=status.plain(str(error)))
    return home, len(bound) < len(needs)


def _bind_gateway(ctx: Context, wired: Wiring, home: Home) -> Home:
    router, home = wired.router, replace(home, gateway_id=None, gateway_segment="")
    if router.external_network_id is None:
        return home
    try:
        if router.gateway_port_id:
            own = records.port(ctx.tx, router.gateway_port_id)
            segment_id = external.segment_of(ctx, own)
            row = presence.on_host(ctx, own.id, home.host)
            if row and segment_id not in (None, row.segment_id):
                presence.detach(ctx, own, home.host)
                own = records.port(ctx.tx, own.id)
            presence.attach(ctx, own, home.host, "gateway", segment_id=segment_id)
            home = replace(home, gateway_id=own.id, gateway_segment=segment_id or "")
            enough = bool(own.fixed_ips)
        else:
            edge, segment_id, enough = external.edge_on(ctx, router.external_network_id, home.host)
            home = replace(home, gateway_id=edge.id if edge else None, gateway_segment=segment_id)
    except BindingFailed as error:
        return replace(home, fault="no_uplink", fault_detail=status.plain(str(error)))
    if enough:
        return home
    why = f"Network {router.external_network_id} has no address for it."
    return replace(
        home, fault="no_address", fault_detail=why, starved_on=router.external_network_id
    )
