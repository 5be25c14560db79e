"""A small client for the API. Public."""

import builtins
import http.client
import os
import select
import ssl
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from quantum.errors import ApiError, ConfigError, PortBindingError, PortTimedOut, Unreachable
from quantum.model import Vif

__all__ = ["Client"]

T = TypeVar("T")
Json = dict[str, Any]


class Client:
    """Talks to one server. Threads may share it; it keeps idle connections open until closed.

    A refusal raises the server's own `quantum.errors.ApiError`, and no answer or half of one
    raises `Unreachable`. Nothing is retried. `kind` is a resource's singular name, like "port".
    """

    def __init__(
        self, url: str, token: str, *, ca: Path | str | None = None, timeout: float = 60
    ) -> None:
        """`ca` is the certificate to trust instead of the system's: a file, or PEM text."""
        try:
            parts = urlsplit(url.strip())
            self._address = (parts.hostname or "", parts.port)
        except ValueError as error:
            raise ConfigError(f"The server's URL {url!r} is not valid: {error}.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or " " in parts.netloc:
            raise ConfigError(f"The server's URL {url!r} must look like https://HOST:9696.")
        self._token = token.strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ConfigError("The token holds characters that no token has. Copy it again.")
        root = parts.path.rstrip("/").removesuffix("/v2.0")
        self.url = f"{parts.scheme}://{parts.netloc}{root}"
        self._prefix = f"{root}/v2.0"
        self._tls = _trusting(ca) if parts.scheme == "https" else None
        self._timeout = timeout
        self._idle: builtins.list[http.client.HTTPConnection] = []
        self._lock = threading.Lock()

    @classmethod
    def from_env(cls) -> Self:
        """A client for `QUANTUM_URL` and `QUANTUM_TOKEN`, trusting `QUANTUM_CA` if that is set."""
        if missing := [name for name in ("QUANTUM_URL", "QUANTUM_TOKEN") if not os.getenv(name)]:
            raise ConfigError(f"Set {' and '.join(missing)} to reach the server.")
        url, token = os.environ["QUANTUM_URL"], os.environ["QUANTUM_TOKEN"]
        return cls(url, token, ca=os.getenv("QUANTUM_CA") or None)

    def create(self, kind: str, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Json:
        body = {kind: {**(fields or {}), **more}}
        return self._unwrapped(kind, "POST", _path(kind), body, Json)

    def get(self, kind: str, id: str, /) -> Json:
        return self._unwrapped(kind, "GET", _path(kind, id), None, Json)

    def list(
        self, kind: str, filters: Mapping[str, Any] | None = None, /, **more: Any
    ) -> builtins.list[Json]:
        """The resources that match. A filter given a list matches any of it."""
        query = {**(filters or {}), **more}
        return self._unwrapped(f"{kind}s", "GET", _path(kind), None, builtins.list[Json], query)

    def update(
        self, kind: str, id: str, fields: Mapping[str, Any] | None = None, /, **more: Any
    ) -> Json:
        body = {kind: {**(fields or {}), **more}}
        return self._unwrapped(kind, "PUT", _path(kind, id), body, Json)

    def delete(self, kind: str, id: str, /) -> None:
        self.request("DELETE", _path(kind, id), reply=object)

    def vif(self, port_id: str, host: str = "") -> Vif:
        """What a VIF driver needs to plug a port: on its own host, or on one that it moves to."""
        query = {"host": host} if host else None
        return self._unwrapped("vif", "GET", f"{_path('port', port_id)}/vif", None, Vif, query)

    def wait_for(
        self,
        port_id: str,
        what: Literal["address", "ready", "active"],
        host: str = "",
        timeout: float = 60,
    ) -> None:
        """Wait until the port's host, or `host`, is ready for its device or has wired it.

        With "address", wait until a deferred port has its addresses.
        Raises `PortBindingError` if it cannot be bound, or `PortTimedOut`. Both give the reason.
        """
        host = "" if what == "address" else host
        path = _path("port", port_id) + (f"/bindings/{quote(host, safe='')}" if host else "")
        key, prefix = ("binding", "") if host else ("port", "binding:")
        deadline = time.monotonic() + timeout
        while True:
            left = max(0, deadline - time.monotonic())
            query = {"wait_for": what, "timeout": f"{min(left, self._timeout / 2, 25):.3f}"}
            found = self._unwrapped(key, "GET", path, None, Json, query)
            holds = {
                "address": found.get("fixed_ips") or found.get("ip_allocation") == "none",
                "ready": found.get(f"{prefix}host_ready"),
                "active": found["wired"] if host else found["status"] == "ACTIVE",
            }
            if holds[what]:
                return
            reason = found.get("status_reason", "")
            if found.get(f"{prefix}vif_type") == "binding_failed":
                raise PortBindingError(f"Port {port_id} cannot be bound. {reason}")
            if time.monotonic() >= deadline:
                lack = "has no address" if what == "address" else f"is not {what}"
                raise PortTimedOut(f"Port {port_id} {lack} after {timeout:g} s. {reason}")

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        reply: type[T],
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Call any route below /v2.0, and check that the answer is a `reply`."""
        target = self._prefix + path + (f"?{urlencode(query, doseq=True)}" if query else "")
        sent = None if body is None else msgspec.json.encode(body)
        own = {"X-Auth-Token": self._token, "Content-Type": "application/json"}
        status, raw = self._exchange(method, target, sent, {**own, **(headers or {})})
        if status >= 300:
            raise _refusal(status, raw)
        try:
            return msgspec.json.decode(raw or b"null", type=reply)
        except msgspec.DecodeError as error:
            raise self._strange(error) from None

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _unwrapped(
        self,
        key: str,
        method: str,
        path: str,
        body: object,
        kind: type[T],
        query: Json | None = None,
    ) -> T:
        wrapped = self.request(method, path, body, query=query, reply=dict[str, msgspec.Raw])
        try:
            return msgspec.json.decode(wrapped.get(key, b"null"), type=kind)
        except msgspec.DecodeError as error:
            raise self._strange(error) from None

    def _strange(self, error: Exception) -> Unreachable:
        return Unreachable(f"{self.url} did not answer as Quantum does: {error}.")

    def _exchange(
        self, method: str, target: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        connection = self._connection()
        try:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            raw = response.read()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            connection.close()
            mend = "Is the server running?"
            if isinstance(error, ssl.SSLCertVerificationError):
                mend = "Give its certificate in QUANTUM_CA, or an agent's in ca_certificate."
            elif isinstance(error, ssl.SSLError if self._tls else ConnectionResetError):
                mend = f"Is it running, and does it speak {'http' if self._tls else 'https'}://?"
            raise Unreachable(f"No answer from {self.url}: {error}. {mend}") from error
        with self._lock:
            self._idle.append(connection)
        return response.status, raw

    def _connection(self) -> http.client.HTTPConnection:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if _still_open(connection):
                    return connection
                connection.close()
        host, port = self._address
        if self._tls:
            return http.client.HTTPSConnection(
                host, port or 443, timeout=self._timeout, context=self._tls
            )
        return http.client.HTTPConnection(host, port or 80, timeout=self._timeout)


def _path(kind: str, id: str | None = None) -> str:
    collection = f"/{kind.replace('_', '-')}s"
    return collection if id is None else f"{collection}/{quote(id, safe='')}"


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


def _refusal(status: int, raw: bytes) -> ApiError:
    try:
        fault = msgspec.json.decode(raw)["NeutronError"]
        return ApiError.from_reply(status, str(fault["type"]), str(fault["message"]))
    except (msgspec.DecodeError, LookupError, TypeError):
        return ApiError.from_reply(status, "", f"The server answered {status}: {raw[:200]!r}")
