"""The frames that probes send, and what they make of those that come. No I/O."""

import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from quantum.model.filters import ICMP, ICMPV6, TCP, UDP, link_local

Address = IPv4Address | IPv6Address

IPV4, ARP, IPV6 = 0x0800, 0x0806, 0x86DD
EVERYONE = b"\xff" * 6
SYN, RST, ACK = 0x02, 0x04, 0x10
SOLICITATION, ADVERTISEMENT = 135, 136

_ARP = struct.Struct("!HHBBH6s4s6s4s")
_IPV4 = struct.Struct("!BxHHHBBH4s4s")
_IPV6 = struct.Struct("!IHBB16s16s")
_ECHO = {4: 8, 6: 128}
_NO_FRAGMENTS = 0x4000


class Ip(NamedTuple):
    source: Address
    destination: Address
    protocol: int
    body: bytes


class Word(NamedTuple):
    """ARP or neighbour discovery."""

    mac: bytes
    own: Address
    """The address that its sender speaks for."""
    sought: Address | None
    """None in an answer."""


def mac_bytes(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def frame(to: bytes, sender: bytes, kind: int, payload: bytes) -> bytes:
    return to + sender + kind.to_bytes(2) + payload


def who_has(address: Address, sender: bytes, own: Address | None = None) -> bytes:
    """With no address of its `own`, it changes nothing that its hearer knows of another's."""
    if address.version == 4:
        source = own.packed if own else bytes(4)
        request = _ARP.pack(1, IPV4, 6, 4, 1, sender, source, bytes(6), address.packed)
        return frame(EVERYONE, sender, ARP, request).ljust(60, b"\0")
    group = IPv6Address(IPv6Address("ff02::1:ff00:0").packed[:13] + address.packed[13:])
    body = struct.pack("!B7x16sBB6s", SOLICITATION, address.packed, 1, 1, sender)
    packet = Ip(own or IPv6Address(link_local(sender.hex(":"))), group, ICMPV6, body)
    return ip_frame(b"\x33\x33" + group.packed[12:], sender, packet, hops=255)


def ip_frame(to: bytes, sender: bytes, packet: Ip, hops: int = 64) -> bytes:
    """It fills in the checksums."""
    source, destination, protocol, body = packet
    ends = source.packed + destination.packed
    if at := {TCP: 16, UDP: 6, ICMP: 2, ICMPV6: 2}.get(protocol):
        pseudo = b"" if protocol == ICMP else ends + struct.pack("!HH", protocol, len(body))
        body = body[:at] + _checksum(pseudo + body).to_bytes(2) + body[at + 2 :]
    if source.version == 6:
        header = _IPV6.pack(6 << 28, len(body), protocol, hops, source.packed, destination.packed)
        return frame(to, sender, IPV6, header + body)
    fields = 0x45, _IPV4.size + len(body), 0, _NO_FRAGMENTS, hops, protocol
    checksum = _checksum(_IPV4.pack(*fields, 0, source.packed, destination.packed))
    header = _IPV4.pack(*fields, checksum, source.packed, destination.packed)
    return frame(to, sender, IPV4, header + body)


def opening(protocol: int, version: int, own_port: int, port: int) -> bytes:
    """A connection's first packet, with nothing in it. Ping's id is `own_port`."""
    if protocol == TCP:
        return segment(own_port, port, SYN)
    if protocol == UDP:
        return struct.pack("!HHH2x", own_port, port, 8)
    return struct.pack("!B3xHH", _ECHO[version], own_port, 1)


def segment(own_port: int, port: int, flags: int) -> bytes:
    """A SYN, or the RST that takes it back."""
    sequence = (own_port << 15) + (flags == RST)
    return struct.pack("!HHI4xBBH4x", own_port, port, sequence, 5 << 4, flags, 1024)


def as_ip(data: bytes) -> Ip | None:
    return _ip(int.from_bytes(data[12:14]), data[14:])


def as_word(data: bytes) -> Word | None:
    if int.from_bytes(data[12:14]) == ARP and len(data) >= 14 + _ARP.size:
        *_, operation, _, own, _, sought = _ARP.unpack_from(data, 14)
        return Word(data[6:12], IPv4Address(own), IPv4Address(sought) if operation == 1 else None)
    packet = as_ip(data)
    if packet and packet.protocol == ICMPV6 and len(packet.body) >= 24:
        named = IPv6Address(packet.body[8:24])
        if packet.body[0] == SOLICITATION:
            return Word(data[6:12], packet.source, named)
        if packet.body[0] == ADVERTISEMENT:
            return Word(data[6:12], named, None)
    return None


def reply_to(sent: Ip, heard: Ip) -> str:
    """`open`, `closed` or `rejected`, or nothing if it is no reply to that."""
    body, six = heard.body, sent.source.version == 6
    if heard.destination != sent.source or len(body) < 8:
        return ""
    if heard.protocol in (ICMP, ICMPV6):
        if body[0] == (129 if six else 0):
            return "open" if heard.protocol == sent.protocol and body[4:6] == sent.body[4:6] else ""
        quoted = _ip(IPV6 if six else IPV4, body[8:]) if body[0] == (1 if six else 3) else None
        if not (quoted and is_same(quoted, sent)):
            return ""
        return "closed" if (sent.protocol, body[1]) == (UDP, 4 if six else 3) else "rejected"
    if heard.protocol != sent.protocol or body[:4] != sent.body[2:4] + sent.body[:2]:
        return ""
    return "closed" if heard.protocol == TCP and body[13:14] and body[13] & RST else "open"


def is_same(one: Ip, other: Ip) -> bool:
    ids = slice(4, 6) if one.protocol in (ICMP, ICMPV6) else slice(4)
    return one[:3] == other[:3] and one.body[ids] == other.body[ids]


def _ip(kind: int, data: bytes) -> Ip | None:
    if kind == IPV4 and len(data) >= _IPV4.size:
        ends = ip_address(data[12:16]), ip_address(data[16:20])
        return Ip(*ends, data[9], data[(data[0] & 15) * 4 :])
    if kind == IPV6 and len(data) >= _IPV6.size:
        return Ip(ip_address(data[8:24]), ip_address(data[24:40]), data[6], data[_IPV6.size :])
    return None


def _checksum(data: bytes) -> int:
    return -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF or 0xFFFF
