"""Decides where a floating IP lives, how its guest's replies come back, and how it stands."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from ipaddress import ip_address, ip_network

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import journal
from quantum.core.context import Context
from quantum.core.routing import homes, standing, wiring
from quantum.core.routing.homes import Home
from quantum.core.routing.wiring import Interface, Wiring
from quantum.db import records
from quantum.db.tables import agents, bindings, ports, subnets
from quantum.db.tables.routing import floating_ips
from quantum.db.tables.security import virtual_addresses
from quantum.model import FloatingIp

UNUSED = "It is not associated. Set its port_id."
_NO_HOST = (
    "Its port is on no Linux host, and no network host can serve it. Bind the port, or have an "
    "admin set [agent] network_host on a host."
)
VIRTUAL = (
    "Its address is an allowed pair of guests on other hosts, whose replies a distributed router "
    "cannot translate. Use a router that is not distributed."
)

_c = floating_ips.c
_BY_ID = select(floating_ips).where(_c.id.in_(bindparam("ids")))
_OF_PORTS = select(floating_ips).where(_c.port_id.in_(bindparam("ids"))).order_by(_c.id)
_OF_ROUTER = select(floating_ips).where(_c.router_id == bindparam("router_id")).order_by(_c.id)
_ON_HOSTS = _OF_ROUTER.where(_c.host.in_(bindparam("ids")))
_LINUX_HOSTS = (
    select(bindings.c.port_id, bindings.c.host)
    .join_from(bindings, agents, agents.c.host == bindings.c.host)
    .where(bindings.c.port_id.in_(bindparam("ids")), bindings.c.active, agents.c.runs_services)
)
_BOUND = (
    select(bindings.c.host, ports.c.network_id)
    .join_from(bindings, ports)
    .where(bindings.c.port_id == bindparam("port_id"))
)
_v = virtual_addresses.c
_HELD_ELSEWHERE = (
    select(_v.port_id)
    .join_from(virtual_addresses, bindings, bindings.c.port_id == _v.port_id)
    .join(agents, agents.c.host == bindings.c.host)
    .join(ports, ports.c.network_id == _v.network_id)
    .where(ports.c.id == bindparam("port_id"), ports.c.host == "")
    .where(_v.ip_address == bindparam("address"), agents.c.runs_services)
    .where(bindings.c.active, bindings.c.host != bindparam("host"))
    .limit(1)
)
_SEGMENTS = select(subnets.c.id, subnets.c.segment_id).where(subnets.c.id.in_(bindparam("ids")))

Pair = tuple[FloatingIp | None, FloatingIp]
"""As it is stored, if it is, and as it is to be."""


def by_id(ctx: Context, ids: Iterable[str]) -> list[FloatingIp]:
    return records.convert(ctx.tx.all_among(_BY_ID, ids), FloatingIp)


def of_ports(ctx: Context, port_ids: Iterable[str]) -> list[FloatingIp]:
    return records.convert(ctx.tx.all_among(_OF_PORTS, port_ids), FloatingIp)


def of_router(ctx: Context, router_id: str, hosts: Iterable[str] | None = None) -> list[FloatingIp]:
    if hosts is None:
        return records.convert(ctx.tx.all(_OF_ROUTER, router_id=router_id), FloatingIp)
    return records.convert(ctx.tx.all_among(_ON_HOSTS, hosts, router_id=router_id), FloatingIp)


def interface_for(wired: Wiring, fixed_address: str | None) -> Interface:
    address = ip_address(fixed_address or "")
    return next(each for each in wired.interfaces if address in ip_network(each.cidr))


def segments_of(ctx: Context, found: Iterable[FloatingIp]) -> dict[str, str | None]:
    """By the id of each one's subnet."""
    rows = ctx.tx.all_among(_SEGMENTS, {each.subnet_id for each in found})
    return {row.id: row.segment_id for row in rows}


def homes_at(ctx: Context, router_id: str, host: str) -> Iterable[Home]:
    """Where a floating IP with this router and `host` lives."""
    found = homes.of_router(ctx, router_id, [host]) if host else homes.central(ctx, router_id)
    return found.values()


def can_hold(home: Home, segment_id: str | None) -> bool:
    return bool(home.gateway_id) and segment_id in (None, home.gateway_segment)


def review(ctx: Context, wired: Wiring, found: Iterable[FloatingIp]) -> None:
    """Decide again for these of a router's. The caller holds its lock."""
    _store(ctx, wired, [(each, each) for each in found])


def review_ports(ctx: Context, port_ids: Collection[str]) -> None:
    """Decide again for all of these ports'. The caller holds their networks' locks."""
    router_ids = {each.router_id for each in of_ports(ctx, port_ids) if each.router_id}
    if router_ids:
        wiring.lock_routers(ctx, *router_ids)
        found = of_ports(ctx, port_ids)
        for id, wired in wiring.read_all(ctx, router_ids).items():
            review(ctx, wired, (each for each in found if each.router_id == id))


