"""The ports of routers and edges, and the devices, addresses and routes that each brings."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_network

from msgspec import Struct

from quantum.model.filters import link_local
from quantum.model.hostrouter import HostRouter
from quantum.model.hoststate import HostNetwork, HostPort, HostState, HostSubnet
from quantum_agents.gateway.rules import OUT
from quantum_agents.layouts import Device, Route
from quantum_agents.service import Leg, leg_name

ANYWHERE = {4: "0.0.0.0/0", 6: "::/0"}


class Claim(Struct, frozen=True, kw_only=True):
    """An address that a segment must be told is here."""

    leg: str
    device: str
    mac_address: str
    address: str


class Attachment(Struct, frozen=True):
    """A port of a router's or an edge's, on its segment."""

    port: HostPort
    network: HostNetwork

    @property
    def leg_name(self) -> str:
        return leg_of(self.port)

    @property
    def device(self) -> str:
        return f"in{self.leg_name[2:]}" if self.port.role == "router" else OUT

    @property
    def homes(self) -> list[tuple[str, HostSubnet]]:
        """Each of its addresses, and the subnet."""
        subnets = {subnet.id: subnet for subnet in self.network.subnets}
        fixed = self.port.fixed_ips
        return [(ip.ip_address, subnets[ip.subnet_id]) for ip in fixed if ip.subnet_id in subnets]

    @property
    def ipv4(self) -> tuple[str, ...]:
        return tuple(address for address, subnet in self.homes if subnet.ip_version == 4)

    @property
    def has_ipv6(self) -> bool:
        return any(subnet.ip_version == 6 for _, subnet in self.homes)

    @property
    def addresses(self) -> frozenset[str]:
        addresses = set()
        for address, subnet in self.homes:
            cidr = ip_network(subnet.cidr)
            # A router answers for the first address of each IPv6 prefix that it has.
            shadows = cidr.version == 6 and str(cidr[0]) == subnet.gateway_ip != address
            addresses.add(f"{address}/{128 if shadows else cidr.prefixlen}")
            if cidr.version == 6:
                addresses.add(f"{link_local(self.port.mac_address)}/64")
        return frozenset(addresses)

    def plain(self, floating: Iterable[str] = (), proxied: Iterable[str] = ()) -> Device:
        return Device(
            name=self.device,
            peer=self.leg_name,
            mac_address=self.port.mac_address.lower(),
            mtu=self.network.mtu,
            addresses=self.addresses | {f"{address}/32" for address in floating},
            proxied=frozenset(proxied),
        )

    def claims(self, device: str, more: Iterable[str] = ()) -> Iterator[Claim]:
        for address in (*self.addresses, *more):
            yield Claim(
                leg=self.leg_name, device=device, mac_address=self.port.mac_address, address=address
            )

    def routes(self) -> Iterator[Route]:
        """On an external network, to all its subnets and beyond."""
        own = [subnet for _, subnet in self.homes]
        if self.device != OUT:
            yield from (Route(destination=subnet.cidr, device=self.device) for subnet in own)
            return
        yield from (Route(destination=subnet.cidr, device=OUT) for subnet in self.network.subnets)
        for version, anywhere in ANYWHERE.items():
            gateways = (subnet.gateway_ip for subnet in own if subnet.ip_version == version)
            if gateway := next(filter(None, gateways), None):
                yield Route(destination=anywhere, device=OUT, via=gateway)


def attachments(port_ids: Iterable[str], state: HostState) -> list[Attachment]:
    ports = filter(None, map(state.ports.get, port_ids))
    return [Attachment(p, state.networks[p.segment_id]) for p in ports if p.admin_state_up]


def own_attachments(router: HostRouter, state: HostState) -> list[Attachment]:
    gateway = () if router.mode == "distributed" else (router.gateway,)
    return attachments((*router.interfaces, *gateway), state)


def legs_of(ends: Iterable[Attachment], *, shared: bool = False) -> dict[str, Leg]:
    return {
        end.leg_name: Leg(
            segment_id=end.network.id, pinned_mac=end.port.mac_address if shared else ""
        )
        for end in ends
    }


def leg_of(port: HostPort) -> str:
    return leg_name("gateway", port.id)
