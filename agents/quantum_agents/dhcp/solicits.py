"""Overhears DHCPv6 clients that look for a server.

dnsmasq keeps an address for the client that leased it. A guest that was rebuilt, or has left its
firmware for its system, asks under a new id, and would be refused until its own old lease ran out.
"""

import ctypes
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from quantum_agents.dhcp.scope import DEVICE

_IPV6, _SO_ATTACH_FILTER = 0x86DD, 26
_MESSAGE = 48  # After the IPv6 and UDP headers.
_CLIENT_ID, _IA_NA = 1, 3
_MOST_AT_ONCE = 100
_LOAD_BYTE, _LOAD_HALF, _IF_EQUAL, _RETURN = 0x30, 0x28, 0x15, 0x06
_SOLICITS_ONLY = (
    *[(_LOAD_BYTE, 0, 0, 6), (_IF_EQUAL, 0, 5, socket.IPPROTO_UDP)],
    *[(_LOAD_HALF, 0, 0, 42), (_IF_EQUAL, 0, 3, 547)],
    *[(_LOAD_BYTE, 0, 0, _MESSAGE), (_IF_EQUAL, 0, 1, 1)],
    *[(_RETURN, 0, 0, 1500), (_RETURN, 0, 0, 0)],
)


class Solicit(NamedTuple):
    mac_address: str
    clients: frozenset[tuple[str, str]]
    """Each pair of an IAID and a DUID, as the lease file has them."""


class Solicits:
    def __init__(self) -> None:
        self._line: socket.socket | None = None

    @property
    def listening(self) -> bool:
        return self._line is not None

    @property
    def waiting(self) -> bool:
        """Any thread may ask."""
        with suppress(OSError):
            return bool((line := self._line) and line.recv(1, socket.MSG_PEEK))
        return False

    def listen(self) -> None:
        """Call it inside the namespace."""
        steps = b"".join(struct.pack("HBBI", *step) for step in _SOLICITS_ONLY)
        buffer = ctypes.create_string_buffer(steps)
        program = struct.pack("HP", len(_SOLICITS_ONLY), ctypes.addressof(buffer))
        with ExitStack() as undo:
            line = undo.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
            line.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
            line.setblocking(False)
            line.bind((DEVICE, _IPV6))
            undo.pop_all()
        self._line = line

    def take(self) -> Iterator[Solicit]:
        with suppress(OSError):
            for _ in range(_MOST_AT_ONCE):
                if self._line:
                    packet, sender = self._line.recvfrom(1500)
                    yield Solicit(sender[4].hex(":"), _clients(packet[_MESSAGE + 4 :]))

    def close(self) -> None:
        if line := self._line:
            self._line = None
            line.close()


def _clients(options: bytes) -> frozenset[tuple[str, str]]:
    duid, iaids = "", []
    while len(options) >= 4:
        code, length = struct.unpack_from("!HH", options)
        value, options = options[4 : 4 + length], options[4 + length :]
        if code == _CLIENT_ID:
            duid = value.hex(":")
        elif code == _IA_NA:
            iaids.append(str(int.from_bytes(value[:4])))
    return frozenset((iaid, duid) for iaid in iaids)
