"""Raw frames: hearing a guest's first, and announcing a guest that has moved in."""

import logging
import select
import socket
import struct
import threading
from collections.abc import Container

from quantum_agents.switches.links import Link, LinkError

log = logging.getLogger(__name__)

_ETH_P_ALL, _ETH_P_RARP = 0x0003, 0x8035
_MOST_SOCKETS = 256  # Well inside a process's usual 1,024 descriptors.


def announcement(mac_address: str) -> bytes:
    """A RARP request, as hypervisors send: switches learn from it, and guests ignore it."""
    mac = bytes.fromhex(mac_address.replace(":", ""))
    header = b"\xff" * 6 + mac + struct.pack("!HHHBBH", _ETH_P_RARP, 1, 0x0800, 6, 4, 3)
    return (header + (mac + bytes(4)) * 2).ljust(60, b"\0")


def send(link: Link, frame: bytes) -> None:
    try:
        line = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        try:
            line.sendto(frame, (link.name, 0))
        finally:
            _close(line)
    except OSError as error:
        raise LinkError(f"send a frame on {link.name}", error.errno or 0) from None


class Ears:
    """Learns the source of each device's first frame. No later one counts, so none is read."""

    def __init__(self) -> None:
        self.heard: dict[int, str] = {}
        """MACs, by the device's index."""
        self._sockets: dict[int, socket.socket] = {}

    def open(self) -> None:
        self._poller = select.epoll()

    def fileno(self) -> int:
        return self._poller.fileno()

    def listen(self, link: Link) -> None:
        known = link.index in self.heard or link.index in self._sockets
        if known or len(self._sockets) >= _MOST_SOCKETS:
            return
        try:
            # With no protocol yet, it takes no other device's frame before it is bound.
            line = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
            self._sockets[link.index] = line
            self._poller.register(line, select.EPOLLIN)
            line.bind((link.name, _ETH_P_ALL))
        except OSError as error:
            log.warning("Cannot listen for the guest's MAC on %s: %s.", link.name, error.strerror)
            self.ignore(link.index)

    def ignore(self, index: int) -> None:
        if line := self._sockets.pop(index, None):
            self._poller.unregister(line)
            _close(line)

    def catch_up(self, present: Container[int]) -> list[int]:
        """The devices that have spoken since the last call."""
        for index in [index for index in (*self._sockets, *self.heard) if index not in present]:
            self.ignore(index)
            self.heard.pop(index, None)
        readable = {descriptor for descriptor, _ in self._poller.poll(0)} if self._sockets else ()
        spoken = []
        for index, line in list(self._sockets.items()):
            if line.fileno() in readable and (mac := _source(line)) is not None:
                self.heard[index] = mac
                self.ignore(index)
                spoken.append(index)
        return spoken


def _source(line: socket.socket) -> str | None:
    """None if the guest has not spoken, and empty if it used an address that no NIC can have."""
    try:
        header, (_, _, direction, *_) = line.recvfrom(12)
    except OSError:  # The device is down. The socket works again when it is raised.
        return None
    if direction == socket.PACKET_OUTGOING:
        return None
    mac = header[6:]
    return mac.hex(":") if any(mac) and not mac[0] & 1 else ""


def _close(line: socket.socket) -> None:
    """The kernel takes tens of milliseconds over it, which the loop must not wait for."""
    threading.Thread(target=line.close, daemon=True).start()
