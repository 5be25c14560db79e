"""Neutron's DHCP agent scheduler: an admin sees who serves a network, and moves it."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import and_, bindparam, or_, select

from quantum.core import crud, dhcp, network_hosts, presence
from quantum.core.access import ADMINS
from quantum.core.agents import AGENTS
from quantum.core.context import Context
from quantum.core.fields import Values
from quantum.core.kinds import Object, Uuid
from quantum.core.listing import Query
from quantum.core.networks import NETWORKS
from quantum.db import records
from quantum.db.tables import agents, bindings, ports, subnets
from quantum.errors import HostUnavailable, NetworkNotHostedByDhcpAgent
from quantum.model import Network, Port

NAMING = Object(lambda network_id: network_id, {"network_id": Uuid()})

_WITH_DHCP = select(subnets.c.id).where(
    subnets.c.network_id == ports.c.network_id,
    subnets.c.enable_dhcp,
    or_(subnets.c.segment_id.is_(None), subnets.c.segment_id == bindings.c.segment_id),
)
_SERVES_ITS_OWN = and_(
    bindings.c.role == "guest",
    agents.c.runs_services,
    _WITH_DHCP.exists(),
    ~_WITH_DHCP.where(~subnets.c.distributed).exists(),
)
_SERVING = (
    select(bindings.c.host, ports.c.network_id)
    .join_from(bindings, ports)
    .join(agents, agents.c.host == bindings.c.host)
    .where(or_(bindings.c.role == "dhcp", _SERVES_ITS_OWN))
    .distinct()
)
_OF_NETWORK = _SERVING.where(ports.c.network_id == bindparam("id"))
_ON_HOST = _SERVING.where(bindings.c.host == bindparam("host"))
_PORTS = select(ports).where(
    ports.c.network_id == bindparam("id"), ports.c.device_owner == dhcp.OWNER
)


def agents_of(ctx: Context, network_id: str) -> list[Values]:
    ctx.caller.require(ADMINS, "see who serves a network's DHCP")
    NETWORKS.find_row(ctx, network_id)
    hosts = [row.host for row in ctx.tx.all(_OF_NETWORK, id=network_id)]
    found = crud.index(ctx, AGENTS, Query({"host": hosts}, [("host", True)]))
    return AGENTS.view(ctx.caller, found)


def networks_of(ctx: Context, agent_id: str) -> Sequence[Network]:
    ctx.caller.require(ADMINS, "see what a host serves")
    host = crud.show(ctx, AGENTS, agent_id).host
    ids = [row.network_id for row in ctx.tx.all(_ON_HOST, host=host)]
    return crud.index(ctx, NETWORKS, Query({"id": ids}))


def move_to(ctx: Context, agent_id: str, body: Any) -> None:
    """Make this the network host, for each of the network's segments that it reaches."""
    ctx.caller.require(ADMINS, "move DHCP")
    host, network, its_ports = _take(ctx, agent_id, NAMING.check("the request", body))
    moved = [host in _able(ctx, network, port) and _move(ctx, port, [host]) for port in its_ports]
    if not any(moved):
        raise HostUnavailable(
            f"Host {host} cannot serve DHCP for network {network.id}. The network needs a subnet "
            "with DHCP, and the host must be a network host that is alive, enabled and reaches it."
        )


def move_off(ctx: Context, agent_id: str, network_id: str) -> None:
    """The best of the other network hosts takes over, so that no guest is left unserved."""
    ctx.caller.require(ADMINS, "move DHCP")
    host, network, its_ports = _take(ctx, agent_id, network_id)
    held = [port for port in its_ports if presence.on_host(ctx, port.id, host)]
    if not held:
        raise NetworkNotHostedByDhcpAgent(
            f"Host {host} is not the network host of network {network_id}. List the network's "
            "agents. Any other host stops serving it with its last guest there."
        )
    for port in held:
        if not _move(ctx, port, [other for other in _able(ctx, network, port) if other != host]):
            raise HostUnavailable(
                f"No other network host can serve network {network_id}. Add one, or enable one."
            )


def _take(ctx: Context, agent_id: str, network_id: str) -> tuple[str, Network, Sequence[Port]]:
    ctx.lock_networks(network_id)
    ctx.tx.lock(network_hosts.CHOOSING)
    host, network = AGENTS.find_row(ctx, agent_id).host, NETWORKS.find(ctx, network_id)
    return host, network, records.as_ports(ctx.tx, ctx.tx.all(_PORTS, id=network_id))


def _able(ctx: Context, network: Network, port: Port) -> list[str]:
    segments = dhcp.segments_in(network, port.device_id)
    return network_hosts.best_first(network_hosts.everyone(ctx).values(), [segments])


def _move(ctx: Context, port: Port, hosts: Sequence[str]) -> bool:
    """To the first of these that can take it. If none can, it stays."""
    if host := dhcp.attach_to_first(ctx, port, hosts):
        for other in presence.hosts_of(ctx, port.id).keys() - {host}:
            presence.detach(ctx, port, other)
    return host is not None
