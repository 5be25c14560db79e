"""Finds an instance's NICs, and works out how its guest should configure each."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address, ip_network
from typing import Literal

from msgspec import Struct
from sqlalchemy import bindparam, func, select

from quantum.core import crud, dhcp, dhcp_fields, room
from quantum.core.context import Context
from quantum.core.ports import PORTS
from quantum.db import records
from quantum.db.tables import ports, vifs
from quantum.errors import HTTPBadRequest, InstanceNotFound, IpAddressGenerationFailure
from quantum.hints import shown
from quantum.model import FixedIp, Port, Subnet

MAX_NICS = 64
# The best is under, and the rest are over, the 100 that guests usually give a route from DHCP.
_METRICS = (50, *range(200, 100 * (MAX_NICS + 2), 100))
_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}

Method = Literal["static", "dhcp", "slaac", "dhcpv6-stateless", "dhcpv6-stateful"]

_OF_DEVICE = (
    select(ports)
    .outerjoin(vifs, vifs.c.port_id == ports.c.id)
    .where(
        ports.c.device_id == bindparam("device_id"), ~ports.c.device_owner.startswith("network:")
    )
    .order_by(func.coalesce(vifs.c.queued_at, ports.c.made_at), vifs.c.position, ports.c.id)
)
_OF_PROJECT = _OF_DEVICE.where(ports.c.project_id == bindparam("project_id"))
_BESIDE = _OF_PROJECT.where(
    ports.c.vouched == bindparam("vouched"),
    (ports.c.host == "") | (ports.c.host == bindparam("host")),
).limit(MAX_NICS)


class Route(Struct, frozen=True):
    destination: str
    nexthop: str | None
    """None if the destination is on the link."""
    off_subnet: bool = False
    """The guest must be told that the next hop is on the link."""

    @property
    def is_default(self) -> bool:
        return self.destination in _EVERYWHERE.values()


class Assignment(Struct, frozen=True, kw_only=True):
    """One way in which a NIC gets an address."""

    version: int
    method: Method
    address: str = ""
    """With its prefix length. Only a static one has it."""
    routes: tuple[Route, ...] = ()
    nameservers: tuple[str, ...] = ()


class Nic(Struct, frozen=True, kw_only=True):
    name: str
    port_id: str
    network_id: str
    mac_address: str
    mtu: int
    domain: str
    metric: int | None
    """Of all its routes. None for a guest's only NIC."""
    assignments: tuple[Assignment, ...]

    @property
    def methods(self) -> set[Method]:
        return {each.method for each in self.assignments}

    @property
    def nameservers(self) -> list[str]:
        return [*dict.fromkeys(name for each in self.assignments for name in each.nameservers)]


def named(ctx: Context, port_ids: Sequence[str]) -> list[Port]:
    return [crud.show(ctx, PORTS, id) for id in port_ids]


def of_instance(ctx: Context, instance: str, project_id: str, host: str) -> list[Port]:
    """The ports that the caller sees with this `device_id`, in the order in which they came."""
    ctx.caller.require(PORTS.readers, "read ports")
    statement = _OF_PROJECT if project_id else _OF_DEVICE
    rows = ctx.tx.all(
        statement.where(PORTS.seen_by(ctx.caller.role)),
        device_id=instance,
        project_id=project_id,
        **ctx.caller.scope,
    )
    rows = [row for row in rows if not host or row.host in ("", host)]
    # Anyone can give a port of their own any device_id. That must not even raise a doubt.
    projects = {row.project_id for row in rows if row.vouched} or {row.project_id for row in rows}
    rows = [row for row in rows if row.project_id in projects]
    if not rows:
        raise InstanceNotFound(
            f"No port has the device_id {shown(instance)}. Set that, or name the ports."
        )
    if len(projects) > 1:
        raise HTTPBadRequest(
            f"Several projects have an instance {shown(instance)}. Name a project, or the ports."
        )
    if len({row.host for row in rows} - {""}) > 1:
        raise HTTPBadRequest(
            f"Several hosts have an instance {shown(instance)}. Name a host, or the ports."
        )
    if len(rows) > MAX_NICS:
        raise HTTPBadRequest(f"The instance has over {MAX_NICS} ports. Name those that you want.")
    return records.as_ports(ctx.tx, rows)


def beside(ctx: Context, port: Port) -> list[Port]:
    """The NICs of the guest that has this one. Guests on different hosts may share a name."""
    if not port.device_id:
        return [port]
    same = {key: getattr(port, key) for key in ("device_id", "project_id", "vouched", "host")}
    found = records.as_ports(ctx.tx, ctx.tx.all(_BESIDE, **same))
    return found if port in found else [*found, port]


