"""What the namespace of a router, or of an edge, should hold. No I/O."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network

from msgspec import Struct

from quantum.model.hostrouter import HostRouter
from quantum.model.hoststate import HostState
from quantum_agents.anycast import Anycast
from quantum_agents.gateway.attachments import ANYWHERE, Attachment, Claim, attachments
from quantum_agents.gateway.audience import Audience
from quantum_agents.gateway.rules import FROM_OUTSIDE, OUT, TRANSIT, Nat, edge_table, router_table
from quantum_agents.layouts import MAIN, Device, Layout, Route

ROUTER, EDGE = "quantum-router-", "quantum-edge-"
"""With a router's id, or an edge port's, these name a namespace."""

_EDGE_END6, _ROUTER_END6 = "fe80::1", "fe80::2"
_SYSCTLS = {
    "ipv4/ip_forward": "1",
    "ipv6/conf/all/forwarding": "1",
    f"ipv4/neigh/{OUT}/proxy_delay": "0",
}


class Plan(Struct, frozen=True, kw_only=True):
    layout: Layout
    claims: frozenset[Claim]
    source: str
    """Describes how sources are translated. When it changes, no connection can go on."""
    floating: Mapping[str, str] = {}
    """The same for each floating IP's connections."""
    advertised: tuple[tuple[str, str], ...] = ()
    """Each IPv6 prefix, and its `ipv6_ra_mode`."""
    inner: tuple[str, ...] = ()
    """The devices on projects' networks."""


class Transit(Struct, frozen=True):
    """The link between a distributed router and its edge. No two on a host have one number."""

    router: HostRouter
    number: int

    @property
    def device(self) -> str:
        return f"to{self.number}"

    @property
    def edge_end(self) -> str:
        return str(TRANSIT[256 + 2 * self.number])

    @property
    def router_end(self) -> str:
        return str(TRANSIT[257 + 2 * self.number])


def router_plan(
    router: HostRouter, state: HostState, audience: Audience, host: str, number: int
) -> Plan:
    inner = attachments(router.interfaces, state)
    outer = attachments([router.gateway], state)
    floating = [each.address for each in router.floating_ips]
    routes = [route for end in inner for route in end.routes()]
    devices: list[Device] = []
    claims: set[Claim] = set()
    tables = []
    own: tuple[str, ...] = ()
    moving = []
    if router.mode == "distributed":
        for end in inner:
            shared = _anycast(end, audience, host)
            devices += shared.devices
            tables.append(shared.table)
            moving += audience.moving(end.port)
            claims.update(end.claims(shared.wire) if shared.distant else ())
        for end in outer:
            transit = Transit(router, number)
            own = (transit.router_end,)
            devices.append(_router_end(transit, end))
            routes.append(Route(destination=ANYWHERE[4], device=OUT, via=transit.edge_end))
            if end.has_ipv6:
                routes.append(Route(destination=ANYWHERE[6], device=OUT, via=_EDGE_END6))
        extra = _extra_routes(router, inner)
    else:
        for end in inner:
            devices.append(end.plain())
            claims.update(end.claims(end.device))
        for end in outer:
            own = end.ipv4
            devices.append(end.plain(floating))
            claims.update(end.claims(OUT, floating))
            routes += end.routes()
        extra = _extra_routes(router, [*inner, *outer])
    nat, diversions = _nat(router, inner, outer, own, extra)
    connected = {route.destination for route in routes if not route.via}
    routes += (route for route in extra if route.destination not in connected)
    subnets = [subnet for end in inner for _, subnet in end.homes]
    return Plan(
        layout=Layout(
            devices=tuple(devices),
            routes=(*routes, *diversions),
            tables=(*tables, router_table(nat, moving)),
            sysctls=_SYSCTLS,
        ),
        claims=frozenset(claims),
        source=f"{router.gateway} {nat.source}",
        floating={
            each.address: f"{each.port_id} {each.fixed_address}" for each in router.floating_ips
        },
        advertised=tuple(sorted({(s.cidr, s.ipv6_ra_mode) for s in subnets if s.ipv6_ra_mode})),
        inner=tuple(end.device for end in inner if end.network.admin_state_up),
    )


def edge_plan(end: Attachment, transits: Sequence[Transit]) -> Plan:
    floating = [each.address for transit in transits for each in transit.router.floating_ips]
    devices, routes = [end.plain(proxied=floating)], list(end.routes())
    for transit in transits:
        addresses = _link_addresses(end, transit.edge_end, _EDGE_END6)
        devices.append(Device(name=transit.device, mtu=end.network.mtu, addresses=addresses))
        hosts = [(f"{each.address}/32", MAIN) for each in transit.router.floating_ips]
        routed = (cidr for cidr in transit.router.routed if end.has_ipv6 or ":" not in cidr)
        for cidr, table in (*hosts, *((cidr, FROM_OUTSIDE) for cidr in routed)):
            via = _ROUTER_END6 if ":" in cidr else transit.router_end
            routes.append(Route(destination=cidr, device=transit.device, via=via, table=table))
    source = next(iter(end.ipv4), "")
    return Plan(
        layout=Layout(
            devices=tuple(devices),
            routes=tuple(routes),
            tables=(edge_table(source),),
            sysctls=_SYSCTLS,
        ),
        claims=frozenset(end.claims(OUT, floating)),
        source=source,
    )