def store(ctx: Context, old: FloatingIp | None, new: FloatingIp) -> None:
    """Store a new floating IP, or one whose association may have changed."""
    wiring.lock_routers(ctx, old.router_id if old else None, new.router_id)
    if old and old.router_id != new.router_id:
        _retell(ctx, [old])
    if new.router_id:
        _store(ctx, wiring.read(ctx, new.router_id), [(old, new)])
    else:
        idle = replace(new, host="", divert_to="", masqueraded=False)
        _write(ctx, old, replace(idle, status="DOWN", status_reason=UNUSED))
    review_ports(ctx, {each.port_id for each in (old, new) if each and each.port_id})


def unassociated(floating: FloatingIp) -> FloatingIp:
    return replace(floating, port_id=None, fixed_ip_address=None, router_id=None)


def remove(ctx: Context, old: FloatingIp) -> None:
    _retell(ctx, [old])
    _redirect(ctx, old)
    journal.remove(ctx, old)
    review_ports(ctx, [old.port_id] if old.port_id else [])


def _store(ctx: Context, wired: Wiring, pairs: Sequence[Pair]) -> None:
    if not pairs:
        return
    router, port_ids = wired.router, {new.port_id or "" for _, new in pairs}
    guests = {row.port_id: row.host for row in ctx.tx.all_among(_LINUX_HOSTS, port_ids)}
    chosen = homes.central(ctx, router.id)
    known = chosen | homes.of_router(ctx, router.id, set(guests.values()))
    segments = segments_of(ctx, (new for _, new in pairs))
    ids = {new.id for _, new in pairs}
    # A guest's frames can be sent to just one router, and would then miss any other.
    torn = {
        each.port_id
        for each in of_ports(ctx, port_ids)
        if each.router_id != router.id and each.id not in ids
    }
    moved = []
    for old, new in pairs:
        guest_host = guests.get(new.port_id, "")
        host = (guest_host or next(iter(chosen), "")) if router.distributed else ""
        its = [known[name] for name in ([host] if router.distributed else chosen) if name in known]
        holders = [home for home in its if can_hold(home, segments[new.subnet_id])]
        interface = interface_for(wired, new.fixed_ip_address)
        masqueraded = not interface.is_gateway and (not guest_host or new.port_id in torn)
        # With no router there to take them, diverted frames would be lost.
        diverted = holders and router.admin_state_up and not (interface.is_gateway or masqueraded)
        divert_to = interface.mac_address if diverted else ""
        new = replace(new, host=host, masqueraded=masqueraded, divert_to=divert_to)
        stays = old is not None and _as_told(old) == _as_told(new)
        if not stays:
            moved += [each for each in (old, new) if each and each.router_id == router.id]
        works = stays and any(new.id in home.working and not home.lost for home in holders)
        reason = "" if works and router.admin_state_up else _why_not(wired, its, holders)
        if router.distributed and not guest_host and _is_held_elsewhere(ctx, new):
            reason = VIRTUAL
        _write(ctx, old, replace(new, status="DOWN" if reason else "ACTIVE", status_reason=reason))
    _retell(ctx, moved)


def _is_held_elsewhere(ctx: Context, floating: FloatingIp) -> bool:
    """See `quantum.core.routing.virtual`."""
    place = {"port_id": floating.port_id, "address": floating.fixed_ip_address}
    return ctx.tx.first(_HELD_ELSEWHERE, **place, host=floating.host) is not None


def _as_told(each: FloatingIp) -> tuple[object, ...]:
    target = (each.router_id, each.port_id, each.fixed_ip_address)
    return *target, each.host, each.divert_to, each.masqueraded


def _why_not(wired: Wiring, its: Sequence[Home], holders: Sequence[Home]) -> str:
    if not wired.router.admin_state_up:
        return standing.DISABLED
    if not its:
        return _NO_HOST if wired.router.distributed else standing.NO_NETWORK_HOST
    troubles = [standing.trouble(home) for home in holders or its]
    if all(name not in ("", "partial") for name in troubles):
        return standing.TROUBLES[troubles[0]]
    return "Waiting for its host." if holders else standing.TROUBLES["no_uplink"]


def _write(ctx: Context, old: FloatingIp | None, new: FloatingIp) -> None:
    if old is None or (old.port_id, old.divert_to) != (new.port_id, new.divert_to):
        _redirect(ctx, old)
        _redirect(ctx, new)
    if old:
        journal.change(ctx, old, new)
    else:
        journal.add(ctx, new)


def _redirect(ctx: Context, floating: FloatingIp | None) -> None:
    if floating and floating.port_id and floating.divert_to:
        for row in ctx.tx.all(_BOUND, port_id=floating.port_id):
            journal.tell_host(ctx, row.host, row.network_id, floating.port_id)


def _retell(ctx: Context, moved: Iterable[FloatingIp]) -> None:
    """Tell the hosts where these live, and forget what they last said of them."""
    by_place = defaultdict(set)
    for each in moved:
        if each.router_id:
            by_place[each.router_id, each.host].add(each.id)
    for (router_id, host), ids in by_place.items():
        for home in homes_at(ctx, router_id, host):
            homes.tell(ctx, replace(home, working=home.working - ids))
