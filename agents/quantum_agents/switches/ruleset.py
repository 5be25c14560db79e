"""Whether anyone else has changed the host's nftables. Listing big tables to see takes long."""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_NETLINK_NETFILTER, _EVENTS = 12, 1 << 6
_NFTABLES = 10 << 8
_DELETE_TABLE, _NEW_GENERATION, _GET_GENERATION = (_NFTABLES | n for n in (2, 15, 16))
_HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence, sender.
_ASK = _HEADER.pack(_HEADER.size + 4, _GET_GENERATION, 1, 0, 0) + bytes(4)


class Ruleset:
    def __init__(self) -> None:
        self._sound: int | None = None
        """The count of transactions at which the agent's tables were known to be right."""

    def open(self) -> None:
        self._requests, self._events = (
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) for _ in range(2)
        )
        self._events.bind((0, _EVENTS))
        self._events.setblocking(False)

    def fileno(self) -> int:
        return self._events.fileno()

    def lost_a_table(self) -> bool:
        """Whether one may have been deleted since the last call, as a flush deletes all."""
        lost = False
        while True:
            try:
                data = self._events.recv(1 << 16)
            except BlockingIOError:
                return lost
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost, data = True, b""
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                lost |= kind == _DELETE_TABLE
                offset += (length + 3) & ~3

    @contextmanager
    def inspection(self) -> Iterator[bool]:
        """Gives whether there is anything to look for."""
        now = self._generation()
        yield now is None or now != self._sound
        self._sound = now

    def note_own_change(self) -> None:
        """Call it after each of the agent's own transactions."""
        if self._sound is not None and self._generation() == self._sound + 1:
            self._sound += 1

    def _generation(self) -> int | None:
        self._requests.send(_ASK)
        answer = self._requests.recv(1 << 12)
        is_one = _HEADER.unpack_from(answer)[1] == _NEW_GENERATION
        return int.from_bytes(answer[24:28]) if is_one else None
