"""Keeps routers whole when ports, subnets and networks are changed under them, or refuses."""

from collections.abc import Collection

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import journal
from quantum.core.context import Context
from quantum.core.routing import checks, claims, external, placement, translations, wiring
from quantum.db import records
from quantum.db.tables import subnets
from quantum.db.tables.routing import floating_ips, router_interfaces, routers
from quantum.errors import ExternalNetworkInUse, NetworkInUse, ServicePortInUse
from quantum.model import Network, Port, Subnet

_MENDS = {
    claims.INTERFACE: "Remove the interface from router {}",
    claims.GATEWAY: "Change the external_gateway_info of router {}",
    claims.EDGE: "It goes with its host's last distributed router. Leave it",
    claims.FLOATING: "Change or delete floating IP {}",
}
_LEAVING_BY = (
    select(routers.c.id)
    .where(routers.c.external_network_id == bindparam("network_id"))
    .order_by(routers.c.id)
)
_A_ROUTER = _LEAVING_BY.limit(1)
_A_FLOATING_IP = (
    select(floating_ips.c.id)
    .where(floating_ips.c.floating_network_id == bindparam("network_id"))
    .limit(1)
)
_TOUCHING = _LEAVING_BY.order_by(None).union(
    select(router_interfaces.c.router_id)
    .join_from(router_interfaces, subnets)
    .where(subnets.c.network_id == bindparam("network_id"))
)
_ATTACHED_TO = select(router_interfaces.c.router_id).where(
    router_interfaces.c.subnet_id == bindparam("subnet_id")
)


def network_changed(ctx: Context, old: Network, new: Network | None) -> None:
    if not old.external or (new and new.external):
        return
    error = ExternalNetworkInUse if new else NetworkInUse
    start = f"External network {old.id} cannot be {'made non-external' if new else 'deleted'}"
    if router_id := ctx.tx.scalar(_A_ROUTER, network_id=old.id):
        raise error(
            f"{start}, as routers use it. Clear their gateways, such as that of {router_id}."
        )
    if new and (floating_id := ctx.tx.scalar(_A_FLOATING_IP, network_id=old.id)):
        raise error(f"{start}, as it has floating IPs. Delete them, such as {floating_id}.")


def port_changed(ctx: Context, old: Port, reshaped: Collection[str]) -> None:
    """`reshaped` are the networks that have gained or lost a subnet, or been deleted."""
    claim = claims.of_port(ctx, old.id)
    if claim is None:
        return
    port = records.ports_by_id(ctx.tx, [old.id]).get(old.id)
    if port and claims.as_it_is(port) == claim and not port.host:
        if port.mac_address == old.mac_address:
            return
    elif old.network_id in reshaped:
        _accept(ctx, old, claim, port)
        return
    raise ServicePortInUse(
        f"Port {old.id} cannot be {'changed so' if port else 'deleted'} directly via the port API: "
        f"has device owner {claim.device_owner}. "
        f"{_MENDS[claim.device_owner].format(claim.device_id)}."
    )


def subnets_changed(ctx: Context, network_id: str, added: Collection[Subnet]) -> None:
    """Give the routers that leave by this network the addresses that they can now have."""
    ids = [row.id for row in ctx.tx.all(_LEAVING_BY, network_id=network_id)]
    for subnet in added if ids else ():
        checks.check_external_subnet(ctx, subnet)
    for wired in wiring.take(ctx, ids).values() if ids else ():
        router = wired.router
        if router.gateway_port_id:
            old = records.port(ctx.tx, router.gateway_port_id)
            held = {6 if ":" in fixed.ip_address else 4 for fixed in old.fixed_ips}
            segment_id = external.segment_of(ctx, old)
            usable = [s for s in added if s.ip_version not in held]
            port, _ = external.topped_up(
                ctx, old, [s for s in usable if not held or s.segment_id == segment_id]
            )
            claims.change(ctx, old, port)
            router = journal.change(ctx, router, replace(router, external_fixed_ips=port.fixed_ips))
        checks.check(ctx, wired._replace(router=router), wired)
        placement.everywhere(ctx, wired._replace(router=router))


def segments_changed(ctx: Context, network_id: str) -> None:
    """Hosts that did not reach the network may now."""
    if ids := [row.id for row in ctx.tx.all(_TOUCHING, network_id=network_id)]:
        for wired in wiring.take(ctx, ids).values():
            placement.everywhere(ctx, wired)


def gateway_ip_changed(ctx: Context, subnet: Subnet) -> None:
    ids = [row.router_id for row in ctx.tx.all(_ATTACHED_TO, subnet_id=subnet.id)]
    wiring.lock_routers(ctx, *ids)
    for id, wired in wiring.read_all(ctx, ids).items():
        translations.review(ctx, wired, translations.of_router(ctx, id))


def guests_changed(ctx: Context, port_ids: Collection[str]) -> None:
    """Free each floating IP whose port or address has gone."""
    found = translations.of_ports(ctx, port_ids)
    wiring.lock_routers(ctx, *(each.router_id for each in found))
    ports = records.ports_by_id(ctx.tx, {each.port_id or "" for each in found})
    for id in [each.id for each in found]:
        (floating,) = translations.by_id(ctx, [id])
        port = ports.get(floating.port_id or "")
        if not (port and any(f.ip_address == floating.fixed_ip_address for f in port.fixed_ips)):
            translations.store(ctx, floating, translations.unassociated(floating))


def _accept(ctx: Context, old: Port, claim: claims.Claim, port: Port | None) -> None:
    if port:
        claims.change(ctx, port, port)
    elif claim.device_owner == claims.EDGE:
        external.drop_edge(ctx, old.id)
    else:
        claims.forget(ctx, old.id)
        for floating in translations.by_id(ctx, [claim.device_id]):
            translations.remove(ctx, floating)
