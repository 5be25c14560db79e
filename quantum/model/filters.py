"""A port's filter, which each switch renders. `verdicts` says what it means for a packet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network, collapse_addresses, ip_network
from typing import Literal, Protocol

from msgspec import Struct

from quantum.model.resources import AddressPair, FixedIp

ICMP, TCP, UDP, AH, ICMPV6, SCTP = 1, 6, 17, 51, 58, 132
EXTENSION_HEADERS = (43, 44, AH, 60)  # IPv6's, but for 0, which in a rule means any protocol.
WITH_PORTS = (TCP, UDP, SCTP)
MOST_LOCKED_TO = 300  # Room for a /24 as a pair. A hypervisor makes several flows of each.

Direction = Literal["ingress", "egress"]
"""To the guest, or from it."""
MemberKey = tuple[str, str]
"""The ids of a group and of a port."""


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Lets connections be opened. A field that is None matches anything."""

    id: str
    direction: Direction
    ip_version: int
    protocol: int | None = None
    ports: tuple[int, int] | None = None
    """The destination's, with both ends included. Only for a protocol in `WITH_PORTS`."""
    icmp_type: int | None = None
    """Only for ICMP with IPv4, and ICMPv6 with IPv6."""
    icmp_code: int | None = None
    """Only with a type."""
    remote_prefix: str | None = None
    """A CIDR of the rule's IP version, with no host bits. It is never a /0."""
    remote_group: str | None = None
    """Never together with a prefix."""


class Group(Struct, frozen=True, kw_only=True):
    id: str
    rules: tuple[Rule, ...] = ()
    """Their order means nothing. They may overlap."""


class Member(Struct, frozen=True, kw_only=True):
    """One port in one group, as the rules that name the group as their remote see it."""

    group_id: str
    port_id: str
    prefixes: tuple[str, ...] = ()
    """CIDRs of both versions, mostly /32 and /128. Another member's may be the same, or overlap."""

    @property
    def key(self) -> MemberKey:
        return self.group_id, self.port_id


class Source(Struct, frozen=True, order=True):
    """A MAC, and a CIDR from which a guest may send with it."""

    mac_address: str
    prefix: str


class PortFilter(Struct, frozen=True, kw_only=True):
    mac_address: str
    sources: tuple[Source, ...]
    """Each MAC has its IPv6 link-local address among them. One MAC's do not overlap."""
    groups: tuple[str, ...] = ()
    """One that is not known has no rules."""
    granted: tuple[Rule, ...] = ()
    """Egress rules that hold whatever the groups say: to the network's DNS and metadata."""

    @property
    def mac_addresses(self) -> frozenset[str]:
        return frozenset(source.mac_address for source in self.sources)


class Addressed(Protocol):
    """A port, as the server or a host knows it."""

    @property
    def mac_address(self) -> str: ...
    @property
    def fixed_ips(self) -> Sequence[FixedIp]: ...
    @property
    def allowed_address_pairs(self) -> Sequence[AddressPair]: ...
    @property
    def port_security_enabled(self) -> bool: ...


def link_local(mac_address: str) -> str:
    """The IPv6 address that a device with this MAC would give itself."""
    mac = bytes.fromhex(mac_address.replace(":", ""))
    identifier = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    return str(IPv6Address(b"\xfe\x80" + bytes(6) + identifier))


def sources(port: Addressed) -> tuple[Source, ...]:
    by_mac: defaultdict[str, list[str]] = defaultdict(list)
    by_mac[port.mac_address.lower()] += (fixed.ip_address for fixed in port.fixed_ips)
    for pair in port.allowed_address_pairs:
        by_mac[pair.mac_address].append(pair.ip_address)
    found: list[Source] = []
    for mac, texts in by_mac.items():
        prefixes = [ip_network(text, strict=False) for text in (*texts, link_local(mac))]
        four = collapse_addresses(each for each in prefixes if isinstance(each, IPv4Network))
        six = collapse_addresses(each for each in prefixes if isinstance(each, IPv6Network))
        found += (Source(mac, str(prefix)) for prefix in (*four, *six))
    return tuple(sorted(found))


def locked_to(port: Addressed) -> tuple[str, ...] | None:
    """Its sources as `Vif.locked_to` gives them, sorted as text."""
    if not port.port_security_enabled:
        return None
    found = sources(port)
    prefixes = [ip_network(source.prefix) for source in found]
    macs = {source.mac_address for source in found}
    if len(macs) > 1 or sum(prefix.num_addresses for prefix in prefixes) > MOST_LOCKED_TO:
        return None
    return tuple(sorted(str(address) for prefix in prefixes for address in prefix))


def member(group_id: str, port_id: str, addresses: Iterable[str]) -> Member:
    """A /0 does not count: one port's allowed pair would open the group's rules to everyone."""
    prefixes = (ip_network(address, strict=False) for address in addresses)
    counted = {str(prefix) for prefix in prefixes if prefix.prefixlen}
    return Member(group_id=group_id, port_id=port_id, prefixes=tuple(sorted(counted)))


class Members(Mapping[MemberKey, Member]):
    """A mapping that never changes. It is in 256 parts, so a changed copy shares most of them."""

    def __init__(self, parts: Mapping[str, Mapping[MemberKey, Member]] | None = None) -> None:
        self._parts = parts or {}

    def __getitem__(self, key: MemberKey) -> Member:
        return self._parts.get(key[1][-2:], {})[key]

    def __iter__(self) -> Iterator[MemberKey]:
        return (key for part in self._parts.values() for key in part)

    def __len__(self) -> int:
        return sum(map(len, self._parts.values()))

    def __repr__(self) -> str:
        return f"Members({list(self.values())})"

    def changed(self, changes: Mapping[MemberKey, Member | None]) -> "Members":
        if not changes:
            return self
        names = {port_id[-2:] for _, port_id in changes}
        copies = {name: dict(self._parts.get(name, {})) for name in names}
        for key, new in changes.items():
            if new:
                copies[key[1][-2:]][key] = new
            else:
                copies[key[1][-2:]].pop(key, None)
        return Members({**self._parts, **copies})

    def differences(self, other: "Members") -> set[MemberKey]:
        found: set[MemberKey] = set()
        for name in () if self is other else self._parts.keys() | other._parts.keys():
            if self._parts.get(name) is not other._parts.get(name):
                mine, theirs = self._parts.get(name, {}), other._parts.get(name, {})
                found.update(key for key, _ in mine.items() ^ theirs.items())
        return found
