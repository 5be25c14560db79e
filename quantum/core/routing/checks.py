"""What must hold of a router's subnets and routes, whichever of them has changed."""

from collections.abc import Sequence
from ipaddress import ip_address, ip_network
from itertools import combinations, product

from sqlalchemy import bindparam, or_

from quantum.core import addressing
from quantum.core.context import Context
from quantum.core.routing.wiring import INTERFACES, Wiring
from quantum.db import records
from quantum.db.tables import subnets
from quantum.db.tables.routing import router_interfaces, routers
from quantum.errors import BadRequest, InvalidRoutes, RouterInterfaceInUseByRoute, RoutesExhausted
from quantum.model import HostRoute, Subnet

MAX_ROUTES = 30
OTHER_MODES = "Set distributed to false, for one network host, or ha to true, for two"

_BEHIND = INTERFACES.join(routers, routers.c.id == router_interfaces.c.router_id).where(
    routers.c.external_network_id == bindparam("network_id")
)
_ROUTED_BY_OTHERS = _BEHIND.where(
    routers.c.id != bindparam("router_id"),
    routers.c.distributed,
    router_interfaces.c.vouched,
    or_(subnets.c.ip_version == 6, ~routers.c.enable_snat),
)


def bad(reason: str) -> BadRequest:
    return BadRequest(f"Bad router request: {reason}.")


def check(ctx: Context, wiring: Wiring, before: Wiring | None) -> None:
    """Refuse the router as it now stands, if it cannot work."""
    network_id = wiring.router.external_network_id
    external = records.subnets_of(ctx.tx, network_id) if network_id else []
    _check_overlaps(wiring, external)
    _check_routes(wiring, external, before.router.routes if before else ())
    stays = before and before.router.external_network_id == network_id
    if new := set(wiring.routed) - set(before.routed if before and stays else ()):
        others = ctx.tx.all(_ROUTED_BY_OTHERS, network_id=network_id, router_id=wiring.router.id)
        for cidr, other in product(new, others):
            if _overlap(cidr, other.cidr):
                whose = f"router {other.router_id}" if ctx.caller.is_admin else "another router"
                raise bad(
                    f"Cidr {cidr} is not translated, and overlaps a subnet of {whose}. Distributed "
                    f"routers share their hosts' external ports. Change the cidr. Or: {OTHER_MODES}"
                )


def check_external_subnet(ctx: Context, subnet: Subnet) -> None:
    for each in ctx.tx.all(_BEHIND, network_id=subnet.network_id):
        if _overlap(subnet.cidr, each.cidr):
            raise BadRequest(
                f"Bad subnet request: Cidr {subnet.cidr} overlaps with cidr {each.cidr} on router "
                f"{each.router_id}, whose gateway is on this network. Choose another cidr, or "
                f"remove subnet {each.subnet_id} from that router."
            )


def _overlap(one: str, other: str) -> bool:
    return (":" in one) == (":" in other) and ip_network(one).overlaps(ip_network(other))


def _check_overlaps(wiring: Wiring, external: Sequence[Subnet]) -> None:
    parsed = [(each, ip_network(each.cidr)) for each in wiring.interfaces]
    for (one, cidr), (other, others_cidr) in combinations(parsed, 2):
        if one.ip_version == other.ip_version and cidr.overlaps(others_cidr):
            raise bad(
                f"Cidr {one.cidr} of subnet {one.subnet_id} overlaps with cidr {other.cidr} of "
                f"subnet {other.subnet_id}. Put them on different routers"
            )
    for one, outer in product(wiring.interfaces, external):
        if _overlap(one.cidr, outer.cidr):
            raise bad(
                f"Cidr {one.cidr} of subnet {one.subnet_id} overlaps with cidr {outer.cidr} of the "
                "external network. Use a subnet with another cidr"
            )


def _check_routes(wiring: Wiring, external: Sequence[Subnet], had: Sequence[HostRoute]) -> None:
    router = wiring.router
    if len(router.routes) > MAX_ROUTES:
        raise RoutesExhausted(f"The router has too many routes. Give at most {MAX_ROUTES}.")
    own = {each.ip_address for each in wiring.interfaces}
    own.update(fixed.ip_address for fixed in router.external_fixed_ips)
    held = {fixed.subnet_id for fixed in router.external_fixed_ips}
    connected = [each.cidr for each in wiring.interfaces] + [
        s.cidr for s in external if s.id in held
    ]
    for route in router.routes:
        if ip_network(route.destination).version != ip_address(route.nexthop).version:
            fault = "the nexthop and the destination differ in IP version. Match them"
        elif route.nexthop in own:
            fault = "the nexthop is used by router. Give a neighbour's address"
        elif any(_is_on(route.nexthop, cidr) for cidr in connected):
            continue
        elif router.distributed and any(_is_on(route.nexthop, s.cidr) for s in external):
            fault = f"a distributed router has no port on the external network. {OTHER_MODES}"
        else:
            fault = "the nexthop is not connected with router. Attach its subnet first"
        shown = f"{route.destination} via {route.nexthop}"
        if route in had:
            raise RouterInterfaceInUseByRoute(
                f"That would cut off the route to {shown} of router {router.id}. "
                "Remove the route first."
            )
        raise InvalidRoutes(f"Invalid format for routes: {shown}, {fault}.")


def _is_on(address: str, cidr: str) -> bool:
    low, high = addressing.usable_span(cidr)
    return _overlap(address, cidr) and (":" in cidr or low <= int(ip_address(address)) <= high)
