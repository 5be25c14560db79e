"""Ports on external networks: a router's own, and the edge that a host's routers share."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from quantum.core import addressing, bindings, locality, presence
from quantum.core.access import SERVER
from quantum.core.addressing import Wish
from quantum.core.context import Context
from quantum.core.routing import claims
from quantum.db import records
from quantum.db.tables.routing import router_hosts
from quantum.errors import BadRequest
from quantum.model import FixedIp, Port, Router, Subnet

_USING = router_hosts.c.gateway_id == bindparam("port_id")
_ANY_USER = select(router_hosts.c.router_id).where(_USING).limit(1)
_DISOWN = update(router_hosts).where(_USING).values(gateway_id=None)


def new_port(ctx: Context, network_id: str, owner: str, device_id: str) -> Port:
    """It is no project's, so that only admins see it."""
    fields = {"project_id": "", "device_owner": owner, "device_id": device_id}
    return presence.new_port(ctx.acting_as(SERVER), network_id, **fields)


def check_not_upstream(ctx: Context, network_id: str, addresses: Sequence[str | None]) -> None:
    for subnet in records.subnets_of(ctx.tx, network_id):
        if subnet.gateway_ip and subnet.gateway_ip in addresses:
            raise BadRequest(
                f"External IP {subnet.gateway_ip} is the same as the gateway IP. Choose another."
            )


def with_own_port(ctx: Context, router: Router, wishes: Sequence[Wish]) -> Router:
    """Make, keep or remove the router's own port, as its mode and external network require."""
    network_id = None if router.distributed else router.external_network_id
    old = records.port(ctx.tx, router.gateway_port_id) if router.gateway_port_id else None
    if old and old.network_id != network_id:
        claims.remove(ctx, old.id)
        old = None
    if network_id is None:
        return replace(router, gateway_port_id=None, external_fixed_ips=())
    port = old or new_port(ctx, network_id, claims.GATEWAY, router.id)
    if wishes or not old:
        check_not_upstream(ctx, network_id, [wish.ip_address for wish in wishes])
        fixed_ips = addressing.assign(ctx.acting_as(SERVER), port, wishes or None)
        port = replace(port, fixed_ips=fixed_ips)
        port = claims.change(ctx, old, port) if old else claims.add(ctx, port)
    return replace(router, gateway_port_id=port.id, external_fixed_ips=port.fixed_ips)


def segment_of(ctx: Context, port: Port) -> str | None:
    """The one that the port's addresses tie it to."""
    return locality.home_of(port, records.subnets_of(ctx.tx, port.network_id))


def topped_up(ctx: Context, port: Port, subnets: Sequence[Subnet]) -> tuple[Port, bool]:
    """The port with an address of each IP version, and whether none was lacking."""
    held, enough = {fixed.subnet_id for fixed in port.fixed_ips}, bool(subnets)
    for version in (4, 6):
        choices = [each for each in subnets if each.ip_version == version]
        if choices and not any(each.id in held for each in choices):
            if fixed := next(filter(None, (_spare(ctx, each, port) for each in choices)), None):
                port = replace(port, fixed_ips=(*port.fixed_ips, fixed))
            else:
                enough = False
    return port, enough


def edge_on(ctx: Context, network_id: str, host: str) -> tuple[Port | None, str, bool]:
    """The host's edge port, its segment, and whether it has all the addresses that it needs.

    There is no port while there is no address at all. Raises `BindingFailed`.
    """
    old = claims.edge(ctx, network_id, host)
    row = presence.on_host(ctx, old.id, host) if old else None
    if old and not row:  # The host has changed, and its addresses may be of the wrong segment.
        drop_edge(ctx, old.id)
        claims.remove(ctx, old.id)
        old = None
    port = old or new_port(ctx, network_id, claims.EDGE, bindings.agent_of(ctx, host).id)
    if row:
        segment_id = row.segment_id
    else:
        segment_id = bindings.decide(ctx, replace(port, host=host), is_there=False).segment.id
    subnets = records.subnets_of(ctx.tx, network_id)
    port, enough = topped_up(ctx, port, [s for s in subnets if s.segment_id in (None, segment_id)])
    if not port.fixed_ips:
        return None, segment_id, False
    if old is None:
        claims.add(ctx, port, edge_of=host)
        presence.attach(ctx, port, host, "edge", segment_id=segment_id)
    elif port != old:
        claims.change(ctx, old, port)
    return port, segment_id, enough


def let_go(ctx: Context, port_id: str, host: str) -> None:
    """A router has stopped using this port on the host."""
    claim = claims.of_port(ctx, port_id)
    if claim and claim.device_owner == claims.GATEWAY:
        presence.detach(ctx, records.port(ctx.tx, port_id), host)
    elif claim and not ctx.tx.first(_ANY_USER, port_id=port_id):
        claims.remove(ctx, port_id)


def drop_edge(ctx: Context, port_id: str) -> None:
    """Forget an edge port that its routers cannot keep. The caller sees to each of them."""
    ctx.tx.run(_DISOWN, port_id=port_id)
    claims.forget(ctx, port_id)


def _spare(ctx: Context, subnet: Subnet, port: Port) -> FixedIp | None:
    if subnet.is_autoconfigured:
        return addressing.derived(subnet, port.mac_address)
    return addressing.take_spare(ctx, subnet)
