"""What a port's filter does with a packet. This is the specification that each switch must meet.

A packet between two guests is judged twice: as the sender's egress, then as the receiver's ingress.
A datagram in fragments is judged whole, and IPv6's protocol is the one after its extension headers.
Connections are told apart by network, and outlive neither the rule nor the membership that let
them be opened.
"""

from collections.abc import Iterable, Mapping
from ipaddress import ip_address, ip_network
from typing import Literal

from msgspec import Struct

from quantum.model.filters import (
    ICMP,
    ICMPV6,
    UDP,
    Direction,
    Group,
    Member,
    PortFilter,
    Rule,
)

# Each of these is by IP version.
DHCP_CLIENT = {4: 68, 6: 546}
DHCP_SERVER = {4: 67, 6: 547}
UNSPECIFIED = {4: "0.0.0.0", 6: "::"}
ICMP_OF = {4: ICMP, 6: ICMPV6}
ROUTERS_ONLY = {4: (5, 9), 6: (134, 137)}
"""The ICMP types of redirects and router advertisements."""

NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT = 135, 136
DISCOVERY_OUT = (130, 131, 132, 133, 135, 136, 143)
"""The ICMPv6 types that a guest may always send: MLD, solicitations, neighbour advertisements."""
DISCOVERY_IN = (130, 131, 132, 134, 135, 136, 143)
"""Those that it always hears."""
BEFORE_AN_ADDRESS = (131, 133, 135, 143)
"""Those that it may send from `::`, as duplicate address detection does."""


class Packet(Struct, frozen=True, kw_only=True):
    kind: Literal["ip", "arp", "other"] = "ip"
    """A frame with a VLAN tag is `other`, whatever is inside."""
    source_mac: str = ""
    source: str = ""
    """An IP address. Of ARP, the sender's."""
    destination: str = ""
    protocol: int | None = None
    source_port: int | None = None
    destination_port: int | None = None
    icmp_type: int | None = None
    icmp_code: int | None = None
    named_mac: str = ""
    """The MAC that ARP or neighbour discovery gives as its sender's, if it gives one."""
    target: str = ""
    """The address that a neighbour advertisement speaks for."""
    opener: "tuple[Direction, Packet] | None" = None
    """The first packet of the connection that this is a reply in, or an ICMP error about."""

    @property
    def ip_version(self) -> int:
        return ip_address(self.source).version


class Verdict(Struct, frozen=True):
    passes: bool
    reason: str
    rule: Rule | None = None
    group_id: str = ""
    """Of the rule, unless that is one that every port is granted."""


def judge(
    port: PortFilter | None,
    groups: Mapping[str, Group],
    members: Iterable[Member],
    direction: Direction,
    packet: Packet,
) -> Verdict:
    if port is None:
        return Verdict(True, "port security is off")
    if packet.kind == "other":
        return Verdict(False, "only untagged IPv4, IPv6 and ARP pass")
    fixed = _leaving(port, packet) if direction == "egress" else _arriving(packet)
    if fixed:
        return fixed
    way, first = packet.opener or (direction, packet)
    remote = first.source if way == "ingress" else first.destination
    among = {each.group_id for each in members if _within(remote, each.prefixes)}
    owners = [Group(id="", rules=port.granted), *(groups[id] for id in port.groups if id in groups)]
    for group in owners:
        for rule in group.rules:
            if rule.direction == way and _matches(rule, first, remote, among):
                what = "its connection" if packet.opener else "it"
                return Verdict(True, f"the {way} rule {rule.id} allows {what}", rule, group.id)
    return Verdict(False, f"no {way} rule of the port's security groups allows it")


def _leaving(port: PortFilter, packet: Packet) -> Verdict | None:
    """What holds for a guest's packets whatever the rules."""
    mac, version, icmp_type = packet.source_mac, packet.ip_version, _icmp_type(packet)
    own = [source.prefix for source in port.sources if source.mac_address == mac]
    if not own:
        return Verdict(False, f"{mac} is neither the port's MAC nor an allowed pair's")
    if packet.named_mac not in ("", mac):
        return Verdict(False, f"it comes from {mac}, but names {packet.named_mac} as its sender")
    discovery = version == 6 and icmp_type in DISCOVERY_OUT
    asks_dhcp = _is_udp(packet, DHCP_CLIENT[version], DHCP_SERVER[version])
    if packet.source == UNSPECIFIED[version]:
        if packet.kind == "arp" or (asks_dhcp if version == 4 else icmp_type in BEFORE_AN_ADDRESS):
            return Verdict(True, "a guest needs it to get an address")
        return Verdict(False, "it has no source address")
    if not _within(packet.source, own):
        return Verdict(False, f"the port may not send from {packet.source} with {mac}")
    if packet.protocol == UDP and packet.destination_port == DHCP_CLIENT[version]:
        return Verdict(False, "a guest may not answer DHCP")
    if icmp_type in ROUTERS_ONLY[version]:
        return Verdict(False, "a guest may not send redirects or router advertisements")
    if discovery and icmp_type == NEIGHBOUR_ADVERTISEMENT and not _within(packet.target, own):
        return Verdict(False, f"the port may not answer for {packet.target} with {mac}")
    if packet.kind == "arp" or discovery or asks_dhcp:
        return Verdict(True, "ARP, neighbour discovery, MLD and DHCP requests always pass")
    return None


def _arriving(packet: Packet) -> Verdict | None:
    """Its MACs and its destination play no part: the switch chose to deliver it."""
    version = packet.ip_version
    if (
        packet.kind == "arp"
        or (version == 6 and _icmp_type(packet) in DISCOVERY_IN)
        or _is_udp(packet, DHCP_SERVER[version], DHCP_CLIENT[version])
    ):
        return Verdict(True, "ARP, neighbour discovery, MLD and DHCP answers always pass")
    return None


def _matches(rule: Rule, packet: Packet, remote: str, remote_groups: set[str]) -> bool:
    port = packet.destination_port
    return (
        rule.ip_version == packet.ip_version
        and rule.protocol in (None, packet.protocol)
        and (not rule.ports or (port is not None and rule.ports[0] <= port <= rule.ports[1]))
        and rule.icmp_type in (None, packet.icmp_type)
        and rule.icmp_code in (None, packet.icmp_code)
        and (not rule.remote_prefix or _within(remote, [rule.remote_prefix]))
        and (not rule.remote_group or rule.remote_group in remote_groups)
    )


def _icmp_type(packet: Packet) -> int | None:
    return packet.icmp_type if packet.protocol == ICMP_OF[packet.ip_version] else None


def _is_udp(packet: Packet, *ports: int) -> bool:
    return packet.protocol == UDP and (packet.source_port, packet.destination_port) == ports


def _within(address: str, prefixes: Iterable[str]) -> bool:
    return bool(address) and any(ip_address(address) in ip_network(each) for each in prefixes)
