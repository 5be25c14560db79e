"""What dnsmasq is told of one segment: the text of its files. No I/O.

Nothing reaches a file as it came from the server. Each value is parsed, and written afresh.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

from quantum.model.dhcp import (
    ADDRESS_NAME,
    ROUTER,
    ROUTES,
    Domain,
    Value,
    host_name,
    packed_routes,
    values_of,
)
from quantum.model.hoststate import DhcpService, Endpoint, HostNetwork, HostSubnet
from quantum_agents.dhcp.relay import RELAY
from quantum_agents.dhcp.settings import DhcpSettings

DEVICE = "dhcp"
HOSTS, OPTIONS, NAMES, LEASES = "hosts", "options", "names", "leases"

_DNS, _HOST_NAME, _MTU, _SEARCH, _DNS6, _SEARCH6 = 6, 12, 26, 119, 23, 24
_ON_LINK, _DEFAULT = IPv4Address(0), IPv4Network("0.0.0.0/0")
_LONGEST_OPTION = 255
MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
_STATEFUL, _STATELESS = "dhcpv6-stateful", "dhcpv6-stateless"

# A guest's options must be tied to it by tags. dnsmasq 2.86 to 2.90 crashes on rereading a
# hosts file that sets one, so each byte of a MAC sets a tag instead, and six name a guest.
_BYTE_TAGS = "".join(
    f"dhcp-mac=set:{place}-{byte:02x},{'*:' * place}{byte:02x}{':*' * (5 - place)}\n"
    for place in range(6)
    for byte in range(256)
)

Address = IPv4Address | IPv6Address


class Entry(NamedTuple):
    """A guest's part of the files."""

    host: str = ""
    options: str = ""
    addresses: tuple[str, ...] = ()
    """Those that it may lease."""
    fault: str = ""


class _Served(NamedTuple):
    subnet: HostSubnet
    tag: str
    cidr: IPv4Network | IPv6Network
    own: Address | None
    """None if the subnet had no address to spare."""

    @property
    def mode(self) -> str:
        return self.subnet.ipv6_address_mode or self.subnet.ipv6_ra_mode or _STATEFUL

    @property
    def leased(self) -> IPv4Network | IPv6Network:
        """dnsmasq takes no IPv6 range that is wider than a /64."""
        if self.cidr.version == 4 or self.cidr.prefixlen >= 64:
            return self.cidr
        return IPv6Network((self.cidr.network_address, 64))

    @property
    def is_direct(self) -> bool:
        return self.own is not None and self.leased == self.cidr


