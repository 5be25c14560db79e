"""Joins subnets to a router and parts them from it, and edits its routes one by one."""

from collections.abc import Collection, Sequence
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import bindparam, delete, insert, select

from quantum.core import addressing, bindings, crud, journal, presence, status
from quantum.core.access import SERVER, WRITERS
from quantum.core.context import Context
from quantum.core.kinds import Boolean, ListOf, Nullable, Object, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.ports import PORTS
from quantum.core.routing import claims, placement, routers, translations, wiring
from quantum.core.routing.checks import bad
from quantum.core.routing.routers import ROUTERS
from quantum.core.routing.wiring import Interface, Wiring
from quantum.core.subnets import HOST_ROUTE, SUBNETS
from quantum.db import records, tables
from quantum.db.tables.pools import subnetpools
from quantum.db.tables.routing import router_interfaces
from quantum.errors import (
    IpAddressAlreadyAllocated,
    IpAddressGenerationFailure,
    PortInUse,
    RouterInterfaceInUseByFloatingIP,
    RouterInterfaceNotFound,
    RouterInterfaceNotFoundForSubnet,
)
from quantum.model import FixedIp, Port, Router, Subnet

MAX_INTERFACES = 100
_BESIDE = "or set as_gateway to false, for a router beside the subnet's gateway"

_NETWORK_OF = (
    select(tables.subnets.c.network_id)
    .where(tables.subnets.c.id == bindparam("subnet_id"))
    .union(select(tables.ports.c.network_id).where(tables.ports.c.id == bindparam("port_id")))
)
_IS_SHARED = select(subnetpools.c.shared).where(subnetpools.c.id == bindparam("id"))
_INSERT = insert(router_interfaces)
_DELETE = delete(router_interfaces).where(
    router_interfaces.c.router_id == bindparam("router_id"),
    router_interfaces.c.subnet_id == bindparam("subnet_id"),
)


class _Named(NamedTuple):
    subnet_id: str | None = None
    port_id: str | None = None
    as_gateway: bool | None = None


_IDS = {"subnet_id": Nullable(Uuid()), "port_id": Nullable(Uuid())}
TO_ADD = Object(_Named, {**_IDS, "as_gateway": Boolean()}, all_required=False)
TO_REMOVE = Object(_Named, _IDS, all_required=False)
ROUTES = Object(
    lambda routes: routes,
    {"routes": Nullable(ListOf(HOST_ROUTE, routers.MAX_ITEMS, repeats=True), ())},
)


def add(ctx: Context, router_id: str, body: Any, revisions: Collection[int] = ()) -> dict[str, Any]:
    """Attach the subnet or the port that `body` names, as add_router_interface does."""
    named, before = _take(ctx, router_id, TO_ADD, body, revisions)
    if named.port_id and (named.subnet_id or named.as_gateway is not None):
        raise bad("port_id goes with neither subnet_id nor as_gateway. Give it alone")
    if named.port_id:
        port, subnets = _adopt(ctx, before, named.port_id)
    else:
        subnets = [_usable(ctx, before, named.subnet_id or "")]
        port = _new_port(ctx, before.router, subnets[0], named.as_gateway is not False)
    if len(before.interfaces) + len(subnets) > MAX_INTERFACES:
        raise bad(f"a router joins at most {MAX_INTERFACES} subnets. Use another router")
    _store(ctx, router_id, port, subnets)
    _revise(ctx, before)
    return _answer(before.router, port, [subnet.id for subnet in subnets])


def add_new(ctx: Context, before: Wiring, subnets: Sequence[Subnet]) -> None:
    """Be the gateway of subnets that this request has made. The caller holds the router's locks."""
    for subnet in subnets:
        _store(ctx, before.router.id, _new_port(ctx, before.router, subnet, True), [subnet])
    routers.changed(ctx, before)


