"""Keeps the port under which hosts serve DHCP, and chooses its network host.

A network has one, or one for each segment that has subnets of its own. Its `device_id` is the id of
that network or segment. It is made when a host first has to serve, and takes its addresses from
the far end of the pools, where users seldom ask for one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import addressing, backlog, carriers, journal, network_hosts, presence, teardown
from quantum.core.context import Context
from quantum.core.facts import Edit, Fact, HostChanged, Move, Unhosted
from quantum.core.network_hosts import NetworkHost
from quantum.db import records, tables
from quantum.db.tables import agents, bindings, networks, ports, subnets
from quantum.errors import BindingFailed, ServicePortInUse
from quantum.model import FixedIp, Network, Port, Segment, Subnet
from quantum.model.hoststate import DhcpService

OWNER = "network:dhcp"

_PORTS = select(ports).where(ports.c.device_id.in_(bindparam("ids")), ports.c.device_owner == OWNER)
_HOSTED = select(bindings.c.port_id).where(bindings.c.port_id.in_(bindparam("ids")))
_NETWORK = select(networks).where(networks.c.id == bindparam("id"))
_c = tables.carriers.c
_CARRIED = (
    select(_c.host)
    .join_from(tables.carriers, agents, agents.c.host == _c.host)
    .where(_c.segment_id.in_(bindparam("ids")), _c.ports > 0, agents.c.runs_services)
    .limit(1)
)
# A DHCP port is *kept* while it is on a network host that is not lost.
_KEPT = (
    select(ports.c.device_id)
    .join_from(bindings, ports)
    .join(agents, agents.c.host == bindings.c.host)
    .where(bindings.c.role == "dhcp", agents.c.network_host, ~agents.c.lost)
)
_SERVED = select(*subnets.c["network_id", "segment_id"]).where(subnets.c.enable_dhcp)
_IS_KEPT = _KEPT.where(bindings.c.port_id == bindparam("port_id"))
_NETWORK_HOSTS = select(agents.c.host).where(agents.c.network_host)

_Keepers = Callable[[], dict[str, NetworkHost]]
"""Gives the network hosts. Asking takes a lock that all networks share, so it is put off."""


def follow(ctx: Context, facts: Sequence[Fact]) -> None:
    network_ids, hosts = set(), set()
    gained: Counter[tuple[str, str]] = Counter()
    for fact in facts:
        match fact:
            case Edit(old=Subnet() as subnet) | Edit(new=Subnet() as subnet):
                network_ids.add(subnet.network_id)
            case Edit(old=Network() as was, new=Network() as now) if was.segments != now.segments:
                network_ids.add(now.id)
            case Edit(old=Port(device_owner="network:dhcp") as old, new=new):
                if isinstance(new, Port) and old.admin_state_up and not new.admin_state_up:
                    raise ServicePortInUse(
                        f"Port {old.id} is DHCP's, and cannot be disabled. "
                        "Set its subnets' enable_dhcp to false instead."
                    )
                if not isinstance(new, Port) or _identity(new) != _identity(old):
                    network_ids.add(old.network_id)
                    journal.renew(ctx, old.network_id)
            case Move(role="dhcp"):
                network_ids.add(fact.port.network_id)
                gained[fact.port.network_id, fact.port.id] += 1 if fact.arrived else -1
            case Move(arrived=True, alone=True):
                if not _ports(ctx, [fact.port.network_id, fact.segment.id]):
                    network_ids.add(fact.port.network_id)
            case HostChanged():
                hosts.add(fact.host)
            case Unhosted(kind="network"):
                network_ids.add(fact.id)
    for (network_id, _), count in gained.items():
        if count:  # Its other hosts are told whether it has a network host, and not which.
            journal.renew(ctx, network_id)
    plain = hosts - {row.host for row in ctx.tx.all(_NETWORK_HOSTS)} if hosts else hosts
    for host in plain:  # It may have begun to run services, or ceased to be a network host.
        network_ids.update(carriers.networks_on(ctx.tx, host))
    if hosts - plain:
        ctx.tx.lock(network_hosts.CHOOSING)
        kept = {row.device_id for row in ctx.tx.all(_KEPT)}
        unkept = {id for id, segment_id in ctx.tx.all(_SERVED) if (segment_id or id) not in kept}
        network_ids.update(backlog.first_few(ctx, "network", unkept - network_ids))

    @cache
    def keepers() -> dict[str, NetworkHost]:
        ctx.tx.lock(network_hosts.CHOOSING)
        return network_hosts.everyone(ctx)

    ctx.lock_networks(*network_ids)
    for network_id in sorted(network_ids):
        for network in records.as_networks(ctx.tx, ctx.tx.all(_NETWORK, id=network_id)):
            _settle(ctx, network, keepers)


def services(ctx: Context, served: Mapping[str, Sequence[Subnet]]) -> dict[str, DhcpService]:
    """By the id of a network or segment, given its subnets."""
    found = _ports(ctx, served)
    hosted = {row.port_id for row in ctx.tx.all_among(_HOSTED, (p.id for p in found.values()))}
    return {
        scope: DhcpService(
            mac_address=port.mac_address,
            fixed_ips=port.fixed_ips,
            distributed=all(each.distributed for each in served[scope] if each.enable_dhcp),
            has_network_host=port.id in hosted,
        )
        for scope, port in found.items()
    }


def scope_of(subnet: Subnet) -> str:
    """The id of the segment or network whose one DHCP port serves it."""
    return subnet.segment_id or subnet.network_id


def segments_in(network: Network, scope: str) -> list[Segment]:
    return [segment for segment in network.segments if scope in (network.id, segment.id)]


def attach_to_first(ctx: Context, port: Port, hosts: Sequence[str]) -> str | None:
    """Make the first of these that can bind the DHCP port its network host, and name it."""
    segment_id = None if port.device_id == port.network_id else port.device_id
    for host in hosts:
        with suppress(BindingFailed):
            presence.attach(ctx, port, host, "dhcp", central=True, segment_id=segment_id)
            return host
    return None


def _identity(port: Port) -> tuple[object, ...]:
    return port.mac_address, port.fixed_ips, port.device_id, port.device_owner


def _ports(ctx: Context, scopes: Iterable[str]) -> dict[str, Port]:
    return {p.device_id: p for p in records.as_ports(ctx.tx, ctx.tx.all_among(_PORTS, scopes))}


def _settle(ctx: Context, network: Network, keepers: _Keepers) -> None:
    served = defaultdict(list)
    for subnet in records.subnets_of(ctx.tx, network.id):
        if subnet.enable_dhcp:
            served[scope_of(subnet)].append(subnet)
    found = _ports(ctx, [network.id, *(segment.id for segment in network.segments)])
    for scope, spare in found.items():
        if scope not in served and spare.network_id == network.id:
            teardown.remove_port(ctx, spare)
    for scope, its_subnets in served.items():
        port = found.get(scope)
        if port and ctx.tx.first(_IS_KEPT, port_id=port.id):
            _addressed(ctx, network, scope, port, its_subnets)
            continue
        segments = segments_in(network, scope)
        able = network_hosts.best_first(keepers().values(), [segments])
        if port or able or _is_carried(ctx, segments):
            port = _addressed(ctx, network, scope, port, its_subnets)
            _host(ctx, port, keepers(), able)


def _is_carried(ctx: Context, segments: Sequence[Segment]) -> bool:
    return bool(ctx.tx.all_among(_CARRIED, (segment.id for segment in segments)))


def _addressed(
    ctx: Context, network: Network, scope: str, old: Port | None, served: Sequence[Subnet]
) -> Port:
    port = old or presence.new_port(
        ctx, network.id, project_id=network.project_id, device_id=scope, device_owner=OWNER
    )
    held = {fixed.subnet_id: fixed for fixed in port.fixed_ips}

    def address(subnet: Subnet) -> FixedIp | None:
        if subnet.is_autoconfigured:
            return addressing.derived(subnet, port.mac_address)
        if (fixed := held.get(subnet.id)) and fixed.ip_address != subnet.gateway_ip:
            return fixed
        return addressing.take_spare(ctx, subnet)

    fixed_ips = tuple(filter(None, map(address, served)))
    addressing.release(ctx, replace(port, fixed_ips=tuple({*port.fixed_ips} - {*fixed_ips})))
    port = replace(port, fixed_ips=fixed_ips)
    if old is None:
        journal.renew(ctx, network.id)
    return journal.change(ctx, old, port) if old else journal.add(ctx, port)


def _host(ctx: Context, port: Port, keepers: dict[str, NetworkHost], able: Sequence[str]) -> None:
    for host in presence.hosts_of(ctx, port.id):
        if host in keepers and not able:  # It is lost, and may come back.
            return
        presence.detach(ctx, port, host)
    if chosen := attach_to_first(ctx, port, able):
        keepers[chosen] = keepers[chosen]._replace(load=keepers[chosen].load + 1)
