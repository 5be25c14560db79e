"""An ASGI front for the WSGI app, which holds waiting requests without a thread for each.

WSGI never learns that a client has left, so a thread for each watching agent would starve the
server as soon as the agents reconnect.
"""

import asyncio
import io
import sys
import time
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from threading import Semaphore
from typing import Any
from urllib.parse import unquote_to_bytes
from weakref import WeakValueDictionary
from wsgiref.types import WSGIEnvironment

from quantum.api.app import PARK, REQUEST_ID, RESUME, App, new_request_id
from quantum.api.exchange import BEGAN, MAX_BODY_BYTES, SEATS, STOPPING, WRITES, Wait
from quantum.api.monitoring import HEALTH
from quantum.api.workers import Workers
from quantum.core.service import Crowded

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Writers may queue on a lock. Apart, they hold up neither the readers nor the agents' heartbeats.
# Nor does a Keystone that hangs, or a crowd that waits for one project's first network.
# And a server whose database hangs must still show that it runs.
# Agents may all ask at once, so their watches queue apart too.
_THREADS = {"read": 4, "watch": 2, "write": 8, "report": 4, "keystone": 8, "queue": 4, "health": 1}


class Front:
    def __init__(self, app: App) -> None:
        self._app = app
        self._pools = {name: Workers(name, size) for name, size in _THREADS.items()}
        # However many want one host's or network's lock, some threads are left for the others.
        self._seats = {name: Semaphore(size * 3 // 4) for name, size in _THREADS.items()}
        self._parked: set[asyncio.Event] = set()
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._closing = False

    def release_parked(self) -> None:
        """Answer each waiting request now, and let none wait from here on."""
        self._closing = True
        for woken in self._parked:
            woken.set()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        environ = _environ(scope)
        body = await _read_body(environ, receive)
        if body is None:
            return
        if (keystone := self._app.keystone) and keystone.is_needed(environ):
            await self._pools["keystone"].run(partial(keystone.judge, environ, time.monotonic()))
        waits: list[Wait] = []
        environ[PARK] = waits.append
        environ[REQUEST_ID] = new_request_id()
        pool = _pool(environ)
        while True:
            try:
                start, reply = await self._run(pool, environ, body, {SEATS: self._seats[pool]})
            except Crowded as crowded:  # Of all who want that lock, one at a time waits for it.
                left = asyncio.ensure_future(receive())
                try:
                    async with self._queues.setdefault(crowded.name, asyncio.Lock()):
                        if left.done():  # Or a long queue would serve only those who gave up.
                            return
                        start, reply = await self._run("queue", environ, body, {})
                finally:
                    left.cancel()
            if not waits:
                break
            environ[RESUME] = waits.pop()
            if not await self._park(environ[RESUME], receive):
                return
        await send(start)
        await send({"type": "http.response.body", "body": reply})

    async def _run(
        self, pool: str, environ: WSGIEnvironment, body: bytes, more: WSGIEnvironment
    ) -> tuple[Message, bytes]:
        attempt = {**environ, **more, "wsgi.input": io.BytesIO(body)}
        if self._closing:
            attempt[STOPPING] = True
        answer = await self._pools[pool].run(partial(self._call, attempt))
        environ[WRITES] = attempt.get(WRITES, 0)
        return answer

    def _call(self, environ: WSGIEnvironment) -> tuple[Message, bytes]:
        start: Message = {"type": "http.response.start"}

        def start_response(status: str, headers: list[tuple[str, str]], *_: Any) -> Any:
            start["status"] = int(status[:3])
            start["headers"] = [(name.encode(), value.encode()) for name, value in headers]

        return start, b"".join(self._app(environ, start_response))

    async def _park(self, wait: Wait, receive: Receive) -> bool:
        """False if the client has left."""
        if self._closing:
            return True
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(wait.seconds, woken.set)
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: woken.set())
        self._parked.add(woken)
        try:
            with self._app.service.feed.waiting(
                *wait.interest, lambda: loop.call_soon_threadsafe(woken.set)
            ):
                await woken.wait()
            return not left.done()
        finally:
            self._parked.remove(woken)
            timer.cancel()
            left.cancel()


def _pool(environ: WSGIEnvironment) -> str:
    path = environ["PATH_INFO"]
    if path == HEALTH:
        return "health"
    reads = environ["REQUEST_METHOD"] in ("GET", "HEAD")
    if path.startswith("/v2.0/hosts/"):
        return "watch" if reads else "report"
    return "read" if reads and not path.startswith("/v2.0/auto-allocated-topology/") else "write"


async def _read_body(environ: WSGIEnvironment, receive: Receive) -> bytes | None:
    """None if the client has left. Of a body over the limit, it reads no more than shows that."""
    if int(environ.get("CONTENT_LENGTH", 0)) > MAX_BODY_BYTES:
        return b""
    body = bytearray()
    more = True
    while more and len(body) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        more = message.get("more_body", False)
    environ["CONTENT_LENGTH"] = str(len(body))
    return bytes(body)


def _environ(scope: Message) -> WSGIEnvironment:
    host, port = scope["server"]
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote_to_bytes(scope["raw_path"]).decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "SERVER_NAME": host,
        "SERVER_PORT": str(port),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
        BEGAN: time.monotonic(),
    }
    for name, value in scope["headers"]:
        key = name.decode("latin-1").upper().replace("-", "_")
        if b"_" not in name:  # It would pass for the header that has a hyphen there.
            prefix = "" if key in ("CONTENT_LENGTH", "CONTENT_TYPE") else "HTTP_"
            environ[prefix + key] = value.decode("latin-1")
    return environ
