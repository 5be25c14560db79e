"""Accepts connections, and keeps slow or silent clients from using up the server.

None holds a thread, but each holds a file and some memory. uvicorn bounds neither, and does not
see a connection until its TLS handshake is over.
"""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 75  # Longer than an agent's pause between reports.
"""For each of a client's turns: to begin a request, to send all of it, and to take the reply."""
MAX_HEAD_BYTES = 1024 * 1024
MAX_HELD_BYTES = 256 * 1024 * 1024
"""Of all unfinished requests and unread replies together."""
MAX_PIPELINED = 32
_HEADER_BYTES = 256  # What keeping one costs, however short it is.
_SPARE_FILES = 128  # For the database, webhooks and the log.
_SWEEP_SECONDS = 1
_PAUSE_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 16


class Connection(HttpToolsProtocol):
    """Knows whose turn it is, and since when."""

    def __init__(self, line: socket.socket, gone: Callable[["Connection"], None], **uvicorns: Any):
        super().__init__(**uvicorns)
        self.since = time.monotonic()
        self.opening: asyncio.Task[None] | None = None
        self._line = line
        self._gone = gone
        self._owed = 0
        self._received = 0
        self._in_head = True

    @property
    def waits_for_client(self) -> bool:
        return self._owed <= 0 or self.flow.write_paused

    @property
    def held_bytes(self) -> int:
        return self._received + (self.transport.get_write_buffer_size() if self.transport else 0)

    def cut(self) -> None:
        """`close` would wait for the client to take what is still to be sent."""
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        if self._in_head and self._received > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The URL and the headers are over 1 MiB. Send less.")

    def on_message_begin(self) -> None:
        if self._owed >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # uvicorn answers 400, and closes.
        self.since = time.monotonic()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._received += _HEADER_BYTES
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._in_head = False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._owed += 1
        self._received, self._in_head = 0, True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._owed -= 1
        self.since = time.monotonic()
        super().on_response_complete()


class Door:
    """When files or memory run short, those who have kept the server waiting longest make way."""

    def __init__(self, listener: socket.socket, tls: SSLContext | None, **uvicorns: Any) -> None:
        self._listener = listener
        self._tls = tls
        self._uvicorns = uvicorns
        self._connections: set[Connection] = set()
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._crowded = False

    def open(self) -> None:
        self._listener.setblocking(False)
        self._listen()
        self._sweep()

    def close(self) -> None:
        self._open = False
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for connection in self._connections:
            if not connection.transport:
                connection.cut()

    def _listen(self) -> None:
        if self._open:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for _ in range(_ACCEPTS_AT_ONCE):
            if len(self._connections) >= max(files - _SPARE_FILES, files // 2):
                return self._make_room()
            try:
                line, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError:  # Something else has taken the files.
                return self._make_room()
            connection = Connection(line, self._connections.discard, **self._uvicorns)
            self._connections.add(connection)
            connection.opening = self._loop.create_task(self._greet(connection, line))
        return None

    async def _greet(self, connection: Connection, line: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, line, ssl=self._tls)
        except OSError:  # The handshake failed.
            self._connections.discard(connection)
            line.close()
        finally:
            connection.opening = None

    def _make_room(self) -> None:
        """Newcomers wait in the kernel's queue meanwhile."""
        self._crowded = True
        for connection in self._waiting()[: len(self._connections) // 8 + 1]:
            connection.cut()
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._listen)

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        waiting, overdue = self._waiting(), time.monotonic() - PATIENCE_SECONDS
        excess = sum(each.held_bytes for each in waiting) - MAX_HELD_BYTES
        for connection in waiting:
            if connection.since < overdue or (excess > 0 and connection.held_bytes):
                excess -= connection.held_bytes
                connection.cut()
        if self._crowded:
            self._crowded = False
            log.warning(
                "The limit on open files leaves no room for more connections, so the longest "
                "silent are being closed. If they are wanted, raise LimitNOFILE or `ulimit -n`."
            )

    def _waiting(self) -> list[Connection]:
        """The longest silent first."""
        waiting = (each for each in self._connections if each.waits_for_client)
        return sorted(waiting, key=lambda each: each.since)
