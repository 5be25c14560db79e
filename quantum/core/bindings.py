"""Binds ports to hosts, as their network's plugin decides.

A port has at most one active binding, on the host that it names. While its guest moves it also
has inactive ones, which their hosts wire in the same way but which do not set its status.
`quantum.core.presence` binds the ports of services.
"""

import difflib
import logging
import uuid
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_network
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, insert, or_, select, update

from quantum.core import addressing, carriers, journal, locality, orders, room, status
from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.facts import HostChanged, Move
from quantum.db import records
from quantum.db.tables import agents, bindings, ports
from quantum.db.transaction import AnyRow
from quantum.errors import ApiError, BindingFailed, ServicePortInUse
from quantum.hints import lead, shown
from quantum.model import Address, Binding, Host, Network, Port, Vif
from quantum.model.filters import locked_to
from quantum.model.hoststate import Role
from quantum.model.resources import tap_name

log = logging.getLogger(__name__)

UNBOUND, FAILED = NOT_BOUND = ("unbound", "binding_failed")
_NO_HOST = "The port is not bound to a host. Set its binding:host_id."

_AGENT = select(agents).where(agents.c.host == bindparam("host"))
_HOSTS = select(agents.c.host)
_OF_PORT = select(bindings).where(bindings.c.port_id == bindparam("port_id"))
_INSERT = insert(bindings)
_UPDATE = update(bindings).where(bindings.c.id == bindparam("key"))
_DELETE = delete(bindings).where(bindings.c.id == bindparam("id"))
_ON_HOST = or_(
    ports.c.host == bindparam("host"),
    ports.c.id.in_(select(bindings.c.port_id).where(bindings.c.host == bindparam("host"))),
)
_PORTS_ON = select(ports).where(_ON_HOST).order_by(ports.c.id)
_NETWORKS_ON = select(ports.c.network_id).where(ports.c.host == bindparam("host")).distinct()


def of_port(ctx: Context, port_id: str) -> dict[str, AnyRow]:
    """A port's rows of `bindings`, by host."""
    return {row.host: row for row in ctx.tx.all(_OF_PORT, port_id=port_id)}


def decision(row: AnyRow) -> Binding:
    return msgspec.convert(row.decision, Binding)


def vif_details(binding: Binding) -> dict[str, Any]:
    return {"connectivity": "l2", "bridge_name": binding.bridge, **binding.details}


def unfiltered(ctx: Context, port: Port, host: Host) -> str:
    """Why the port may not be on a host that would not filter it."""
    if host.port_filter or not (port.port_security_enabled and ctx.setup.require_port_filter):
        return ""
    return (
        f"Host {host.name} cannot enforce port security, which [server] require_port_filter asks "
        "for. Use another host, or a port whose port_security_enabled is false."
    )


def agent_of(ctx: Context, host: str) -> AnyRow:
    """The host's row of `agents`, or `BindingFailed`."""
    ctx.lock_hosts(host)
    agent = ctx.tx.first(_AGENT, host=host)
    if agent is None:
        raise BindingFailed(_unknown_host(host, tuple(row.host for row in ctx.tx.all(_HOSTS))))
    return agent


def host_named(ctx: Context, name: str) -> Host:
    return msgspec.convert(agent_of(ctx, name).registration, Host)


def store(
    ctx: Context,
    old: Port | None,
    port: Port,
    *,
    keep_last: bool = False,
    allocation: str = "deferred",
) -> Port:
    """Store a new or changed port, bound to the host that it names if that can be done.

    A binding there that stays on its segment is kept, with all that its host has reported.
    One on the port's last host ends or, with `keep_last`, becomes inactive.
    A waiting port gets its addresses once its segment is known, and then shows `allocation`.
    """
    rows = of_port(ctx, port.id) if old else {}
    _check_guest(port, rows)
    here = rows.get(port.host)
    last = rows.get(old.host) if old and old.host != port.host else None
    binding, segment_id = None, None
    try:
        if port.host:
            agent, network = _choices(ctx, port, here.segment_id if here else None)
            if room.is_waiting(port):  # It need not wait for a host that cannot take it yet.
                segment_id = locality.foregone(ctx, network)
            binding = _ask(ctx, port, network, agent, is_there=here is not None)
            segment_id = binding.segment.id
        port = _bound(port, binding) if binding else _down(port, UNBOUND, _NO_HOST)
    except BindingFailed as error:
        is_chosen = old is None or (old.host, old.fixed_ips) != (port.host, port.fixed_ips)
        if is_chosen and isinstance(error, locality.Misplaced):
            raise _as_told(ctx, old, error.refusal) from None
        log.warning(
            "%sCannot bind port %s: %s", lead(ctx.request_id), port.id, status.plain(str(error))
        )
        port = _down(port, FAILED, status.plain(str(error)))
    if segment_id and room.is_waiting(port):
        fixed_ips = addressing.promised(ctx, port, segment_id)
        port = replace(port, fixed_ips=fixed_ips, ip_allocation=allocation)
    if old and old.host != port.host:
        orders.check_move(ctx, port, host_named(ctx, port.host) if binding else None)
        orders.follow(ctx, port)
    kept = here if here and binding and here.segment_id == binding.segment.id else None
    if kept:
        port = replace(port, **status.standings(ctx, [kept])[0]._asdict())
    port = journal.change(ctx, old, port) if old else journal.add(ctx, port)
    if old:
        status.note_target(ctx, old, port, rows.values())

    if last and keep_last:
        ctx.tx.run(_UPDATE, key=last.id, active=None)
    elif last:
        leave(ctx, port, last)
    if kept:
        ctx.tx.run(_UPDATE, key=kept.id, active=True, profile=port.profile, decision=binding)
    else:
        _replace(ctx, port, here, binding, active=True)
    return port


