"""Guests that are slow, silent or many, against a metadata proxy on loopback."""

import socket
from contextlib import ExitStack, suppress
from unittest.mock import MagicMock, Mock

import pytest

from quantum.model.metadata import GuestAnswer
from quantum_agents.metadata import proxy
from tests.support.waiting import wait_for

POST = b"POST / HTTP/1.1\r\nContent-Length: 9000\r\n\r\n"
STALLS = (b"", b"GET /open", b"GET / HTTP/1.1\r\nAccept: ", POST, POST + b"half")
LARGE = b"GET /large HTTP/1.1\r\n\r\n"


@pytest.fixture
def served():
    """Each address of loopback is a guest."""

    def answer(method, path, request, reply):
        return GuestAnswer(200, bytes(1 << 18) if request.path == "/large" else b"yours")

    def connect(guest, sent):
        line = undo.enter_context(socket.socket())
        line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line.settimeout(60)
        line.bind((f"127.0.0.{guest}", 0))
        with suppress(ConnectionError):
            line.connect(listener.getsockname())
            line.sendall(sent)
        return line

    served = proxy.Proxy(Mock(request=answer), "h", lambda site, mac, address: address, MagicMock())
    with ExitStack() as undo:
        listener = undo.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        served.start()
        served.serve("site", listener)
        served.connect = connect
        yield served
        served.close(listener)
    wait_for(lambda: not served._tasks, "every conversation to end")
    served._loop.call_soon_threadsafe(served._loop.stop)


def test_hundreds_that_stall_starve_nobody(served, monkeypatch):
    monkeypatch.setattr(proxy, "GUEST_SECONDS", 3600)
    for guest in range(10, 50):
        for sent in (*STALLS, LARGE, b"", b"", b""):
            served.connect(guest, sent)
    line = served.connect(2, b"GET / HTTP/1.1\r\n\r\n")
    assert b"".join(iter(lambda: line.recv(4096), b"")).endswith(b"\r\n\r\nyours")
    assert len(served._tasks) >= 256


def test_each_that_stalls_is_let_go(served, monkeypatch):
    monkeypatch.setattr(proxy, "GUEST_SECONDS", 0.2)
    for guest, sent in enumerate((*STALLS, LARGE), 10):
        served.connect(guest, sent)
    trickle = served.connect(2, POST)

    def all_are_gone():
        with suppress(ConnectionError):
            trickle.send(b" ")
        return "127.0.0.2" in served._accounts and not served._tasks

    wait_for(all_are_gone, "the proxy to let go")