def plan(ctx: Context, its_ports: Sequence[Port], *, static: bool = False) -> list[Nic]:
    ranked = sorted(its_ports, key=lambda port: not port.preferred_gateway)
    several = len(its_ports) > 1
    nics = []
    for number, port in enumerate(its_ports):
        network = records.network(ctx.tx, port.network_id)
        nics.append(
            Nic(
                name=f"eth{number}",
                port_id=port.id,
                network_id=network.id,
                mac_address=port.mac_address,
                mtu=network.mtu,
                domain=dhcp_fields.domain_of(ctx, network.dns_domain),
                metric=_METRICS[ranked.index(port)] if several else None,
                assignments=tuple(_assignments(ctx, port, static, several)),
            )
        )
    return nics


def check_addressed(its_ports: Sequence[Port], nics: Sequence[Nic]) -> None:
    for port, nic in zip(its_ports, nics, strict=True):
        if room.is_waiting(port) and not nic.assignments:
            raise IpAddressGenerationFailure(
                f"Port {port.id} gets its address when it is bound. Set its binding:host_id, "
                "or wait for that, and ask again."
            )


def _method(subnet: Subnet) -> Method:
    if not subnet.enable_dhcp:
        return "static"
    if subnet.ip_version == 4:
        return "dhcp"
    # With no mode, nobody advertises the prefix and the gateway, which DHCPv6 cannot give.
    mode: Method = subnet.ipv6_address_mode or subnet.ipv6_ra_mode or "static"  # type: ignore[assignment]
    return mode


def _assignments(ctx: Context, port: Port, static: bool, several: bool) -> Iterator[Assignment]:
    subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
    if room.is_waiting(port):
        ways = sorted({(subnet.ip_version, _method(subnet)) for subnet in subnets.values()})
        if not static and all(method != "static" for _, method in ways):
            yield from (Assignment(version=version, method=method) for version, method in ways)
        return
    served = dhcp.services(ctx, {dhcp.scope_of(subnet): () for subnet in subnets.values()})
    servers = {f.subnet_id: f.ip_address for each in served.values() for f in each.fixed_ips}
    for version in (4, 6):
        held = [(f, s) for f in port.fixed_ips if (s := subnets[f.subnet_id]).ip_version == version]
        yield from _of_one_version(held, servers, str(ctx.setup.metadata.address), static, several)


def _of_one_version(
    held: Sequence[tuple[FixedIp, Subnet]],
    servers: dict[str, str],
    metadata_address: str,
    static: bool,
    several: bool,
) -> Iterator[Assignment]:
    automatic: dict[Method, Subnet] = {}
    by_hand = []
    for fixed, subnet in held:
        method = "static" if static else _method(subnet)
        # DHCP gives a NIC one address. A guest derives as many as there are prefixes.
        if method == "static" or (method in automatic and not subnet.is_autoconfigured):
            by_hand.append((fixed, subnet))
        else:
            automatic.setdefault(method, subnet)

    routed: set[str] = set()

    def new_routes(subnet: Subnet, hops: dict[str, str | None]) -> tuple[Route, ...]:
        fresh = [_route(to, via, subnet) for to, via in hops.items() if via and to not in routed]
        routed.update(route.destination for route in fresh)
        return tuple(fresh)

    def hops_of(subnet: Subnet) -> dict[str, str | None]:
        hops = {_EVERYWHERE[subnet.ip_version]: subnet.gateway_ip}
        if metadata_address and subnet.ip_version == 4:
            hops[f"{metadata_address}/32"] = servers.get(subnet.id)
        return hops | {route.destination: route.nexthop for route in subnet.host_routes}

    for method, subnet in automatic.items():
        hops = hops_of(subnet)
        if subnet.ip_version == 4:
            new_routes(subnet, hops)  # DHCP hands these out.
            yield Assignment(version=4, method=method)
            continue
        # Advertisements carry no other routes, and rank every NIC's gateway alike.
        if not several and hops[_EVERYWHERE[6]] == subnet.gateway_ip:
            new_routes(subnet, {_EVERYWHERE[6]: hops.pop(_EVERYWHERE[6])})
        routes = tuple(_unsure(route) for route in new_routes(subnet, hops))
        yield Assignment(
            version=6, method=method, routes=routes, nameservers=subnet.dns_nameservers
        )
    for fixed, subnet in by_hand:
        own_server = (servers[subnet.id],) if subnet.id in servers else ()
        yield Assignment(
            version=subnet.ip_version,
            method="static",
            address=f"{fixed.ip_address}/{ip_network(subnet.cidr).prefixlen}",
            routes=new_routes(subnet, hops_of(subnet)),
            nameservers=subnet.dns_nameservers or own_server,
        )


def _route(destination: str, nexthop: str, subnet: Subnet) -> Route:
    hop = ip_address(nexthop)
    if hop.is_unspecified:
        return Route(destination, None)
    near = hop in ip_network(subnet.cidr) or (hop.version == 6 and hop.is_link_local)
    return Route(destination, nexthop, not near)


def _unsure(route: Route) -> Route:
    """The route may be added before the guest has learnt its prefix."""
    remote = route.nexthop and not ip_address(route.nexthop).is_link_local
    return Route(route.destination, route.nexthop, bool(remote))
