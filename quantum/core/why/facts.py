"""Reads what should be along a path. It costs the same in a cloud of any size."""

from collections.abc import Collection, Sequence
from ipaddress import ip_address, ip_network

from sqlalchemy import Text, bindparam, cast, func, or_, select

from quantum.core import bindings, status
from quantum.core.context import Context
from quantum.core.routing import homes, translations, wiring
from quantum.core.security import store
from quantum.core.security.meanings import normalised
from quantum.core.why.case import Case, Gateway, Guest, HostFacts, Service, called, within
from quantum.core.why.subjects import ANYONE, Choice
from quantum.db import records, tables
from quantum.db.tables.routing import floating_ips, router_interfaces, routers
from quantum.db.tables.security import groups, members
from quantum.errors import HTTPBadRequest
from quantum.model import Port, Segment, Subnet, filters
from quantum.model.resources import tap_name

_agents, _bindings, _ports = tables.agents.c, tables.bindings.c, tables.ports.c
_floating = floating_ips.c
_HOSTS = select(*_agents["host", "heard_at", "runs_services"]).where(
    _agents.host.in_(bindparam("ids"))
)
_STRAYS = select(*_agents["host", "strays"]).order_by(_agents.host)
_WITNESS = (
    select(_agents.host)
    .join_from(tables.carriers, tables.agents, tables.carriers.c.host == _agents.host)
    .where(tables.carriers.c.segment_id == bindparam("segment_id"), tables.carriers.c.ports > 0)
    .where(_agents.runs_services, _agents.heard_at > bindparam("since"))
    .order_by(_agents.network_host.desc(), _agents.host)
    .limit(1)
)
_DHCP = select(_bindings.host, _bindings.wired, _bindings.reason).where(
    _bindings.segment_id == bindparam("segment_id"), _bindings.role == "dhcp"
)
_SIBLING = select(_ports.id).where(
    _ports.device_id == bindparam("device_id"),
    _ports.project_id == bindparam("project_id"),
    _ports.id != bindparam("id"),
)
_ROUTERS_ON = select(router_interfaces.c.router_id).where(
    router_interfaces.c.subnet_id.in_(bindparam("ids"))
)
_ROUTERS_OF = select(routers.c.id).where(routers.c.project_id == bindparam("project_id")).limit(2)
_EXTERNAL = (
    select(*tables.networks.c["id", "is_default"])
    .where(tables.networks.c.external)
    .order_by(tables.networks.c.is_default.desc())
    .limit(2)
)
_SPARE_FLOATING = (
    select(_floating.floating_network_id, func.min(_floating.floating_ip_address).label("address"))
    .where(_floating.project_id == bindparam("project_id"), _floating.port_id.is_(None))
    .group_by(_floating.floating_network_id)
)
_HELD = select(tables.addresses.c.port_id).where(
    tables.addresses.c.subnet_id.in_(bindparam("ids")),
    tables.addresses.c.ip_address == bindparam("address"),
)
_GROUP_NAMES = select(groups.c.id, groups.c.name).where(groups.c.id.in_(bindparam("ids")))
_HOLDERS = select(tables.addresses.c.port_id).where(
    tables.addresses.c.ip_address.in_(bindparam("addresses"))
)
_LIKELY_MEMBERS = select(tables.ports).where(
    _ports.id.in_(select(members.c.port_id).where(members.c.group_id.in_(bindparam("ids")))),
    or_(_ports.id.in_(_HOLDERS), cast(_ports.allowed_address_pairs, Text) != "[]"),
)