def store_inactive(ctx: Context, port: Port, host: str, profile: dict[str, Any]) -> None:
    """Add or change a binding on another host than the port's. Raises `BindingFailed`."""
    there = replace(port, host=host, profile=profile)
    rows = of_port(ctx, port.id)
    _check_guest(port, rows)
    row = rows.get(host)
    agent, network = _choices(ctx, there, row.segment_id if row else None)
    binding = _ask(ctx, there, network, agent, is_there=row is not None)
    if row is None:
        orders.check_move(ctx, port, host_named(ctx, host))
    if row and row.segment_id == binding.segment.id:
        ctx.tx.run(_UPDATE, key=row.id, profile=profile, decision=binding)
    else:
        _replace(ctx, _bound(there, binding), row, binding, active=False)


def leave(ctx: Context, port: Port, row: AnyRow) -> None:
    segment = decision(row).segment
    ctx.tx.run(_DELETE, id=row.id)
    last = carriers.remove_port(ctx.tx, segment.id, row.host)
    journal.moved(ctx, Move(port, row.host, segment, row.role, False, last), row.id)


def unbind(ctx: Context, port: Port) -> None:
    """Take a port that is about to be deleted off every host."""
    if port.host:
        orders.check_move(ctx, port, None)
    for row in of_port(ctx, port.id).values():
        leave(ctx, port, row)


def lock_host(ctx: Context, host: str) -> None:
    """Lock a host, and every network that has anything to do with it."""
    ctx.lock_hosts(host)
    with_ports = (row.network_id for row in ctx.tx.all(_NETWORKS_ON, host=host))
    ctx.lock_networks(*with_ports, *carriers.networks_on(ctx.tx, host))


def rebind_all(ctx: Context, host: str) -> None:
    """Decide again for each port on a host, now that the host is not what it was."""
    found = records.as_ports(ctx.tx, ctx.tx.all(_PORTS_ON, host=host))
    ctx.facts.append(HostChanged(host))
    for port in found:
        journal.tell_peers(ctx, port)
        if port.host == host:
            store(ctx, port, port)
            continue
        row = of_port(ctx, port.id)[host]
        try:
            if row.role == "guest":
                store_inactive(ctx, port, host, row.profile)
            else:
                there = replace(port, host=host)
                binding = decide(ctx, there, is_there=True, segment_id=row.segment_id)
                ctx.tx.run(_UPDATE, key=row.id, decision=binding)
        except BindingFailed:
            _lose(ctx, port, row)


def evict(ctx: Context, host: str) -> None:
    """End every binding on a host. Its ports still name it, and bind again if it returns."""
    journal.wake_host(ctx, host)
    ctx.facts.append(HostChanged(host))
    reason = f"Host {host} was evicted. Bind the port elsewhere, or start that host's agent."
    for port in records.as_ports(ctx.tx, ctx.tx.all(_PORTS_ON, host=host)):
        if port.host == host:
            port = journal.change(ctx, port, _down(port, FAILED, reason))
        if row := of_port(ctx, port.id).get(host):
            _lose(ctx, port, row)


def _lose(ctx: Context, port: Port, row: AnyRow) -> None:
    leave(ctx, port, row)
    if row.role != "guest":
        status.refresh_service(ctx, port)


def vif(ctx: Context, port: Port, row: AnyRow | None) -> Vif:
    """The NIC by one of the port's bindings or, with none, as it would be on any host."""
    network = records.network(ctx.tx, port.network_id)
    subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
    home = locality.home_of(port, [*subnets.values()])
    segment = next(each for each in network.segments if home in (None, each.id))
    nowhere = Binding(segment=segment, driver="", vif_type="", bridge="")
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
        **asdict(decision(row) if row else nowhere),
        port_id=port.id,
        network_id=port.network_id,
        host=row.host if row else "",
        mac_address=port.mac_address,
        mtu=network.mtu,
        device=tap_name(port.id),
        addresses=addresses,
        locked_to=locked_to(port),
    )


