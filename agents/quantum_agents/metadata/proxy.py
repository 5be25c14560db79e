"""Reads guests' requests and passes them to the server. Each guest has limits of its own.

One thread serves every listener, and a few more wait for the server.
"""

import asyncio
import fcntl
import logging
import socket
import struct
import termios
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import responses
from typing import Any
from urllib.parse import quote

import httptools

from quantum.client import Client
from quantum.errors import PortNotFound, QuantumError
from quantum.model.metadata import MAX_REQUEST_BYTES, GuestAnswer, GuestRequest
from quantum_agents.metadata import senders

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 8
"""Of one guest. One at a time goes to the server."""
BURST, PER_SECOND = 100, 10  # A boot takes about 30 requests.
GUEST_SECONDS = 5
"""For a guest to send its request, and again to take the answer."""
_SERVER_SECONDS = 30
_MAX_ON_HOST = 512  # Half of the files that a process may usually have open.
_MAX_AT_SERVER = 32
_ABORT = struct.pack("ii", 1, 0)

_STRANGER = GuestAnswer.saying(403, "No port here has both your MAC and your address.")
_AWAY = GuestAnswer.saying(503, "The server cannot be reached. Try again.")


@dataclass
class _Account:
    connections: int = 0
    paid_until: float = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def may_ask(self) -> bool:
        now = time.monotonic()
        if self.paid_until - now >= BURST / PER_SECOND:
            return False
        self.paid_until = max(self.paid_until, now) + 1 / PER_SECOND
        return True


@dataclass
class _Heard:
    """What httptools has parsed. It is given no way to keep a header."""

    path: bytes = b""
    body: bytes = b""
    method: str = ""
    complete: bool = False

    def on_url(self, part: bytes) -> None:
        self.path += b"" if self.complete else part

    def on_body(self, part: bytes) -> None:
        self.body += b"" if self.complete else part

    def on_message_complete(self) -> None:
        self.complete = True


