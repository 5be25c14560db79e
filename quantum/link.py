"""The client's HTTP connections to one server."""

import http.client
import io
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from quantum.errors import ConfigError, Unreachable

RENEW = "Run `quantum cert create --replace NAME` on the server, and trust the new one here."
_TRUST = "Give its certificate in QUANTUM_CA, or an agent's in ca_certificate."
_RENAME = "Use a name that its certificate has, or give the server a certificate for this one."
# By OpenSSL's code: not yet valid, expired, for another name, and for another address.
_MENDS = {9: "Check this machine's clock.", 10: RENEW, 62: _RENAME, 64: _RENAME}


class Request(NamedTuple):
    method: str
    target: str
    """What follows /v2.0."""
    body: bytes | None
    headers: Mapping[str, str]


class Vigil(NamedTuple):
    """How to wait for a server that has others to stand in for it."""

    seconds: float
    """For a connection, and for each silence."""
    give_up: Callable[[], bool]
    """Asked after each silence."""


class Link:
    def __init__(self, url: str, ca: Path | str | None) -> None:
        if url.count("://") > 1 or url.strip().endswith(";"):
            raise ConfigError(f"{url!r} is not one server's URL. Put commas between several.")
        try:
            parts = urlsplit(url.strip())
            self._address = (parts.hostname or "", parts.port)
        except ValueError as error:
            raise ConfigError(f"The server's URL {url!r} is not valid: {error}.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or len(url.split()) > 1:
            raise ConfigError(f"The server's URL {url!r} must look like https://HOST:9696.")
        root = parts.path.rstrip("/").removesuffix("/v2.0")
        self.url = f"{parts.scheme}://{parts.netloc}{root}"
        self._prefix = f"{root}/v2.0"
        self._tls = _trusting(ca) if parts.scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        self._lock = threading.Lock()

    def exchange(
        self,
        request: Request,
        timeout: float,
        vigil: Vigil | None = None,
        sending: Callable[[], None] = lambda: None,
    ) -> tuple[int, bytes]:
        """The status and body. Until `sending` is called, the server has heard nothing."""
        connection = self._connection()
        try:
            if connection.sock is None:
                connection.timeout = min(vigil.seconds, timeout) if vigil else timeout
                connection.connect()
            sock = connection.sock
            # A body that is too large for the kernel's buffers needs the server to read it.
            sock.settimeout(min(5 * vigil.seconds, timeout) if vigil else timeout)
            sending()
            target = self._prefix + request.target
            connection.request(request.method, target, request.body, request.headers)
            respond: Any = http.client.HTTPResponse
            connection.response_class = _watchful(timeout, vigil) if vigil else respond
            # Were it left for its finalizer to close, a Ctrl-C that came then would be lost.
            with connection.getresponse() as response:
                raw = response.read()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            connection.close()
            mend = "Is the server running?"
            if isinstance(error, ssl.SSLCertVerificationError):
                mend = _MENDS.get(error.verify_code, _TRUST)
            elif isinstance(error, ssl.SSLError if self._tls else ConnectionResetError):
                mend = f"Is it running, and does it speak {'http' if self._tls else 'https'}://?"
            raise Unreachable(f"No answer from {self.url}: {error}. {mend}") from error
        with self._lock:
            self._idle.append(connection)
        return response.status, raw

    def certificate_end(self, timeout: float) -> float | None:
        """When the server's certificate expires. None without TLS."""
        if self._tls is None:
            return None
        with closing(self._connection()) as connection:
            if connection.sock is None:
                connection.timeout = timeout
                connection.connect()
            secured: Any = connection.sock
            return ssl.cert_time_to_seconds(secured.getpeercert()["notAfter"])

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _connection(self) -> http.client.HTTPConnection:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if _still_open(connection):
                    return connection
                connection.close()
        host, port = self._address
        if self._tls:
            return http.client.HTTPSConnection(host, port or 443, context=self._tls)
        return http.client.HTTPConnection(host, port or 80)


class _Watched(io.RawIOBase):
    """A socket's input that, unlike the socket's own file, can go on after a time-out."""

    def __init__(self, sock: socket.socket, timeout: float, vigil: Vigil) -> None:
        self._sock = sock
        self._timeout = timeout
        self._vigil = vigil
        self._hold = sock.makefile("rb", buffering=0)  # http.client may close the socket early.

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        deadline = time.monotonic() + self._timeout
        self._sock.settimeout(min(self._vigil.seconds, self._timeout))
        while True:
            try:
                return self._sock.recv_into(buffer)
            except TimeoutError:
                if time.monotonic() >= deadline or self._vigil.give_up():
                    raise

    def close(self) -> None:
        self._hold.close()
        super().close()


def _watchful(timeout: float, vigil: Vigil) -> Any:
    def respond(sock: socket.socket, method: str) -> http.client.HTTPResponse:
        watched: Any = _Watched(sock, timeout, vigil)
        return http.client.HTTPResponse(watched, method=method)

    return respond


def _still_open(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has something to read only when the server has closed it."""
    if connection.sock is None:
        return False
    poller = select.poll()
    poller.register(connection.sock, select.POLLIN)
    return not poller.poll(0)


def _trusting(ca: Path | str | None) -> ssl.SSLContext:
    try:
        if isinstance(ca, str) and "-----BEGIN" in ca:
            return ssl.create_default_context(cadata=ca)
        return ssl.create_default_context(cafile=ca)
    except (OSError, TypeError) as error:
        raise ConfigError(f"Cannot load the certificate to trust: {error}.") from None