def decide(ctx: Context, port: Port, *, is_there: bool, segment_id: str | None = None) -> Binding:
    """Ask the plugin. Given `segment_id`, that is the only segment that it is shown."""
    agent, network = _choices(ctx, port, None, segment_id)
    return _ask(ctx, port, network, agent, is_there=is_there)


def _choices(
    ctx: Context, port: Port, current: str | None, only: str | None = None
) -> tuple[AnyRow | None, Network]:
    """The agent of the port's host, if any, and the network with the segments that will do."""
    ctx.lock_hosts(port.host)
    agent, network = ctx.tx.first(_AGENT, host=port.host), records.network(ctx.tx, port.network_id)
    if only:
        segments = tuple(segment for segment in network.segments if segment.id == only)
    else:
        host = msgspec.convert(agent.registration, Host) if agent else None
        segments = locality.usable(ctx, port, network, host, current)
    return agent, replace(network, segments=segments)


def _ask(
    ctx: Context, port: Port, network: Network, agent: AnyRow | None, *, is_there: bool
) -> Binding:
    agent = agent or agent_of(ctx, port.host)
    if not agent.admin_state_up and not is_there:
        raise BindingFailed(
            f"The agent of host {port.host} is disabled. Set its admin_state_up to true."
        )
    host = msgspec.convert(agent.registration, Host)
    if why := unfiltered(ctx, port, host):
        raise BindingFailed(why)
    plugin, handle = ctx.plugin(network.plugin)
    binding = plugin.bind(handle, port, network, host)
    if not isinstance(binding, Binding) or binding.segment not in network.segments:
        raise TypeError(
            f"The plugin '{network.plugin}' must bind to one of the network's segments, "
            f"not return {binding!r}."
        )
    binding = replace(binding, details={**binding.details, "port_filter": host.port_filter})
    return msgspec.json.decode(msgspec.json.encode(binding), type=Binding)  # As it will be stored.


@lru_cache(maxsize=8)  # A bulk may name one wrong host a thousand times.
def _unknown_host(host: str, known: tuple[str, ...]) -> str:
    short = host.partition(".")[0].lower()
    alike = [name for name in known if name.partition(".")[0].lower() == short]
    alike = alike or difflib.get_close_matches(host, known, n=1)
    guess = f" Did you mean '{alike[0]}'?" if alike else ""
    return (
        f"No agent has registered host {shown(host)}.{guess} "
        "Correct the host's name, or start its agent."
    )


def _as_told(ctx: Context, old: Port | None, refusal: ApiError) -> ApiError:
    """A member can change a bound port's addresses, but may not learn its host."""
    if old is None or ctx.caller.is_among(Who.COMPUTE):
        return refusal
    return type(refusal)(
        f"The host of port {old.id} cannot serve it with those fixed_ips. Keep to the subnets of "
        "the segment that it is on, or ask an admin to move it."
    )


def _check_guest(port: Port, rows: Mapping[str, AnyRow]) -> None:
    if any(row.role != "guest" for row in rows.values()):
        raise ServicePortInUse(
            f"Port {port.id} is a service's ({port.device_owner}), and Quantum chooses its hosts. "
            "Leave its binding alone."
        )


def _down(port: Port, vif_type: str, reason: str) -> Port:
    down = status.Standing(host_ready=False, status="DOWN", status_reason=reason)
    return replace(port, vif_type=vif_type, vif_details={}, **down._asdict())


def _bound(port: Port, binding: Binding) -> Port:
    waiting = _down(port, binding.vif_type, _waiting_for(port.host))
    return replace(waiting, vif_details=vif_details(binding))


def _replace(
    ctx: Context, port: Port, old: AnyRow | None, binding: Binding | None, *, active: bool
) -> None:
    """End one binding on `port.host`, and begin another. Either may be None."""
    if old:
        leave(ctx, port, old)
    if binding:
        arrive(ctx, port, port.host, binding, active=active)


def arrive(
    ctx: Context,
    port: Port,
    host: str,
    binding: Binding,
    *,
    active: bool = False,
    role: Role = "guest",
    central: bool = False,
) -> None:
    id, segment = str(uuid.uuid4()), binding.segment
    place = {"port_id": port.id, "host": host, "segment_id": segment.id}
    unseen = {"ready": False, "wired": False, "reason": _waiting_for(host)}
    chosen = {"active": active or None, "profile": port.profile, "decision": binding}
    now = ctx.tx.seconds if role == "guest" else None
    made = {"id": id, "request_id": ctx.request_id, "unready_since": now, "unwired_since": now}
    ctx.tx.run(_INSERT, **made, **place, **unseen, **chosen, role=role, central=central)
    status.gate(ctx, id)
    first = carriers.add_port(ctx.tx, segment.id, host)
    journal.moved(ctx, Move(port, host, segment, role, True, first), id)


def _waiting_for(host: str) -> str:
    return f"Waiting for the agent of host {host}."
