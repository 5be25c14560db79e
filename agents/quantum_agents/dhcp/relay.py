"""Carries questions about outside names from namespaces, which have no way out, to resolvers.

It reads no message. Only dnsmasq can reach it, and only the operator's resolvers are ever asked.
"""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from quantum_agents.spaces import Space

RELAY = ("127.0.0.1", 5300)
"""Where it listens in each namespace."""
_DNS_PORT = 53
_PATIENCE_SECONDS = 2  # For each resolver. Guests commonly wait 5 s, so the second gets its turn.
_IDLE_SECONDS = 10
_MOST_FOR_ONE, _MOST_IN_ALL = 32, 256  # Open questions. Each holds a descriptor or two.
_LARGEST = 65535

_Tasks = set[asyncio.Task[None]]


class Relay:
    """One thread calls it, and another does the work."""

    def __init__(self, resolvers: Sequence[str]) -> None:
        self._resolvers = list(resolvers)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._served: dict[str, tuple[int | None, tuple[socket.socket, socket.socket]]] = {}
        self._open: _Tasks = set()

    def serve(self, space: Space) -> None:
        served = self._served.get(space.name)
        if not self._resolvers or (served and served[0] == space.identity):
            return
        self.forget(space)
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        with space.entered(), ExitStack() as undo:
            stream = undo.enter_context(socket.create_server(RELAY))
            datagrams = undo.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            datagrams.bind(RELAY)
            undo.pop_all()
        self._served[space.name] = space.identity, (datagrams, stream)
        tasks: _Tasks = set()
        for line, hear in ((datagrams, self._hear_datagram), (stream, self._hear_caller)):
            line.setblocking(False)
            self._loop.call_soon_threadsafe(self._loop.add_reader, line, hear, line, tasks)

    def forget(self, space: Space) -> None:
        if self._loop and (served := self._served.pop(space.name, None)):
            for line in served[1]:
                self._loop.call_soon_threadsafe(self._loop.remove_reader, line)
                self._loop.call_soon_threadsafe(line.close)

    def _hear_datagram(self, line: socket.socket, tasks: _Tasks) -> None:
        async def answer() -> None:
            line.sendto(await self._ask(_by_datagram, question), asker)

        with suppress(OSError):
            question, asker = line.recvfrom(_LARGEST)
            self._begin(answer, tasks)

    def _hear_caller(self, line: socket.socket, tasks: _Tasks) -> None:
        with suppress(OSError):
            caller = line.accept()[0]
            if not self._begin(partial(self._converse, caller), tasks):
                caller.close()

    def _begin(self, work: Callable[[], Awaitable[None]], tasks: _Tasks) -> bool:
        async def quietly() -> None:
            with suppress(OSError, EOFError):  # The guest will ask again.
                await work()

        if len(tasks) >= _MOST_FOR_ONE or len(self._open) >= _MOST_IN_ALL:
            return False
        task = asyncio.create_task(quietly())
        for group in (tasks, self._open):
            group.add(task)
            task.add_done_callback(group.discard)
        return True

    async def _converse(self, caller: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=caller)
        with closing(writer):
            while True:
                async with asyncio.timeout(_IDLE_SECONDS):
                    await writer.drain()
                    question = await _framed(reader)
                writer.write(await self._ask(_by_stream, question))

    async def _ask(self, way: Callable[[str, bytes], Awaitable[bytes]], question: bytes) -> bytes:
        for resolver in list(self._resolvers):
            with suppress(OSError, EOFError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    answer = await way(resolver, question)
                self._resolvers.sort(key=resolver.__ne__)  # It is asked first from now on.
                return answer
        raise TimeoutError


async def _by_datagram(resolver: str, question: bytes) -> bytes:
    family = socket.AF_INET6 if ":" in resolver else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as line:
        line.setblocking(False)
        line.connect((resolver, _DNS_PORT))
        line.send(question)
        return await asyncio.get_running_loop().sock_recv(line, _LARGEST)


async def _by_stream(resolver: str, question: bytes) -> bytes:
    reader, writer = await asyncio.open_connection(resolver, _DNS_PORT)
    with closing(writer):
        writer.write(question)
        return await _framed(reader)


async def _framed(reader: asyncio.StreamReader) -> bytes:
    length = await reader.readexactly(2)
    return length + await reader.readexactly(int.from_bytes(length))