def remove(
    ctx: Context, router_id: str, body: Any, revisions: Collection[int] = ()
) -> dict[str, Any]:
    """The port is deleted with its last subnet, even if a user made it."""
    named, before = _take(ctx, router_id, TO_REMOVE, body, revisions)
    leaving = _named(before, named)
    for floating in translations.of_router(ctx, router_id):
        interface = translations.interface_for(before, floating.fixed_ip_address)
        if interface in leaving:
            raise RouterInterfaceInUseByFloatingIP(
                f"Router interface for subnet {interface.subnet_id} on router {router_id} cannot "
                "be deleted, as it is required by one or more floating IPs. "
                f"Disassociate them first, such as {floating.floating_ip_address}."
            )
    subnet_ids = [each.subnet_id for each in leaving]
    ctx.tx.run_many(_DELETE, [{"router_id": router_id, "subnet_id": id} for id in subnet_ids])
    port = records.port(ctx.tx, leaving[0].port_id)
    if kept := tuple(fixed for fixed in port.fixed_ips if fixed.subnet_id not in subnet_ids):
        addressing.release(ctx, replace(port, fixed_ips=tuple({*port.fixed_ips} - {*kept})))
        claims.change(ctx, port, replace(port, fixed_ips=kept))
    else:
        claims.remove(ctx, port.id)
    _revise(ctx, before)
    return _answer(before.router, port, subnet_ids)


def edit_routes(
    ctx: Context, router_id: str, body: Any, revisions: Collection[int], *, adding: bool
) -> Router:
    """Adding a route that is there, or removing one that is not, is no error."""
    ctx.caller.require(WRITERS, "change routers")
    given = ROUTES.check("router", body)
    placement.lock(ctx, router_id, (), ())
    router = _own(ctx, router_id, revisions).router
    kept = [route for route in router.routes if adding or route not in given]
    routes = tuple(dict.fromkeys([*kept, *(given if adding else ())]))
    return ROUTERS.update(ctx, router, {"routes": routes})


def _revise(ctx: Context, before: Wiring) -> None:
    """A router's interfaces are not among its fields, but a change to them is a new revision."""
    router = wiring.read(ctx, before.router.id).router
    journal.change(ctx, router, replace(router, revision_number=router.revision_number + 1))
    routers.changed(ctx, before)


def _take(
    ctx: Context, router_id: str, kind: Object, body: Any, revisions: Collection[int]
) -> tuple[_Named, Wiring]:
    ctx.caller.require(WRITERS, "change routers")
    named: _Named = kind.check("the interface", body)
    if not (named.subnet_id or named.port_id):
        raise bad("Either subnet_id or port_id must be specified. Give one")
    rows = ctx.tx.all(_NETWORK_OF, subnet_id=named.subnet_id, port_id=named.port_id)
    placement.lock(ctx, router_id, [row.network_id for row in rows], ())
    return named, _own(ctx, router_id, revisions)


def _store(ctx: Context, router_id: str, port: Port, subnets: Sequence[Subnet]) -> None:
    for subnet, fixed in zip(subnets, port.fixed_ips, strict=True):
        place = {"router_id": router_id, "port_id": port.id, "subnet_id": subnet.id}
        ctx.tx.run(_INSERT, **place, ip_address=fixed.ip_address, vouched=_is_vouched(ctx, subnet))


def _own(ctx: Context, router_id: str, revisions: Collection[int]) -> Wiring:
    ROUTERS.find_row(ctx, router_id)
    wired = wiring.read(ctx, router_id)
    ROUTERS.authorize(ctx, wired.router)
    crud.check_revision(ROUTERS, wired.router, revisions)
    return wired


def _named(wired: Wiring, named: _Named) -> list[Interface]:
    found = [
        each
        for each in wired.interfaces
        if named.port_id in (None, each.port_id) and named.subnet_id in (None, each.subnet_id)
    ]
    start, mend = f"Router {wired.router.id}", "List the ports whose device_id it is."
    if not found and named.subnet_id:
        through = f" with port {named.port_id}" if named.port_id else ""
        raise RouterInterfaceNotFoundForSubnet(
            f"{start} has no interface on subnet {named.subnet_id}{through}. {mend}"
        )
    if not found:
        raise RouterInterfaceNotFound(
            f"{start} does not have an interface with id {named.port_id}. {mend}"
        )
    return found