def served_floating_ips(router: HostRouter, working: Sequence[Attachment]) -> tuple[str, ...]:
    """The ids of those that these ports are enough for."""
    if all(end.device != OUT for end in working):
        return ()
    cidrs = [ip_network(s.cidr) for end in working if end.device != OUT for _, s in end.homes]
    return tuple(
        each.id
        for each in router.floating_ips
        if any(ip_address(each.fixed_address) in cidr for cidr in cidrs)
    )


def _anycast(end: Attachment, audience: Audience, host: str) -> Anycast:
    return Anycast(
        name=end.device,
        leg=end.leg_name,
        host=host,
        mac_address=end.port.mac_address.lower(),
        mtu=end.network.mtu,
        addresses=end.addresses,
        local=audience.local(end.port),
        distant=audience.distant(end.port),
    )


def _router_end(transit: Transit, edge: Attachment) -> Device:
    return Device(
        name=OUT,
        peer=transit.device,
        peer_space=EDGE + edge.port.id,
        mtu=edge.network.mtu,
        addresses=_link_addresses(edge, transit.router_end, _ROUTER_END6),
    )


def _link_addresses(edge: Attachment, ipv4: str, ipv6: str) -> frozenset[str]:
    """IPv6 only if it is needed, as the host may have none."""
    return frozenset({f"{ipv4}/31", f"{ipv6}/64"} if edge.has_ipv6 else {f"{ipv4}/31"})


def _extra_routes(router: HostRouter, ends: Sequence[Attachment]) -> list[Route]:
    links = [(ip_network(r.destination), r.device) for e in ends for r in e.routes() if not r.via]
    hops = defaultdict(list)
    for route in router.routes:
        devices = (device for cidr, device in links if ip_address(route.nexthop) in cidr)
        if device := next(devices, None):
            hops[route.destination].append((device, route.nexthop))
    return [
        Route(destination=destination, device=device, via=via, others=tuple(others))
        for destination, ((device, via), *others) in hops.items()
    ]


def _nat(
    router: HostRouter,
    inner: Sequence[Attachment],
    outer: Sequence[Attachment],
    own: tuple[str, ...],
    extra: Sequence[Route],
) -> tuple[Nat, list[Route]]:
    """And the routes that take diverted guests' packets on to their real gateways."""
    homes = [(end, address, subnet) for end in inner for address, subnet in end.homes]
    masks: dict[str, str] = {}
    marks: dict[str, int] = {}
    undiverted, routes = set(), []
    for end, address, subnet in homes:
        cidr = ip_network(subnet.cidr)
        guests = [each for each in router.floating_ips if ip_address(each.fixed_address) in cidr]
        masks.update((each.fixed_address, address) for each in guests if each.masqueraded)
        if subnet.gateway_ip and (diverted := [each for each in guests if each.diverted]):
            table = (
                int.from_bytes(hashlib.blake2b(subnet.id.encode(), digest_size=3).digest()) + 256
            )
            marks.update((each.fixed_address, table) for each in diverted)
            hops = {route.destination: route.nexthop for route in subnet.host_routes}
            for destination, via in {ANYWHERE[4]: subnet.gateway_ip, **hops}.items():
                if any(via == own for _, own, _ in homes):
                    undiverted.add((subnet.cidr, destination))
                else:
                    via = "" if ip_address(via).is_unspecified else via
                    routes.append(
                        Route(destination=destination, device=end.device, via=via, table=table)
                    )
    subnets = tuple(subnet.cidr for _, _, subnet in homes)
    beyond = (route.destination for route in extra if dict(route.hops).keys() != {OUT})
    behind = (*subnets, *beyond)
    routed = tuple(cidr for cidr in behind if ":" in cidr or not router.enable_snat)
    metadata = {end.network.metadata_address for end in inner} - {""}
    nat = Nat(
        source=next(iter(own), "") if router.enable_snat else "",
        hairpin=next((address for end in outer for address in end.ipv4), ""),
        own=own,
        subnets=subnets,
        behind=behind,
        routed=router.routed if router.mode == "distributed" else routed,
        floating=router.floating_ips,
        masks=masks,
        marks=marks,
        undiverted=tuple(sorted(undiverted)),
        metadata=tuple(sorted(metadata)),
    )
    return nat, routes
