"""Telling a segment's switches and neighbours where an address now is."""

import socket
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_interface

from quantum_agents.spaces import Space

_ALL_NODES = IPv6Address("ff02::1").packed
_ADVERTISEMENT, _IS_ROUTER, _OVERRIDE, _TARGET_MAC = 136, 0x80, 0x20, 2


def announce(
    space: Space, device: str, mac_address: str, addresses: Iterable[str], *, router: bool = True
) -> None:
    """Send a gratuitous ARP or a neighbour advertisement for each, past the namespace's rules."""
    mac = bytes.fromhex(mac_address.replace(":", ""))
    with space.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as line:
        for address in (ip_interface(text).ip for text in addresses):
            if isinstance(address, IPv4Address):
                line.sendto(_arp(mac, address.packed), (device, 0))
            else:
                line.sendto(_advertisement(mac, address.packed, router), (device, 0))


def _arp(mac: bytes, address: bytes) -> bytes:
    request = struct.pack("!HHHBBH", 0x0806, 1, 0x0800, 6, 4, 1)
    return b"\xff" * 6 + mac + request + mac + address + bytes(6) + address


def _advertisement(mac: bytes, address: bytes, router: bool) -> bytes:
    flags = _OVERRIDE | _IS_ROUTER * router
    body = struct.pack("!B3x16sBB6s", flags, address, _TARGET_MAC, 1, mac)
    length, ends = 4 + len(body), address + _ALL_NODES
    total = int.from_bytes(ends + body) + length + socket.IPPROTO_ICMPV6 + (_ADVERTISEMENT << 8)
    header = struct.pack("!HIHBB", 0x86DD, 6 << 28, length, socket.IPPROTO_ICMPV6, 255) + ends
    message = struct.pack("!BxH", _ADVERTISEMENT, -total % 0xFFFF) + body
    return b"\x33\x33\0\0\0\x01" + mac + header + message