def _usable(ctx: Context, wired: Wiring, subnet_id: str) -> Subnet:
    subnet = SUBNETS.find(ctx, subnet_id)
    if not ctx.caller.owns(subnet.project_id):
        owner = NETWORKS.find_row(ctx, subnet.network_id).project_id
        ctx.caller.require_owner(owner, "attach this subnet to a router")
    if any(each.subnet_id == subnet.id for each in wired.interfaces):
        raise bad(f"Router already has a port on subnet {subnet.id}. It needs just one")
    return subnet


def _is_vouched(ctx: Context, subnet: Subnet) -> bool:
    """Only an admin can share a pool, so its prefixes are the operator's to hand out."""
    return ctx.caller.is_admin or bool(ctx.tx.scalar(_IS_SHARED, id=subnet.subnetpool_id))


def _new_port(ctx: Context, router: Router, subnet: Subnet, as_gateway: bool) -> Port:
    owner = {"project_id": router.project_id, "device_owner": claims.INTERFACE}
    port = presence.new_port(ctx.acting_as(SERVER), subnet.network_id, **owner, device_id=router.id)
    if as_gateway:
        fixed: FixedIp | None = _gateway_address(ctx, subnet)
    elif subnet.is_autoconfigured:
        fixed = addressing.derived(subnet, port.mac_address)
    else:
        fixed = addressing.take_spare(ctx, subnet)
    if fixed is None:
        raise IpAddressGenerationFailure(
            f"No more IP addresses available on network {subnet.network_id}. "
            f"Delete a port, or widen the allocation_pools of subnet {subnet.id}."
        )
    return claims.add(ctx, replace(port, fixed_ips=(fixed,)))


def _gateway_address(ctx: Context, subnet: Subnet) -> FixedIp:
    """It is in no pool, so there is nothing to take."""
    address = subnet.gateway_ip
    if address is None:
        raise bad(f"Subnet for router interface must have a gateway IP. Give it one, {_BESIDE}")
    if ip_address(address) not in ip_network(subnet.cidr):
        raise bad(
            f"a router cannot hold gateway_ip {address}, which is outside {subnet.cidr}. "
            f"Change the subnet's gateway_ip, {_BESIDE}"
        )
    if subnet.ipv6_address_mode and not subnet.ipv6_ra_mode:
        raise bad(
            f"IPv6 subnet {subnet.id} has no ipv6_ra_mode, so its gateway is a router that is not "
            f"Quantum's. Use a subnet that has one, {_BESIDE}"
        )
    addressing.check_underived(subnet, address)
    if addressing.holder(ctx, subnet, address):
        raise IpAddressAlreadyAllocated(
            f"IP address {address} already allocated in subnet {subnet.id}. Free it, {_BESIDE}."
        )
    return FixedIp(subnet_id=subnet.id, ip_address=address)


def _adopt(ctx: Context, wired: Wiring, port_id: str) -> tuple[Port, Sequence[Subnet]]:
    port = PORTS.find(ctx, port_id)
    ctx.caller.require_owner(port.project_id, "attach this port to a router")
    in_use = port.device_id or port.device_owner or port.host or bindings.of_port(ctx, port.id)
    if in_use or translations.of_ports(ctx, [port.id]):
        raise PortInUse(
            f"Unable to complete operation on port {port.id} for network {port.network_id}. Port "
            "already has a device, a host or a floating IP. Clear those, or use a new port."
        )
    subnet_ids = [fixed.subnet_id for fixed in port.fixed_ips]
    if not subnet_ids or len(set(subnet_ids)) < len(subnet_ids):
        raise bad(
            "Router port must have at least one fixed IP, and at most one on each subnet. "
            "Change its fixed_ips"
        )
    subnets = [_usable(ctx, wired, id) for id in subnet_ids]
    owner = {"device_owner": claims.INTERFACE, "device_id": wired.router.id, "vouched": False}
    taken = replace(port, **owner, status_reason=status.NOT_PLACED)
    return claims.add(ctx, taken, old=port), subnets


def _answer(router: Router, port: Port, subnet_ids: Sequence[str]) -> dict[str, Any]:
    return {
        "id": router.id,
        "project_id": router.project_id,
        "tenant_id": router.project_id,
        "port_id": port.id,
        "network_id": port.network_id,
        "subnet_id": subnet_ids[0],
        "subnet_ids": subnet_ids,
    }