def gather(ctx: Context, to: Choice, origin: Choice | None, service: Service | None) -> Case:
    version = _version(to, origin)
    target = _guest(ctx, to.port, to.address, version) if to.port else None
    source = _guest(ctx, origin.port, origin.address, version) if origin and origin.port else None
    floating = to.floating
    if target and not source:
        floating = floating or next(iter(target.floating), None)
    if origin is None and (service or floating):
        origin = Choice()
    elif origin and not service:
        service = Service("icmp")
    source_address = (origin.address or ANYONE[version]) if origin else ""
    if source:
        source_address = source.address
    if floating and target and not to.floating and target.next_hop(source_address) == "":
        floating = None
    target_address = target.address if target else to.address or ANYONE[version]
    guests = [each for each in (source, target) if each]
    gateways = _gateways(ctx, guests)
    names = {
        name for guest in guests for name in (guest.host, guest.witness, guest.dhcp_host or "")
    }
    names.update(name for gateway in gateways for name in gateway.homes)
    used = {id for guest in guests for id in guest.port.security_groups}
    rules = store.rules_of(ctx, used)
    remotes = {r.remote_group_id for its in rules.values() for r in its if r.remote_group_id}
    externals = ctx.tx.all(_EXTERNAL)
    return Case(
        caller=ctx.caller,
        now=ctx.tx.now,
        version=version,
        service=service,
        source=source,
        source_address=source_address,
        target=target,
        target_address=floating.floating_ip_address if floating else target_address,
        floating=floating,
        asked_by_fixed=bool(to.port and to.address and not to.floating),
        gateways=gateways,
        hosts={
            row.host: HostFacts(
                row.heard_at > ctx.alive_since, ctx.tx.seconds - row.heard_at, row.runs_services
            )
            for row in ctx.tx.all_among(_HOSTS, names)
        },
        groups={
            id: filters.Group(id=id, rules=tuple(map(normalised, its))) for id, its in rules.items()
        },
        group_names={row.id: row.name for row in ctx.tx.all_among(_GROUP_NAMES, used)},
        members=_members(ctx, remotes, [source_address, target_address]),
        external_id=(
            externals[0].id if externals and (externals[0].is_default or not externals[1:]) else ""
        ),
        spare_router_id=_spare_router(ctx, guests),
        spare_floating=_spare_floating(ctx, target) if target and not floating else {},
        target_is_free=not (target or floating) and _is_free(ctx, gateways, target_address),
    )


def _version(to: Choice, origin: Choice | None) -> int:
    ends = [each for each in (to, origin) if each]
    named = {ip_address(each.address).version for each in ends if each.address}
    if len(named) > 1:
        raise HTTPBadRequest("One address is IPv4 and the other IPv6. Give two of one kind.")
    held = [
        {ip_address(fixed.ip_address).version for fixed in each.port.fixed_ips}
        for each in ends
        if each.port and each.port.fixed_ips
    ]
    return min(named or {4, 6}.intersection(*held) or {4})


def _guest(ctx: Context, port: Port, address: str, version: int) -> Guest:
    network = records.network(ctx.tx, port.network_id)
    subnets = {each.id: each for each in records.subnets_of(ctx.tx, port.network_id)}
    floating = translations.of_ports(ctx, [port.id])
    exposed = {each.fixed_ip_address for each in floating}
    usable = [f for f in port.fixed_ips if subnets[f.subnet_id].ip_version == version]
    fixed = max(
        usable, key=lambda f: (f.ip_address == address, f.ip_address in exposed), default=None
    )
    subnet = subnets[fixed.subnet_id] if fixed else None
    row = bindings.of_port(ctx, port.id).get(port.host)
    home = row.segment_id if row else subnet and subnet.segment_id
    segment = next((each for each in network.segments if each.id == home), network.segments[0])
    linux = bool(row and ctx.tx.all_among(_HOSTS, [row.host])[0].runs_services)
    witness = ctx.tx.scalar(_WITNESS, segment_id=segment.id, since=ctx.alive_since)
    dhcp_host, dhcp_fault = _dhcp(ctx, segment, [*subnets.values()], linux)
    owner = {"device_id": port.device_id, "project_id": port.project_id}
    return Guest(
        port=port,
        network=network,
        segment=segment,
        subnet=subnet,
        address=fixed.ip_address if fixed else "",
        host=port.host if row else "",
        found_on="" if row and row.wired else _found_on(ctx, port, bound=bool(row)),
        witness=port.host if linux else witness or "",
        held=bool(row and row.wired and status.standings(ctx, [row])[0].status != "ACTIVE"),
        dhcp_host=dhcp_host,
        dhcp_fault=dhcp_fault,
        floating=[
            each
            for each in floating
            if fixed and each.fixed_ip_address == fixed.ip_address
            if ctx.caller.owns(each.project_id)
        ],
        other_nics=bool(port.device_id and ctx.tx.first(_SIBLING, id=port.id, **owner)),
    )


