"""Reads a router with the subnets that it joins, and locks them."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from sqlalchemy import bindparam, select

from quantum.core.context import Context
from quantum.core.network_hosts import CHOOSING
from quantum.db import records
from quantum.db.tables import ports, subnets
from quantum.db.tables.routing import router_interfaces, routers
from quantum.model import Router

_ROUTERS = select(routers).where(routers.c.id.in_(bindparam("ids")))
INTERFACES = (
    select(
        router_interfaces,
        *subnets.c["network_id", "segment_id", "cidr", "ip_version", "gateway_ip"],
        ports.c.mac_address,
    )
    .join_from(router_interfaces, subnets)
    .join(ports, ports.c.id == router_interfaces.c.port_id)
    .order_by(router_interfaces.c.port_id, router_interfaces.c.subnet_id)
)
_INTERFACES_OF = INTERFACES.where(router_interfaces.c.router_id.in_(bindparam("ids")))


class Interface(Struct, frozen=True, kw_only=True):
    """A router's address on one subnet. A port may hold several."""

    router_id: str
    port_id: str
    mac_address: str
    ip_address: str
    subnet_id: str
    network_id: str
    segment_id: str | None
    cidr: str
    ip_version: int
    gateway_ip: str | None
    vouched: bool

    @property
    def is_gateway(self) -> bool:
        return self.ip_address == self.gateway_ip


class Wiring(NamedTuple):
    router: Router
    interfaces: list[Interface]

    @property
    def network_ids(self) -> set[str]:
        external = filter(None, [self.router.external_network_id])
        return {*external, *(each.network_id for each in self.interfaces)}

    @property
    def untranslated(self) -> list[Interface]:
        """Those whose subnets need a route in the edge, which a host's routers share."""
        if not (self.router.distributed and self.router.external_network_id):
            return []
        snat = self.router.enable_snat
        return [each for each in self.interfaces if each.ip_version == 6 or not snat]

    @property
    def routed(self) -> tuple[str, ...]:
        return tuple(each.cidr for each in self.untranslated if each.vouched)


def read_all(ctx: Context, router_ids: Iterable[str]) -> dict[str, Wiring]:
    rows = ctx.tx.all_among(_ROUTERS, router_ids)
    found = {router.id: Wiring(router, []) for router in records.convert(rows, Router)}
    for interface in records.convert(ctx.tx.all_among(_INTERFACES_OF, found), Interface):
        found[interface.router_id].interfaces.append(interface)
    return found


def read(ctx: Context, router_id: str) -> Wiring:
    """Of a router that is known to exist."""
    return read_all(ctx, [router_id])[router_id]


def lock_routers(ctx: Context, *ids: str | None) -> None:
    ctx.tx.lock(*(f"router:{id}" for id in ids if id))


def take(
    ctx: Context, router_ids: Iterable[str], *network_ids: str, choosing: bool = True
) -> dict[str, Wiring]:
    """Lock those of these routers that exist, with their networks and any others named."""
    found, locked = read_all(ctx, router_ids), None
    while (needed := {id for each in found.values() for id in each.network_ids}) != locked:
        ctx.lock_networks(*needed, *network_ids)
        if choosing:
            ctx.tx.lock(CHOOSING)
        lock_routers(ctx, *found)
        found, locked = read_all(ctx, found) if ctx.tx.postgres else found, needed
    return found
