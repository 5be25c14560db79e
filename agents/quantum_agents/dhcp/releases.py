"""Gives a lease back in the name of a guest that has gone. dnsmasq can be told in no other way."""

import socket
import struct
from ipaddress import ip_address

from quantum_agents.dhcp.book import Held
from quantum_agents.dhcp.scope import DEVICE, Scope

_COOKIE = bytes([99, 130, 83, 99])


def release(held: Held, scope: Scope) -> None:
    """Call it inside the namespace, which the message does not leave."""
    server, address = scope.server_for(held.address), ip_address(held.address)
    if address.version == 4:
        family, port = socket.AF_INET, 67
        message = _release(address.packed, _bytes(held.holder), ip_address(server).packed)
    else:
        family, port = socket.AF_INET6, 547
        message = _release6(address.packed, int(held.holder), _bytes(held.duid), scope.duid)
    with socket.socket(family, socket.SOCK_DGRAM) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, DEVICE.encode())
        line.sendto(message, (server, port))


def _release(address: bytes, mac: bytes, server: bytes) -> bytes:
    header = struct.pack("!BBB9x4s12x16s192x", 1, 1, len(mac), address, mac)
    return header + _COOKIE + bytes([53, 1, 7, 54, 4]) + server + b"\xff"


def _release6(address: bytes, iaid: int, client: bytes, server: bytes) -> bytes:
    """It comes as if by a relay, or dnsmasq would stop to look for the sender on the link."""
    lease = struct.pack("!I8x", iaid) + _option6(5, address + bytes(8))
    message = bytes([8, 0, 0, 1]) + _option6(1, client) + _option6(2, server) + _option6(3, lease)
    return bytes([12, 0]) + address + address + _option6(9, message)


def _option6(code: int, value: bytes) -> bytes:
    return struct.pack("!HH", code, len(value)) + value


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))