def _found_on(ctx: Context, port: Port, *, bound: bool) -> str:
    if not (bound or ctx.caller.is_admin):
        return ""
    rows, short = ctx.tx.all(_STRAYS), port.host.partition(".")[0].lower()
    names = [r.host for r in rows if any(s["device"] == tap_name(port.id) for s in r.strays)]
    if not (names or bound):
        names = [r.host for r in rows if r.host.partition(".")[0].lower() == short]
    return str(names[0]) if len(names) == 1 and names[0] != port.host else ""


def _dhcp(
    ctx: Context, segment: Segment, subnets: Sequence[Subnet], linux: bool
) -> tuple[str | None, str]:
    here = [each for each in subnets if each.segment_id in (None, segment.id) and each.enable_dhcp]
    if linux and all(each.distributed for each in here):
        return None, ""
    row = ctx.tx.first(_DHCP, segment_id=segment.id)
    return (row.host, "" if row.wired else row.reason) if row else ("", "")


def _spare_router(ctx: Context, guests: Sequence[Guest]) -> str:
    rows = ctx.tx.all(_ROUTERS_OF, project_id=guests[-1].port.project_id) if guests else ()
    if len(rows) != 1:
        return ""
    clashes = (
        ip_network(each.cidr).overlaps(ip_network(guest.subnet.cidr))
        for each in wiring.read(ctx, rows[0].id).interfaces
        for guest in guests
        if guest.subnet and guest.subnet.id != each.subnet_id
    )
    return "" if any(clashes) else str(rows[0].id)


def _spare_floating(ctx: Context, guest: Guest) -> dict[str, str]:
    rows = ctx.tx.all(_SPARE_FLOATING, project_id=guest.port.project_id)
    return {row.floating_network_id: row.address for row in rows}


def _is_free(ctx: Context, gateways: Sequence[Gateway], address: str) -> bool:
    ids = {s.id for each in gateways for s in each.external_subnets if within(address, s.cidr)}
    return bool(ids) and not ctx.tx.all_among(_HELD, ids, address=address)


def _gateways(ctx: Context, guests: Sequence[Guest]) -> list[Gateway]:
    rows = ctx.tx.all_among(_ROUTERS_ON, (guest.subnet.id for guest in guests if guest.subnet))
    found = []
    for id, (router, interfaces) in sorted(
        wiring.read_all(ctx, {r.router_id for r in rows}).items()
    ):
        its = homes.of_router(ctx, id, [guest.host for guest in guests]) | homes.central(ctx, id)
        outer = records.ports_by_id(ctx.tx, filter(None, (h.gateway_id for h in its.values())))
        external = router.external_network_id
        own = ctx.caller.owns(router.project_id)
        found.append(
            Gateway(
                router=router,
                name=f"router {called(router)}" if own else "the subnet's router",
                interfaces=interfaces,
                homes=its,
                external=records.network(ctx.tx, external) if external else None,
                external_subnets=records.subnets_of(ctx.tx, external) if external else (),
                outer_ports={
                    host: outer[home.gateway_id]
                    for host, home in its.items()
                    if home.gateway_id in outer
                },
            )
        )
    return found


def _members(
    ctx: Context, group_ids: Collection[str], addresses: Sequence[str]
) -> list[filters.Member]:
    found = records.as_ports(
        ctx.tx, ctx.tx.all_among(_LIKELY_MEMBERS, group_ids, addresses=addresses)
    )
    held = {
        port.id: [
            *(fixed.ip_address for fixed in port.fixed_ips),
            *(pair.ip_address for pair in port.allowed_address_pairs),
        ]
        for port in found
    }
    return [filters.member(id, p.id, held[p.id]) for p in found for id in p.security_groups]
