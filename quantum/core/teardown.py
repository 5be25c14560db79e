"""Deletes ports, subnets and networks, along with what hangs from them."""

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import addressing, bindings, journal, prefixes, room, segments
from quantum.core.addressing import ROUTER_INTERFACES
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import addresses, ports
from quantum.db.transaction import Rows
from quantum.errors import NetworkInUse, SubnetInUse
from quantum.model import Network, Port, Subnet

# Ports that serve a network go with it, or it could never be deleted while agents remake them.
_SERVICE_OWNERS = ("network:dhcp", "network:distributed", "network:floatingip_agent_gateway")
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
_BLOCKING_NETWORK = _BLOCKERS.where(
    ports.c.network_id == bindparam("id"), ports.c.device_owner != "network:floatingip"
)
_BLOCKING_SUBNET = _BLOCKERS.where(_ON_SUBNET)
_ROUTING_SUBNET = _BLOCKING_SUBNET.where(ports.c.device_owner.in_(ROUTER_INTERFACES))
_PORTS_ON_SUBNET = select(ports).where(_ON_SUBNET)


def remove_port(ctx: Context, port: Port) -> None:
    bindings.unbind(ctx, port)
    addressing.release(ctx, port)
    if room.is_waiting(port):
        room.withdraw(ctx.tx, port.network_id)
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
        if rest:
            journal.change(ctx, port, replace(port, fixed_ips=rest))
        elif port.device_owner in _SERVICE_OWNERS:
            remove_port(ctx, port)
        else:  # Were it still deferred, it would be waiting for an address that nobody promised.
            journal.change(ctx, port, replace(port, fixed_ips=(), ip_allocation="immediate"))
    network = records.network(ctx.tx, subnet.network_id)
    _drop(ctx, subnet)
    _check_promises(ctx, subnet)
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
        _drop(ctx, subnet)
    journal.remove(ctx, network)
    segments.retire(ctx, network)


def _drop(ctx: Context, subnet: Subnet) -> None:
    if subnet.subnetpool_id:
        prefixes.give_back(ctx.tx, subnet.subnetpool_id, subnet.cidr)
    journal.remove(ctx, subnet)


def _check_promises(ctx: Context, gone: Subnet) -> None:
    if not (promised := room.waiting(ctx.tx, gone.network_id)):
        return
    versions = {subnet.ip_version for subnet in records.subnets_of(ctx.tx, gone.network_id)}
    if gone.ip_version not in versions or room.total(ctx.tx, gone.network_id) < promised:
        raise SubnetInUse(
            f"Unable to complete operation on subnet {gone.id}: its addresses are promised to "
            f"{promised} port(s) with a deferred ip_allocation. Delete them, or add a subnet."
        )


def _mend(ctx: Context, blockers: Rows) -> str:
    own = [row for row in blockers if ctx.caller.owns(row.project_id)]
    if not own:
        return "They are another project's: ask an admin to delete them."
    if routed := next((row for row in own if row.device_owner in ROUTER_INTERFACES), None):
        return f"First remove the interface {routed.id} from router {routed.device_id}."
    more = ", and any others" if len(blockers) == _NAMED else ""
    return f"Delete these ports first: {', '.join(row.id for row in own)}{more}."
