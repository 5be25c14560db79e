"""Receivers of webhooks, on loopback."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from tests.support.waiting import wait_for


class Heard(NamedTuple):
    path: str
    headers: Any
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)

    @property
    def summary(self):
        kind = self.event["type"]
        return kind, self.event["data"][kind.partition(".")[0]].get("name", "")


def no_content(handler):
    handler.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")


class Receiver:
    """It has its port from the start, and refuses connections until `listen`."""

    def __init__(self, answer=no_content, address="127.0.0.1", tls=None):
        self.answer, self.heard, self.closed = answer, [], threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.heard.append(Heard(self.path, self.headers, body))
                with suppress(OSError):
                    receiver.answer(self)

            do_GET = do_POST

        self._server = ThreadingHTTPServer((address, 0), Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        socket.socket.bind(self._server.socket, (address, 0))
        self.port = self._server.socket.getsockname()[1]
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{address}:{self.port}/"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02])

    def listen(self):
        self._server.server_activate()
        self._thread.start()
        return self

    def close(self):
        self.closed.set()
        if self._thread.is_alive():
            self._server.shutdown()
        self._server.server_close()

    def until(self, *last):
        """Each event's type and its resource's name, once this one has come."""
        wait_for(lambda: last in [each.summary for each in self.heard], str(last))
        return [each.summary for each in self.heard]
