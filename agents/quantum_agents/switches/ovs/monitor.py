"""An OpenFlow connection that changes nothing. It counts the changes to a bridge's flows."""

import socket
import struct
from pathlib import Path

from quantum_agents.switches.ovs.tables import TRANSIENT

_HEADER = struct.Struct("!BBHI")  # Version, type, length, transaction.
_MULTIPART = struct.Struct("!HH4x")  # Type and flags.
_WATCH = struct.Struct("!IIIHBxHH4x")  # Id, port, group, flags, table, and a match's type and size.
_UPDATE = struct.Struct("!HH")  # Length and event.
_VERSION = 5  # OpenFlow 1.4, the first with bundles.
_HELLO, _ECHO_REQUEST, _ECHO_REPLY, _REQUEST, _REPLY = 0, 2, 3, 18, 19
_FLOW_MONITOR, _ANY = 16, 0xFFFF_FFFF
_ADDED, _REMOVED, _MODIFIED, _PAUSED = 1, 2, 3, 5
_ASKING = 1  # The transaction that asks to be told of changes.
# The switch writes its transient tables as packets pass. Table 254 is its own.
_TABLES = [table for table in range(254) if table not in TRANSIENT]


class Monitor:
    """In any doubt, things are not `as_expected`. On a switch with no monitors, they never are."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._line: socket.socket | None = None
        self._heard = b""
        self._watching = False
        self._paused = False
        self._unexplained: int | None = None

    @property
    def as_expected(self) -> bool:
        """Whether just the expected number of flows have changed since `start_counting`."""
        return self._unexplained == 0

    def start_counting(self) -> None:
        """Call it just before comparing every flow."""
        self._unexplained = 0 if self._watching and not self._paused else None

    def expect(self, changes: int) -> None:
        if self._unexplained is not None:
            self._unexplained -= changes

    def doubt(self) -> None:
        self._unexplained = None

    def fileno(self) -> int:
        return self._line.fileno() if self._line else -1

    def catch_up(self) -> bool:
        """False if ovs-vswitchd does not serve the bridge, or has hung up since the last call."""
        try:
            if self._line is None:
                self._line, self._heard = socket.socket(socket.AF_UNIX), b""
                self._line.setblocking(False)
                self._line.connect(str(self._path))
                self._line.sendall(_message(_HELLO, 0) + _message(_REQUEST, _ASKING, _watches()))
            try:
                while data := self._line.recv(1 << 16):
                    self._take(self._line, data)
            except BlockingIOError:
                return True
        except OSError:
            pass
        if self._line:
            self._line.close()
        self._line, self._watching, self._paused, self._unexplained = None, False, False, None
        return False

    def _take(self, line: socket.socket, data: bytes) -> None:
        heard, offset = self._heard + data, 0
        try:
            while len(heard) - offset >= _HEADER.size:
                _, kind, length, transaction = _HEADER.unpack_from(heard, offset)
                if len(heard) - offset < length:
                    return
                body = heard[offset + _HEADER.size : offset + length]
                offset += max(length, _HEADER.size)
                if kind == _ECHO_REQUEST:
                    line.send(_message(_ECHO_REPLY, transaction))
                elif kind == _REPLY:
                    self._watching |= transaction == _ASKING
                    self._count(body[_MULTIPART.size :])
        finally:
            self._heard = heard[offset:]

    def _count(self, updates: bytes) -> None:
        offset = 0
        while len(updates) - offset >= _UPDATE.size:
            length, event = _UPDATE.unpack_from(updates, offset)
            offset += max(length, _UPDATE.size)
            if event in (_ADDED, _REMOVED, _MODIFIED):
                self.expect(-1)
            else:  # The switch leaves changes out while we are slow to read.
                self._paused, self._unexplained = event == _PAUSED, None


def _message(kind: int, transaction: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_VERSION, kind, _HEADER.size + len(body), transaction) + body


def _watches() -> bytes:
    flags = 1 << _ADDED | 1 << _REMOVED | 1 << _MODIFIED
    each = (_WATCH.pack(table, _ANY, _ANY, flags, table, 1, 4) for table in _TABLES)
    return _MULTIPART.pack(_FLOW_MONITOR, 0) + b"".join(each)
