"""Deletes ports, subnets and networks, along with what hangs from them."""

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import addressing, bindings, journal, segments
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import addresses, ports
from quantum.db.transaction import Rows
from quantum.errors import NetworkInUse, SubnetInUse
from quantum.model import Network, Port, Subnet

# Ports that serve a network go with it, or it could never be deleted while agents remake them.
_SERVICE_OWNERS = ("network:dhcp", "network:distributed", "network:floatingip_agent_gateway")
ROUTER_INTERFACES = (
    "network:router_interface",
    "network:router_interface_distributed",
    "network:ha_router_replicated_interface",
)
_NAMED = 5

_BLOCKERS = (
    select(*ports.c["id", "project_id", "device_owner", "device_id"])
    .where(ports.c.device_owner.not_in(_SERVICE_OWNERS))
    .order_by(ports.c.project_id != bindparam("project"))
    .limit(_NAMED)
)
_ON_SUBNET = ports.c.id.in_(
    select(addresses.c.port_id).where(addresses.c.subnet_id == bindparam("id"))
)
_BLOCKING_NETWORK = _BLOCKERS.where(ports.c.network_id == bindparam("id"))
_BLOCKING_SUBNET = _BLOCKERS.where(_ON_SUBNET)
_ROUTING_SUBNET = _BLOCKING_SUBNET.where(ports.c.device_owner.in_(ROUTER_INTERFACES))
_PORTS_ON_SUBNET = select(ports).where(_ON_SUBNET)


def remove_port(ctx: Context, port: Port) -> None:
    bindings.unbind(ctx, port)
    addressing.release(ctx, port)
    journal.remove(ctx, port)


def remove_subnet(ctx: Context, subnet: Subnet) -> None:
    blocking = _ROUTING_SUBNET if subnet.is_autoconfigured else _BLOCKING_SUBNET
    if blockers := ctx.tx.all(blocking, id=subnet.id, project=ctx.caller.project_id):
        raise SubnetInUse(
            f"Unable to complete operation on subnet {subnet.id}: One or more ports have an IP "
            f"allocation from this subnet. {_mend(ctx, blockers)}"
        )
    for port in records.as_ports(ctx.tx, ctx.tx.all(_PORTS_ON_SUBNET, id=subnet.id)):
        rest = tuple(fixed for fixed in port.fixed_ips if fixed.subnet_id != subnet.id)
        if rest or port.device_owner not in _SERVICE_OWNERS:
            journal.change(ctx, port, replace(port, fixed_ips=rest))
        else:
            remove_port(ctx, port)
    network = records.network(ctx.tx, subnet.network_id)
    journal.remove(ctx, subnet)
    others = tuple(id for id in network.subnet_ids if id != subnet.id)
    journal.change(ctx, network, replace(network, subnet_ids=others))


def remove_network(ctx: Context, network: Network) -> None:
    if blockers := ctx.tx.all(_BLOCKING_NETWORK, id=network.id, project=ctx.caller.project_id):
        raise NetworkInUse(
            f"Unable to complete operation on network {network.id}. There are one or more ports "
            f"still in use on the network. {_mend(ctx, blockers)}"
        )
    for port in records.ports_of(ctx.tx, network.id):
        remove_port(ctx, port)
    for subnet in records.subnets_of(ctx.tx, network.id):
        journal.remove(ctx, subnet)
    journal.remove(ctx, network)
    segments.retire(ctx, network.id)


def _mend(ctx: Context, blockers: Rows) -> str:
    own = [row for row in blockers if ctx.caller.owns(row.project_id)]
    if not own:
        return "They are another project's: ask an admin to delete them."
    if routed := next((row for row in own if row.device_owner in ROUTER_INTERFACES), None):
        return f"First remove the interface {routed.id} from router {routed.device_id}."
    more = ", and any others" if len(blockers) == _NAMED else ""
    return f"Delete these ports first: {', '.join(row.id for row in own)}{more}."
