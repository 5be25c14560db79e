"""What hosts are told of routers, and what the server makes of their reports."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from ipaddress import ip_address, ip_network

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import status
from quantum.core.context import Context
from quantum.core.routing import homes, standing, translations, wiring
from quantum.core.routing.homes import Home
from quantum.core.routing.wiring import Wiring
from quantum.db import records
from quantum.db.tables import bindings
from quantum.db.tables.routing import floating_ips, router_hosts
from quantum.model import FloatingIp
from quantum.model.hostrouter import HostFloatingIp, HostRouter, RouterReport, Surrender

_f = floating_ips.c
_DIVERTED = select(_f.port_id, _f.divert_to).where(
    _f.port_id.in_(bindparam("ids")), _f.divert_to != ""
)
_FLOATING = (
    select(floating_ips)
    .where(_f.router_id.in_(bindparam("ids")), _f.host == bindparam("host"))
    .order_by(_f.id)
)
_BOUND = select(bindings.c.port_id).where(
    bindings.c.port_id.in_(bindparam("ids")), bindings.c.host == bindparam("host")
)
_HOSTS = (
    select(router_hosts.c.router_id, router_hosts.c.host)
    .where(router_hosts.c.router_id.in_(bindparam("ids")))
    .order_by(router_hosts.c.host)
)


def on_host(ctx: Context, host: str, ids: Collection[str] | None) -> Sequence[HostRouter]:
    """Those of these routers that the host runs or, given None, all that it runs."""
    here = homes.on_host(ctx, host, ids)
    found = wiring.read_all(ctx, sorted(here))
    port_ids = {each.port_id for wired in found.values() for each in wired.interfaces}
    bound = {row.port_id for row in ctx.tx.all_among(_BOUND, port_ids, host=host)}
    distributed = {id for id, wired in found.items() if wired.router.distributed}
    rows = [
        *ctx.tx.all_among(_FLOATING, distributed, host=host),
        *ctx.tx.all_among(_FLOATING, found.keys() - distributed, host=""),
    ]
    candidates = records.convert(rows, FloatingIp)
    segments = translations.segments_of(ctx, candidates)
    floating, pairs = defaultdict(list), defaultdict(list)
    for each in candidates:
        if translations.can_hold(here[each.router_id or ""], segments[each.subnet_id]):
            floating[each.router_id].append(each)
    for row in ctx.tx.all_among(_HOSTS, (id for id, wired in found.items() if wired.router.ha)):
        pairs[row.router_id].append(row.host)
    return [_told(found[id], here[id], bound, floating[id], pairs[id]) for id in sorted(found)]


def diversions(ctx: Context, port_ids: Collection[str]) -> dict[str, str]:
    """`HostPort.divert_to`, for those of these ports that have one."""
    return {row.port_id: row.divert_to for row in ctx.tx.all_among(_DIVERTED, port_ids)}


def observe(
    ctx: Context, host: str, reports: Sequence[RouterReport], surrenders: Sequence[Surrender]
) -> None:
    """Take a host's word for the routers that it runs, and the floating IPs that it has left."""
    by_router = {status.plain(report.router_id): report for report in reports}
    here = homes.on_host(ctx, host, by_router)
    own = [id for id, home in here.items() if _may_be_news(home, by_router[id])]
    left = translations.by_id(ctx, {status.plain(each.floating_ip_id) for each in surrenders})
    wiring.lock_routers(ctx, *own, *(each.router_id for each in left))
    for router_id, place in {(each.router_id, each.host) for each in left if each.router_id}:
        for home in translations.homes_at(ctx, router_id, place):
            if home.host != host:
                homes.tell(ctx, home)
    found = wiring.read_all(ctx, own)
    for id, old in homes.on_host(ctx, host, own).items():
        report, wired = by_router[id], found[id]
        its = translations.of_router(ctx, id, [host if wired.router.distributed else ""])
        working = frozenset(report.floating_ips) & {each.id for each in its}
        if report.serial != old.serial:  # They may lead elsewhere by now. Another report will come.
            working &= old.working
        reason = status.plain(report.reason) if wired.router.admin_state_up else ""
        new = replace(old, state=report.state, reason=reason, working=working)
        if new == old:
            continue
        homes.save(ctx, new)
        if (new.state, new.reason) != (old.state, old.reason):
            standing.refresh(ctx, wired)
        else:
            its = [each for each in its if each.id in new.working ^ old.working]
        translations.review(ctx, wired, its)


def _may_be_news(home: Home, report: RouterReport) -> bool:
    """A router's many hosts need not queue for its lock to say that all is as well as it was."""
    details = (home.reason, home.working, report.reason, report.floating_ips)
    return home.state != report.state or any(details)


def _told(
    wired: Wiring,
    home: Home,
    bound: Collection[str],
    floating: Sequence[FloatingIp],
    hosts: Sequence[str],
) -> HostRouter:
    router = wired.router
    absent = [ip_network(each.cidr) for each in wired.interfaces if each.port_id not in bound]

    def reaches(address: str | None) -> bool:
        return not any(ip_address(address or "") in cidr for cidr in absent)

    return HostRouter(
        id=router.id,
        mode=router.mode,
        admin_state_up=router.admin_state_up,
        interfaces=tuple(sorted({i.port_id for i in wired.interfaces if i.port_id in bound})),
        gateway=home.gateway_id or "",
        enable_snat=router.enable_snat,
        routes=tuple(route for route in router.routes if reaches(route.nexthop)),
        floating_ips=tuple(
            HostFloatingIp(
                id=each.id,
                address=each.floating_ip_address,
                fixed_address=each.fixed_ip_address or "",
                port_id=each.port_id or "",
                diverted=bool(each.divert_to),
                masqueraded=each.masqueraded,
            )
            for each in floating
            if reaches(each.fixed_ip_address)
        ),
        hosts=tuple(hosts),
        routed=wired.routed,
        serial=home.serial,
    )