class Proxy:
    def __init__(
        self,
        client: Client,
        host: str,
        port_of: Callable[[str, str, str], str | None],
        pins: senders.Pins,
    ) -> None:
        self._client = client
        self._path = f"/hosts/{quote(host, safe='')}/metadata"
        self._port_of = port_of
        self._pins = pins
        self._loop: asyncio.AbstractEventLoop
        self._tasks: set[asyncio.Task[None]] = set()
        self._accounts: dict[str, _Account] = {}
        self._at_server = asyncio.Semaphore(_MAX_AT_SERVER)
        self._fault = ""

    def start(self) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._loop.call_soon(self._forget_the_idle)
        threading.Thread(target=self._loop.run_forever, name="metadata", daemon=True).start()

    def serve(self, site: str, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._loop.call_soon_threadsafe(self._listen, site, listener)

    def close(self, listener: socket.socket) -> None:
        """Its address is free at once."""

        def forget() -> None:
            self._loop.remove_reader(listener)
            listener.close()

        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        self._loop.call_soon_threadsafe(forget)

    def _listen(self, site: str, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, site, listener)

    def _accept(self, site: str, listener: socket.socket) -> None:
        try:
            line, (address, _) = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # It has been shut, or no more files can be open.
            self._loop.remove_reader(listener)
            self._loop.call_later(1, self._listen, site, listener)
            return
        line.setblocking(False)
        # Once it is closed, nothing of an answer may linger to be sent again.
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT)
        mac = senders.sender_of(line)
        port_id = self._port_of(site, mac, address)
        account = self._accounts.setdefault(port_id or site, _Account())
        # A guest with many NICs must not take all the host's room.
        share = MAX_CONNECTIONS if len(self._tasks) < _MAX_ON_HOST // 2 else 2
        if account.connections >= share or len(self._tasks) >= _MAX_ON_HOST:
            line.close()
            return
        account.connections += 1
        guest = port_id and partial(
            GuestRequest, port_id=port_id, mac_address=mac, ip_address=address
        )
        pin = self._pins.holding(site, line, address, mac) if port_id else nullcontext()

        async def converse() -> None:
            try:
                with line, suppress(OSError):  # Which a time-out is.
                    with pin:
                        heard = await self._read(line)
                        async with account.turn:
                            answer = await self._answer(heard, guest or None, account)
                        await self._write(line, answer, heard)
                    await self._see_off(line)
            finally:
                account.connections -= 1

        self._spawn(converse())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(self, line: socket.socket) -> _Heard | GuestAnswer:
        heard, room = _Heard(), MAX_REQUEST_BYTES
        parser = httptools.HttpRequestParser(heard)
        try:
            async with asyncio.timeout(GUEST_SECONDS):
                while room and not heard.complete:
                    if not (data := await self._loop.sock_recv(line, room)):
                        raise ConnectionAbortedError
                    room -= len(data)
                    parser.feed_data(data)
        except TimeoutError:
            return GuestAnswer.saying(408, f"Send the request within {GUEST_SECONDS} s.")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not heard.complete:
                return GuestAnswer.saying(400, "That is not an HTTP request.")
        if not heard.complete:
            return GuestAnswer.saying(413, f"The request is over {MAX_REQUEST_BYTES} bytes.")
        heard.method = parser.get_method().decode()
        return heard

    async def _answer(
        self,
        heard: _Heard | GuestAnswer,
        guest: Callable[..., GuestRequest] | None,
        account: _Account,
    ) -> GuestAnswer:
        if not account.may_ask():
            await asyncio.sleep(1 / PER_SECOND)
            return GuestAnswer.saying(429, f"Send at most {PER_SECOND} requests a second.")
        if isinstance(heard, GuestAnswer):
            return heard
        if guest is None:
            return _STRANGER
        if heard.method not in ("GET", "HEAD", "POST"):
            return GuestAnswer.saying(405, "Use GET.")
        method = "POST" if heard.method == "POST" else "GET"
        request = guest(method=method, path=heard.path.decode("latin-1"), body=heard.body)
        try:
            async with asyncio.timeout(_SERVER_SECONDS):
                await self._at_server.acquire()
        except TimeoutError:
            return _AWAY
        # A pool's threads would keep a stopping agent until the server had answered.
        answer: asyncio.Future[GuestAnswer] = self._loop.create_future()
        threading.Thread(target=self._ask, args=[request, answer], daemon=True).start()
        try:
            return await answer
        finally:
            self._at_server.release()

    def _ask(self, request: GuestRequest, future: asyncio.Future[GuestAnswer]) -> None:
        answer = _AWAY
        try:
            answer = self._client.request("POST", self._path, request, reply=GuestAnswer)
            self._fault = ""
        except PortNotFound:
            answer = _STRANGER
        except QuantumError as error:
            if str(error) != self._fault:
                self._fault = str(error)
                log.warning("Cannot get a guest's metadata. %s", error)
        finally:
            self._loop.call_soon_threadsafe(future.set_result, answer)

    async def _write(
        self, line: socket.socket, answer: GuestAnswer, heard: _Heard | GuestAnswer
    ) -> None:
        """Returns once the guest has it all."""
        head = (
            f"HTTP/1.1 {answer.status} {responses.get(answer.status, '')}\r\n"
            f"Content-Type: {answer.content_type}\r\nContent-Length: {len(answer.body)}\r\n"
            "Connection: close\r\n\r\n"
        )
        body = b"" if isinstance(heard, _Heard) and heard.method == "HEAD" else answer.body
        async with asyncio.timeout(GUEST_SECONDS):
            await self._loop.sock_sendall(line, head.encode("ascii", "replace") + body)
            line.shutdown(socket.SHUT_WR)
            pause = 0.001
            while _is_sending(line):
                await asyncio.sleep(pause := min(pause * 2, 0.1))

    async def _see_off(self, line: socket.socket) -> None:
        """Closing resets the connection, at which the guest may drop what it has yet to read."""
        async with asyncio.timeout(GUEST_SECONDS):
            while await self._loop.sock_recv(line, MAX_REQUEST_BYTES):
                await asyncio.sleep(0.01)

    def _forget_the_idle(self) -> None:
        now = time.monotonic()
        accounts = self._accounts.items()
        self._accounts = {key: a for key, a in accounts if a.connections or a.paid_until > now}
        self._loop.call_later(60, self._forget_the_idle)


def _is_sending(line: socket.socket) -> bool:
    if line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise ConnectionResetError
    return any(fcntl.ioctl(line, termios.TIOCOUTQ, bytes(4)))
