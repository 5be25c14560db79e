"""All that should be, along one path. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from quantum.core.access import Caller
from quantum.core.routing.homes import Home
from quantum.core.routing.wiring import Interface
from quantum.hints import one_line
from quantum.model import FloatingIp, Network, Port, Router, Segment, Subnet
from quantum.model.filters import ICMP, ICMPV6, TCP, UDP, Group, Member
from quantum.model.resources import Owned

_LONGEST_NAME = 64


class Service(NamedTuple):
    """What is to get through."""

    protocol: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.protocol.upper()} port {self.port}" if self.port else "ping"

    def number(self, version: int) -> int:
        return {"tcp": TCP, "udp": UDP}.get(self.protocol, ICMP if version == 4 else ICMPV6)


class HostFacts(NamedTuple):
    alive: bool
    silent_for: float
    linux: bool
    """Only then can its agent be asked."""


@dataclass(frozen=True, kw_only=True)
class Guest:
    port: Port
    network: Network
    segment: Segment
    subnet: Subnet | None
    address: str
    """Empty, and with no subnet, if it has none of the path's IP version."""
    host: str
    """Empty unless it is bound."""
    found_on: str
    """The other host that has its device, or whose name it nearly gave. It is for admins."""
    witness: str
    """A Linux host on its segment: its own, if it has one."""
    held: bool
    """A listener keeps it from being ACTIVE."""
    dhcp_host: str | None
    """The network host that serves it: empty if there is none, and None if its own host does."""
    dhcp_fault: str
    """What that network host last reported."""
    floating: Sequence[FloatingIp]
    other_nics: bool

    @property
    def name(self) -> str:
        return called(self.port, self.port.device_id or self.port.dns_name)

    def next_hop(self, address: str) -> str | None:
        """As DHCP tells it: empty for a neighbour, and None if there is no way."""
        assert self.subnet
        routes = [
            (self.subnet.cidr, ""),
            *((route.destination, route.nexthop) for route in self.subnet.host_routes),
        ]
        fitting = [(ip_network(to).prefixlen, via) for to, via in routes if within(address, to)]
        if not fitting:
            return self.subnet.gateway_ip
        via = max(fitting, key=lambda route: route[0])[1]
        return "" if via and ip_address(via).is_unspecified else via


@dataclass(frozen=True, kw_only=True)
class Gateway:
    """A router that is on one of the guests' subnets."""

    router: Router
    name: str
    interfaces: Sequence[Interface]
    homes: Mapping[str, Home]
    """Those on the guests' hosts, and on network hosts."""
    external: Network | None
    external_subnets: Sequence[Subnet]
    outer_ports: Mapping[str, Port]
    """Its port on the external network, by host."""

    def on(self, subnet: Subnet | None) -> Interface | None:
        return next((i for i in self.interfaces if subnet and i.subnet_id == subnet.id), None)


@dataclass(frozen=True, kw_only=True)
class Case:
    caller: Caller
    now: str
    version: int
    service: Service | None
    source: Guest | None
    source_address: str
    """Empty if only the target itself is to be looked at."""
    target: Guest | None
    target_address: str
    """The one that the source calls."""
    floating: FloatingIp | None
    """Set if that is a floating IP."""
    asked_by_fixed: bool
    """The caller named the target by its fixed address."""
    gateways: Sequence[Gateway]
    hosts: Mapping[str, HostFacts]
    groups: Mapping[str, Group]
    group_names: Mapping[str, str]
    members: Sequence[Member]
    """Of the groups that those name, at least the members that either end could be."""
    external_id: str
    """The external network that a new gateway would be on, if there is only one to choose."""
    spare_router_id: str
    """The target's project's, if it has just one and the guests' subnets could join it."""
    spare_floating: Mapping[str, str]
    """By external network, a floating IP of the target's project that leads nowhere."""
    target_is_free: bool
    """Its address is on a router's external network, where no port has it."""


def called(resource: Owned, otherwise: str = "") -> str:
    return one_line(resource.name or otherwise)[:_LONGEST_NAME] or resource.id[:8]


def within(address: str, cidr: str) -> bool:
    return ip_address(address) in ip_network(cidr)