class Scope:
    def __init__(self, network: HostNetwork, service: DhcpService, settings: DhcpSettings) -> None:
        self.network = network
        self.service = service
        self._settings = settings
        self._domain = Domain.parse(network.dns_domain)
        self._mac = bytes.fromhex(service.mac_address.replace(":", ""))
        own = {fixed.subnet_id: ip_address(fixed.ip_address) for fixed in service.fixed_ips}
        self._subnet_ids = {subnet.id for subnet in network.subnets}
        self._served = {
            subnet.id: _Served(subnet, f"s{number}", ip_network(subnet.cidr), own.get(subnet.id))
            for number, subnet in enumerate(network.subnets)
            if subnet.enable_dhcp
        }
        self._spare = IPv4Address(service.spare_address)
        # No guest is told of it, but dnsmasq serves no link where its only address is link-local.
        self._spare6 = IPv6Address(b"\xfd" + self._mac + bytes(8) + b"\1")

    @property
    def addresses(self) -> frozenset[str]:
        """The server's own, with prefix lengths."""
        found = set()
        for served in self._served.values():
            if served.own:
                found.add(f"{served.own}/{served.cidr.prefixlen}")
            elif served.cidr.version == 4:
                found.add(f"{self._spare}/32")
            else:
                found.add(f"{self._spare6}/64")
        return frozenset(found)

    @property
    def foreign(self) -> list[str]:
        """The subnets on the link in which it has no address."""
        held = {id for id, served in self._served.items() if served.own}
        return [str(ip_network(each.cidr)) for each in self.network.subnets if each.id not in held]

    @property
    def leases_ipv6(self) -> bool:
        return any(s.cidr.version == 6 and s.mode == _STATEFUL for s in self._served.values())

    @property
    def duid(self) -> bytes:
        """The same on every host. It is of the type that an enterprise assigns, with number 0."""
        return b"\0\2" + bytes(4) + self._mac

    def server_for(self, address: str) -> str:
        """The address from which it serves that one."""
        leased = ip_address(address)
        for served in self._served.values():
            if served.own and leased in served.cidr:
                return str(served.own)
        return str(self._spare if leased.version == 4 else self._spare6)

    def config(self, folder: Path) -> str:
        lines = [
            f"interface={DEVICE}",
            *("no-hosts", "no-resolv", "domain-needed", "bogus-priv", "log-async"),
            f"domain={self._domain}",
            f"local=/{self._domain}/",
            f"addn-hosts={folder / NAMES}",
            f"dhcp-hostsfile={folder / HOSTS}",
            f"dhcp-optsfile={folder / OPTIONS}",
            f"dhcp-leasefile={folder / LEASES}",
            "dhcp-lease-max=1000000",
            # So a guest that renews a lease of which this server knows nothing is given it.
            "dhcp-authoritative",
            *("no-ping", "dhcp-ignore-names", "dhcp-ignore-clid"),
            # Another server may be in charge of such a guest, and must not be contradicted.
            "dhcp-ignore=tag:!dhcpv6,tag:!known",
            f"dhcp-duid=0,{self._mac.hex(':')}",
            f"ra-param={DEVICE},600,0",
        ]
        for subnet in self.network.subnets:
            lines.append(f"synth-domain={self._domain},{ip_network(subnet.cidr)},{ADDRESS_NAME}")
        if self._settings.resolvers:
            lines.append(f"server={RELAY[0]}#{RELAY[1]}")
        for served in self._served.values():
            lines.extend(self._range(served))
        if not any(served.cidr.version == 4 for served in self._served.values()):
            # With no DHCP to do it would not read the options, which advertisements carry too.
            lines.append(f"dhcp-range={self._spare},static,255.255.255.255")
        return "\n".join([*lines, _BYTE_TAGS])

    def options(self) -> str:
        """Those of the subnets. A guest's own take their place."""
        lines = [_option([], 4, _MTU, self.network.mtu)]
        lines += [_option([], v, c, (self._domain,)) for v, c in ((4, _SEARCH), (6, _SEARCH6))]
        every: dict[Address, None] = {}
        for served in self._served.values():
            servers = self._name_servers(served)
            if served.cidr.version == 6:
                every.update(dict.fromkeys(servers))
                lines.append(_option([served.tag], 6, _DNS6, servers))
                continue
            gateway = self._gateway(served)
            lines.append(_option([served.tag], 4, _DNS, servers))
            lines.append(_option([served.tag], 4, ROUTER, (gateway,) if gateway else ()))
            lines.append(_option([served.tag], 4, ROUTES, self._routes(served, gateway, False)))
        # A request for information alone names no subnet.
        lines.append(_option([], 6, _DNS6, tuple(every)[:8]))
        return "".join(lines)

    def concerns(self, port: Endpoint) -> bool:
        return any(fixed.subnet_id in self._subnet_ids for fixed in port.fixed_ips)

    def entry(self, port: Endpoint) -> Entry:
        try:
            return self._entry(port)
        except ValueError as error:
            reason = str(error).removesuffix(".")
            return Entry(fault=f"DHCP cannot serve the port: {reason}{'.' * (reason[-1] != '?')}")

    def names(self, port: Endpoint) -> str:
        with suppress(ValueError):
            name = host_name(port.dns_name)
            # Left bare, any other could stand for a name outside the network's domain.
            bare = "" if "." in name or name == "localhost" else f" {name}"
            addresses = (_address(fixed.ip_address) for fixed in port.fixed_ips)
            return "".join(f"{address} {name}.{self._domain}{bare}\n" for address in addresses)
        return ""

    def _entry(self, port: Endpoint) -> Entry:
        if not MAC.fullmatch(port.mac_address):
            raise ValueError("its MAC address is malformed")
        first: _Served | None = None
        addresses: list[Address] = []
        fault = ""
        for fixed in port.fixed_ips:
            served, address = self._served.get(fixed.subnet_id), _address(fixed.ip_address)
            if served and address.version == 4 and not first:
                first, addresses = served, [address, *addresses]
            elif served and address.version == 6 and served.mode == _STATEFUL:
                if why := _beyond_reach(served, address):
                    fault = why
                else:
                    addresses.append(address)
        del addresses[15 + bool(first) :]  # A line of dnsmasq's holds 1024 characters.

        values: dict[tuple[int, int], Value] = {}
        if port.dns_name:
            values[4, _HOST_NAME] = host_name(port.dns_name)
        values.update(values_of(port.extra_dhcp_opts))
        routers = values.get((4, ROUTER))
        if first and (port.preferred_gateway or routers is not None):
            gateway = self._gateway(first)
            if isinstance(routers, tuple):
                gateway = IPv4Address(routers[0]) if routers else None
            values.setdefault((4, ROUTES), self._routes(first, gateway, port.preferred_gateway))

        tags = [f"{place}-{byte}" for place, byte in enumerate(port.mac_address.split(":"))]
        return Entry(
            host=",".join([port.mac_address, *map(_word, addresses)]) + "\n" if addresses else "",
            options="".join(_option(tags, *key, value) for key, value in values.items()),
            addresses=tuple(map(str, addresses)),
            fault=fault,
        )

    def _range(self, served: _Served) -> Iterator[str]:
        start, time = served.cidr.network_address, f"{self._settings.lease_seconds}s"
        begin = f"dhcp-range=set:{served.tag},{start}"
        if served.cidr.version == 4:
            yield f"{begin},static,{served.cidr.netmask},{time}"
            if not served.own:
                yield f"shared-network={self._spare},{start}"
            return
        advertised = served.subnet.ipv6_ra_mode
        if advertised and served.mode != _STATEFUL:
            yield f"{begin},{'ra-stateless' if served.mode == _STATELESS else 'ra-only'},64,{time}"
        elif served.mode != "slaac":
            # Asked to advertise one such subnet, it advertises all. An off-link one says nothing.
            mode = "static" if advertised else "static,off-link"
            yield f"{begin},{mode},{served.leased.prefixlen},{time}"
            if not served.is_direct:
                yield f"shared-network={DEVICE},{start}"
            elif advertised:
                yield "enable-ra"

    def _name_servers(self, served: _Served) -> tuple[Address, ...]:
        named = map(_address, served.subnet.dns_nameservers)
        if usable := [address for address in named if address.version == served.cidr.version]:
            return tuple(address for address in usable if not address.is_unspecified)
        if served.own or served.cidr.version == 4:
            return (served.own or self._spare,)
        return ()

    def _gateway(self, served: _Served) -> IPv4Address | None:
        return IPv4Address(served.subnet.gateway_ip) if served.subnet.gateway_ip else None

    def _routes(self, served: _Served, gateway: IPv4Address | None, preferred: bool) -> bytes:
        """A client that is given these ignores the router option, so the default is among them."""
        routes: dict[IPv4Network, IPv4Address] = {}
        if not served.own:
            routes[IPv4Network(self._spare)] = _ON_LINK
        if gateway and gateway not in served.cidr:
            routes[IPv4Network(gateway)] = _ON_LINK
        if self.network.metadata_address:
            routes[IPv4Network(self.network.metadata_address)] = IPv4Address(
                served.own or self._spare
            )
        for route in served.subnet.host_routes:
            routes[IPv4Network(route.destination)] = IPv4Address(route.nexthop)
        if default := routes.get(_DEFAULT, gateway):
            routes[_DEFAULT] = default
            for half in _DEFAULT.subnets() if preferred else ():
                routes.setdefault(half, default)
        neighbours = [
            (IPv4Network(other.cidr), _ON_LINK)
            for other in self.network.subnets
            if other.ip_version == 4 and other.id != served.subnet.id
        ]
        # A next hop must be reachable by the time that a client comes to its route.
        needed = packed_routes(sorted(routes.items(), key=lambda route: route[1] != _ON_LINK))
        neighbours = [route for route in neighbours if route[0] not in routes]
        return packed_routes(neighbours[: max(0, _LONGEST_OPTION - len(needed)) // 9]) + needed


def _beyond_reach(served: _Served, address: Address) -> str:
    name = f"Subnet {served.subnet.id}"
    if address not in served.leased:
        return (
            f"{name} is wider than a /64, and DHCPv6 serves only {served.leased} of it. "
            "Give the port an address there, or use a /64."
        )
    if served.is_direct or not served.subnet.ipv6_ra_mode:
        return ""
    if served.own:
        return f"{name} is wider than a /64, so it cannot be advertised. Use a /64."
    return (
        f"{name} had no address to spare for DHCP, so it cannot be advertised. "
        "Widen its allocation_pools."
    )


def _address(text: str) -> Address:
    """Without a scope, which may hold any text."""
    return ip_address(ip_address(text).packed)


def _word(item: Address | Domain) -> str:
    return f"[{item}]" if isinstance(item, IPv6Address) else str(item)


def _option(tags: Iterable[str], version: int, code: int, value: Value) -> str:
    """With no value, it keeps dnsmasq from sending one of its own."""
    words: Iterable[str]
    if isinstance(value, str):
        words = ['"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"']
    elif isinstance(value, bytes):
        words = [value.hex(":")] if value else []
    elif isinstance(value, int):
        words = [str(value)]
    else:
        words = map(_word, value)
    name = f"option6:{code}" if version == 6 else str(code)
    return ",".join([*(f"tag:{tag}" for tag in tags), name, *words]) + "\n"
