"""Works out what a host should look like, or what of that has changed."""

import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import Column, bindparam, select

from quantum.core import carriers, dhcp, dhcp_fields, journal, orders, routing, scopes
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.core.security import hoststate as security
from quantum.core.why import questions
from quantum.db import changelog, records, tables
from quantum.db.transaction import AnyRow, Crowded, Rows
from quantum.model import Segment, Subnet
from quantum.model.hoststate import HostNetwork, HostPort, HostSubnet, HostUpdate, Peer

_agents, _bindings, _ports = tables.agents, tables.bindings, tables.ports
WATCHER = select(
    *_agents.c["id", "host", "runs_services", "registration"],
    carriers.any_leaving(_agents.c.host).label("has_releases"),
    orders.any_open(_agents.c.host).label("has_orders"),
).where(_agents.c.host == bindparam("host"))


def _columns(kind: type[msgspec.Struct], *more: str) -> list[Column[Any]]:
    """Those of a port that a message needs. The others are most of a row's cost."""
    return [_ports.c[name] for name in (*kind.__struct_fields__, *more) if name in _ports.c]


_BOUND_HERE = (
    select(
        *_columns(HostPort),
        _bindings.c.id.label("binding_id"),
        (_bindings.c.active.is_not(None) | (_bindings.c.role != "guest")).label("active"),
        *_bindings.c["segment_id", "role", "central", "request_id"],
    )
    .join_from(_bindings, _ports)
    .where(_bindings.c.host == bindparam("host"))
)
_BOUND_AMONG = _BOUND_HERE.where(_bindings.c.port_id.in_(bindparam("ids")))
_NETWORKS = select(tables.networks).where(tables.networks.c.id.in_(bindparam("ids")))
_SUBNETS = (
    select(tables.subnets)
    .where(tables.subnets.c.network_id.in_(bindparam("ids")))
    .order_by(tables.subnets.c.position)
)
_PEERS = select(*_columns(Peer, "device_owner"))
_PORTS = _PEERS.where(_ports.c.id.in_(bindparam("ids")))
_PORTS_OF = _PEERS.where(_ports.c.network_id.in_(bindparam("ids")))
_NAMED_PORTS_OF = _PORTS_OF.where(_ports.c.dns_name > "")
_PLACES = (
    select(*_bindings.c["port_id", "segment_id"], *_agents.c["runs_services", "tunnel_address"])
    .join_from(_bindings, _agents, _agents.c.host == _bindings.c.host)
    .where(_bindings.c.port_id.in_(bindparam("ids")))
    .order_by(_bindings.c.active.is_(None), _bindings.c.host)
)


def since(
    ctx: Context, agent: AnyRow, cursor: str, remembered: scopes.Remembered, can_queue: bool
) -> tuple[HostUpdate, Interest]:
    """What has changed for a host since `cursor`, and what to wait for after that.

    `agent` is its row of `WATCHER`. A caller that can queue takes its turn for a whole state.
    """
    host, issued_to = agent.host, f"{agent.id}-{_settings_digest(ctx)}"
    place = _place(cursor, issued_to)
    (head, mark), unbroken = changelog.locate(ctx.tx, place)
    position = place.seq if place and unbroken else None
    watcher = scopes.Watcher(host, agent.runs_services, agent.registration["port_filter"])
    touched: Rows = ()
    if position is not None:
        at, then = remembered.get(host, (None, None))
        scope, touched = scopes.follow(ctx, watcher, then if at == cursor else None, position, head)
    elif can_queue:
        raise Crowded("whole states")
    else:
        scope = scopes.read(ctx, watcher)
    cursor = f"{issued_to}.{mark}.{head}"
    remembered[host] = cursor, scope

    own, asked = journal.host_topic(host), questions.topic(host)
    named, whole = scope.named, scope.whole
    renewed = {row.network_id for row in touched if row.network_id and not row.port_id}
    port_ids = {row.port_id for row in touched if row.port_id and row.topic == own}
    peer_ids = {
        row.port_id
        for row in touched
        if row.port_id and row.topic != own
        if row.network_id in named and row.network_id not in renewed
    }
    router_ids = {row.router_id for row in touched if row.router_id}
    if position is None:
        renewed, rows = set(scope.carried), ctx.tx.all(_BOUND_HERE, host=host)
    else:
        rows = ctx.tx.all_among(_BOUND_AMONG, port_ids, host=host)
    peer_rows = [
        *ctx.tx.all_among(_PORTS_OF, renewed & whole),
        *ctx.tx.all_among(_NAMED_PORTS_OF, (renewed & named) - whole),
        *(r for r in ctx.tx.all_among(_PORTS, peer_ids) if r.dns_name or r.network_id in whole),
    ]
    wanted_routers = None if position is None else router_ids
    routers = () if wanted_routers == set() else routing.on_host(ctx, host, wanted_routers)
    questioned = position is None or any(row.topic == asked for row in touched)
    answer = HostUpdate(
        cursor=cursor,
        complete=position is None,
        renewed=tuple(renewed),
        networks=_networks(ctx, carriers.in_use(ctx.tx, host, renewed)),
        ports=_host_ports(ctx, rows),
        peers=_peers(ctx, peer_rows),
        routers=tuple(routers),
        removed_ports=tuple(port_ids - {row.id for row in rows}),
        removed_peers=tuple(peer_ids - {row.id for row in peer_rows}),
        removed_routers=tuple(router_ids - {router.id for router in routers}),
        request_ids=tuple(sorted({row.request_id for row in touched} - {None})),
        releases=carriers.releases(ctx.tx, host) if agent.has_releases else (),
        orders=orders.open_on(ctx, host) if agent.has_orders else (),
        questions=questions.open_on(ctx, host) if questioned else (),
    )
    if watcher.filters and (touched or answer.complete):
        answer = security.add_to(ctx, answer, host, scope.groups, touched)
    return answer, Interest(scope.topics, head)


