"""Binds ports to hosts, as their network's plugin decides."""

import difflib
import logging
import uuid
from ipaddress import ip_network

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, insert, select

from quantum.core import carriers, journal, status
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import agents, bindings, ports
from quantum.db.transaction import AnyRow
from quantum.errors import BindingFailed, PortNotBound
from quantum.hints import shown
from quantum.model import Address, Binding, Host, Network, Port, PortArrived, PortLeft, Vif
from quantum.model.resources import tap_name

log = logging.getLogger(__name__)

UNBOUND, FAILED = NOT_BOUND = ("unbound", "binding_failed")
_NO_HOST = "The port is not bound to a host. Set its binding:host_id."

_AGENT = select(agents.c.registration, agents.c.admin_state_up).where(
    agents.c.host == bindparam("host")
)
_HOSTS = select(agents.c.host)
_OF_PORT = select(bindings).where(bindings.c.port_id == bindparam("port_id"))
_INSERT = insert(bindings)
_DELETE = delete(bindings).where(bindings.c.id == bindparam("id"))
_PORTS_ON = select(ports).where(ports.c.host == bindparam("host")).order_by(ports.c.id)
_NETWORKS_ON = select(ports.c.network_id).where(ports.c.host == bindparam("host")).distinct()


def store(ctx: Context, old: Port | None, port: Port, network: Network) -> Port:
    """Store a new or changed port, bound to the host that it names if that can be done.

    A binding that would come out the same is left alone, so its port stays as it is.
    """
    current = ctx.tx.first(_OF_PORT, port_id=port.id) if old else None
    stays = current is not None and current.host == port.host
    binding = None
    try:
        binding = _decide(ctx, port, network, is_there=stays) if port.host else None
    except BindingFailed as error:
        log.warning("Cannot bind port %s: %s", port.id, status.plain(str(error)))
        port = _down(port, FAILED, status.plain(str(error)))
    else:
        if old and current and stays and msgspec.convert(current.decision, Binding) == binding:
            return journal.change(ctx, old, port)
        port = _bound(port, binding) if binding else _down(port, UNBOUND, _NO_HOST)
    port = journal.change(ctx, old, port) if old else journal.add(ctx, port)
    if current:
        _leave(ctx, port, current)
    if binding:
        _arrive(ctx, port, binding)
    return port


def unbind(ctx: Context, port: Port) -> None:
    """Take a port that is about to be deleted off its host."""
    if port.host and (current := ctx.tx.first(_OF_PORT, port_id=port.id)):
        _leave(ctx, port, current)


def lock_host(ctx: Context, host: str) -> None:
    """Lock a host, and every network that has anything to do with it."""
    ctx.lock_hosts(host)
    with_ports = (row.network_id for row in ctx.tx.all(_NETWORKS_ON, host=host))
    ctx.lock_networks(*with_ports, *carriers.networks_on(ctx.tx, host))


def rebind_all(ctx: Context, host: str) -> None:
    """Decide again for each port that names a host, now that the host is not what it was."""
    found = records.as_ports(ctx.tx, ctx.tx.all(_PORTS_ON, host=host))
    networks = records.networks_by_id(ctx.tx, {port.network_id for port in found})
    for port in found:
        store(ctx, port, port, networks[port.network_id])


def vif(ctx: Context, port: Port) -> Vif:
    current = ctx.tx.first(_OF_PORT, port_id=port.id)
    if current is None:
        raise PortNotBound(f"Port {port.id} has no VIF. {port.status_reason}")
    binding = msgspec.convert(current.decision, Binding)
    subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
    addresses = tuple(
        Address(
            ip_address=fixed.ip_address,
            prefix_length=ip_network((subnet := subnets[fixed.subnet_id]).cidr).prefixlen,
            gateway_ip=subnet.gateway_ip,
            host_routes=subnet.host_routes,
            dns_nameservers=subnet.dns_nameservers,
        )
        for fixed in port.fixed_ips
    )
    return Vif(
        **msgspec.structs.asdict(binding),
        port_id=port.id,
        network_id=port.network_id,
        host=current.host,
        mac_address=port.mac_address,
        mtu=records.network(ctx.tx, port.network_id).mtu,
        device=tap_name(port.id),
        addresses=addresses,
    )


def _decide(ctx: Context, port: Port, network: Network, *, is_there: bool) -> Binding:
    ctx.lock_hosts(port.host)
    agent = ctx.tx.first(_AGENT, host=port.host)
    if agent is None:
        raise BindingFailed(_unknown_host(ctx, port.host))
    if not agent.admin_state_up and not is_there:
        raise BindingFailed(
            f"The agent of host {port.host} is disabled. Set its admin_state_up to true."
        )
    plugin, handle = ctx.plugin(network.plugin)
    binding = plugin.bind(handle, port, network, msgspec.convert(agent.registration, Host))
    if not isinstance(binding, Binding) or binding.segment not in network.segments:
        raise TypeError(
            f"The plugin '{network.plugin}' must bind to one of the network's segments, "
            f"not return {binding!r}."
        )
    return msgspec.json.decode(msgspec.json.encode(binding), type=Binding)  # As it will be stored.


def _unknown_host(ctx: Context, host: str) -> str:
    known = [row.host for row in ctx.tx.all(_HOSTS)]
    short = host.partition(".")[0].lower()
    alike = [name for name in known if name.partition(".")[0].lower() == short]
    alike = alike or difflib.get_close_matches(host, known, n=1)
    guess = f" Did you mean '{alike[0]}'?" if alike else ""
    return (
        f"No agent has registered host {shown(host)}.{guess} "
        "Correct binding:host_id, or start that host's agent."
    )


def _down(port: Port, vif_type: str, reason: str) -> Port:
    return replace(port, vif_type=vif_type, vif_details={}, status="DOWN", status_reason=reason)


def _bound(port: Port, binding: Binding) -> Port:
    details = {"connectivity": "l2", "port_filter": False, "bridge_name": binding.bridge}
    waiting = _down(port, binding.vif_type, f"Waiting for the agent of host {port.host}.")
    return replace(waiting, vif_details={**details, **binding.details})


def _arrive(ctx: Context, port: Port, binding: Binding) -> None:
    id, segment = str(uuid.uuid4()), binding.segment
    place = {"port_id": port.id, "host": port.host, "segment_id": segment.id}
    ctx.tx.run(_INSERT, id=id, **place, decision=binding, wired=False, reason=port.status_reason)
    status.gate(ctx, id)
    first = carriers.add_port(ctx.tx, segment.id, port.host)
    event = PortArrived(
        port=port, host=port.host, segment=segment, first=first, request_id=ctx.request_id
    )
    journal.moved(ctx, event, id)


def _leave(ctx: Context, port: Port, current: AnyRow) -> None:
    segment = msgspec.convert(current.decision, Binding).segment
    ctx.tx.run(_DELETE, id=current.id)
    last = carriers.remove_port(ctx.tx, segment.id, current.host)
    event = PortLeft(
        port=port, host=current.host, segment=segment, last=last, request_id=ctx.request_id
    )
    journal.moved(ctx, event, current.id)
