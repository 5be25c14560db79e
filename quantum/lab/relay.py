"""Carries connections from this machine's loopback to the lab's server.

It runs inside the lab. Its standard input is a listening socket that was made outside, so no
device or route has to join the two networks.
"""

import socket
import sys
import threading
from contextlib import suppress

_CONNECT_SECONDS = 5  # A server that is switched off refuses nothing: it is just silent.


def serve(listener: socket.socket, server: tuple[str, int]) -> None:
    while True:
        client = listener.accept()[0]
        threading.Thread(target=_join, args=(client, server), daemon=True).start()


def _join(client: socket.socket, address: tuple[str, int]) -> None:
    with client, suppress(OSError), socket.socket() as server:
        server.settimeout(_CONNECT_SECONDS)
        server.connect(address)
        server.settimeout(None)
        requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    serve(socket.socket(fileno=0), (sys.argv[1], int(sys.argv[2])))
