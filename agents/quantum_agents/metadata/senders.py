"""Ties a connection to a MAC: which one opened it, and which one gets the answer.

A guest can send from its neighbour's address, and can claim that address by ARP. What its switch
does not let it do is to use its neighbour's MAC.
"""

import fcntl
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TCP_SAVE_SYN, _TCP_SAVED_SYN = 27, 28
_WITH_LINK_HEADER = 2
_SIOCDARP, _SIOCSARP = 0x8953, 0x8955
_ARPHRD_ETHER = 1
_ATF_COM, _ATF_PERM = 2, 4
_IPV4 = b"\x08\x00"


def note_senders(listener: socket.socket) -> None:
    """It needs Linux 5.10."""
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_SAVE_SYN, _WITH_LINK_HEADER)


def sender_of(connection: socket.socket) -> str:
    """The source MAC of its SYN. Empty if that is not known, as after a SYN cookie."""
    frame = connection.getsockopt(socket.IPPROTO_TCP, _TCP_SAVED_SYN, 512)
    return frame[6:12].hex(":") if frame[12:14] == _IPV4 else ""


class Pins:
    """Fixes a neighbour entry while its guest has a request open.

    For longer, it would also decide where a router sends. Each has a file, so that one left by a
    killed agent is undone by the next.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._holders: dict[Path, list[str]] = {}

    @contextmanager
    def holding(self, site: str, line: socket.socket, address: str, mac: str) -> Iterator[None]:
        mark = self._folder / f"{site}@{address}"
        macs = self._holders.setdefault(mark, [])
        if macs and macs[0] != mac:
            raise ConnectionRefusedError("The address's last owner is still being answered.")
        macs.append(mac)
        try:
            with suppress(OSError):  # A full disk is no reason to turn guests away.
                self._folder.mkdir(exist_ok=True)
                mark.touch()
            fcntl.ioctl(line, _SIOCSARP, _entry(address, mac, _ATF_COM | _ATF_PERM))
            yield
        finally:
            macs.pop()
            if not macs:
                del self._holders[mark]
                with suppress(OSError):  # Its device has gone.
                    fcntl.ioctl(line, _SIOCSARP, _entry(address, mac, _ATF_COM))
                mark.unlink(missing_ok=True)

    def clear(self, site: str, inside: socket.socket) -> None:
        for mark in self._folder.glob(f"{site}@*"):
            with suppress(OSError):
                fcntl.ioctl(inside, _SIOCDARP, _entry(mark.name.partition("@")[2]))
            mark.unlink(missing_ok=True)


def _entry(address: str, mac: str = "", flags: int = 0) -> bytes:
    """A `struct arpreq`. With no device named, the kernel takes the one that it would send by."""
    link = bytes.fromhex(mac.replace(":", ""))
    return struct.pack(
        "H2x4s8xH14si32x", socket.AF_INET, socket.inet_aton(address), _ARPHRD_ETHER, link, flags
    )