def _settings_digest(ctx: Context) -> int:
    """Of the settings that reach hosts, whose changes are in no log."""
    setup = ctx.setup
    plugins = [plugin.settings for plugin in setup.plugins.values()]
    return zlib.crc32(repr((setup.dns_domain, setup.metadata.address, plugins)).encode())


def _place(cursor: str, issued_to: str) -> changelog.Place | None:
    """None for a cursor from another store or config, or from before an eviction."""
    found = re.fullmatch(r"(.*)\.([0-9]{1,19})\.([0-9]{1,18})", cursor)
    valid = found and found[1] == issued_to
    return changelog.Place(seq=int(found[3]), mark=int(found[2])) if found and valid else None


def _networks(ctx: Context, segments: Rows) -> tuple[HostNetwork, ...]:
    if not segments:
        return ()
    ids = {row.network_id for row in segments}
    networks = {row.id: row for row in ctx.tx.all_among(_NETWORKS, ids)}
    subnets: defaultdict[str, list[Subnet]] = defaultdict(list)
    for subnet in records.as_subnets(ctx.tx, ctx.tx.all_among(_SUBNETS, ids)):
        subnets[dhcp.scope_of(subnet)].append(subnet)
    services = dhcp.services(ctx, subnets)
    found = []
    for row, segment in zip(segments, records.convert(segments, Segment), strict=True):
        network = networks[row.network_id]
        scope = segment.id if segment.id in subnets else network.id
        found.append(
            HostNetwork(
                id=segment.id,
                network_id=network.id,
                segment=segment,
                mtu=network.mtu,
                admin_state_up=network.admin_state_up,
                subnets=_host_subnets(subnets.get(scope, ())),
                dhcp=services.get(scope),
                dns_domain=dhcp_fields.domain_of(ctx, network.dns_domain),
                metadata_address=str(ctx.setup.metadata.address or ""),
                host_bridge=ctx.plugin(row.plugin)[0].host_bridge(segment),
            )
        )
    return tuple(found)


def _host_subnets(subnets: Sequence[Subnet]) -> tuple[HostSubnet, ...]:
    return msgspec.convert(subnets, tuple[HostSubnet, ...], from_attributes=True)


def _host_ports(ctx: Context, rows: Rows) -> tuple[HostPort, ...]:
    guests: Collection[str] = [row.id for row in rows if row.role == "guest"]
    diversions = defaultdict(str, routing.diversions(ctx, guests) if guests else {})
    fixed_ips = records.fixed_ips(ctx.tx, rows)
    return tuple(records.convert(rows, HostPort, fixed_ips=fixed_ips, divert_to=diversions))


def _peers(ctx: Context, rows: Rows) -> tuple[Peer, ...]:
    places = defaultdict(list)
    for place in ctx.tx.all_among(_PLACES, (row.id for row in rows)):
        places[place.port_id].append(place)
    service, distant, segment_id, tunnels = {}, {}, {}, {}
    for row in rows:
        here = places[row.id]
        service[row.id] = row.device_owner.startswith("network:")
        distant[row.id] = not (service[row.id] or any(place.runs_services for place in here))
        segment_id[row.id] = here[0].segment_id if here else ""
        tunnels[row.id] = [place.tunnel_address for place in here if place.tunnel_address]
    return tuple(
        records.convert(
            rows,
            Peer,
            fixed_ips=records.fixed_ips(ctx.tx, rows),
            service=service,
            distant=distant,
            segment_id=segment_id,
            tunnels=tunnels,
        )
    )
