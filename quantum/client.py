"""A small client for the API. Public."""

import builtins
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from quantum.errors import ConfigError, PortBindingError, PortTimedOut, Unreachable
from quantum.failover import Servers
from quantum.model import Vif

__all__ = ["Client"]

T = TypeVar("T")
Json = dict[str, Any]


class Client:
    """Talks to a server. Threads may share it; it keeps idle connections open until closed.

    A refusal raises the server's own `quantum.errors.ApiError`, and no answer or half of one
    raises `Unreachable`. With several URLs it moves on from a server that is away, frozen or
    unavailable, and makes no change twice. `kind` is a resource's singular name, like "port".
    """

    def __init__(
        self,
        url: str | Sequence[str],
        token: str,
        *,
        ca: Path | str | None = None,
        timeout: float = 60,
        patience: float = 2,
    ) -> None:
        """`url` may be several, in a list or between commas.

        `ca` is the certificate to trust instead of the system's: a file, or PEM text.
        """
        self.patience = patience
        """After this many seconds of silence, one of several servers must show that it is well."""
        token = token.strip()
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("The token holds characters that no token has. Copy it again.")
        urls = re.split(r",|\s+(?=https?://)", url if isinstance(url, str) else ",".join(url))
        self._servers = Servers([*filter(str.strip, urls)] or [""], token, ca, timeout)
        self._timeout = timeout

    @property
    def url(self) -> str:
        """That of the server in use."""
        return self._servers.current.url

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

    def vif(self, port_id: str, *, host: str = "") -> Vif:
        """What a VIF driver needs to plug a port: on its own host, or on one that it moves to."""
        query = {"host": host} if host else None
        return self._unwrapped("vif", "GET", f"{_path('port', port_id)}/vif", None, Vif, query)

    def wait_for(
        self,
        port_id: str,
        what: Literal["address", "ready", "active"],
        *,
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
        target = path + (f"?{urlencode(query, doseq=True)}" if query else "")
        sent = None if body is None else msgspec.json.encode(body)
        raw = self._servers.ask(method, target, sent, headers or {}, self.patience)
        try:
            return msgspec.json.decode(raw or b"null", type=reply)
        except msgspec.DecodeError as error:
            raise self._strange(error) from None

    def close(self) -> None:
        self._servers.close()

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


def _path(kind: str, id: str | None = None) -> str:
    collection = f"/{kind.replace('_', '-')}s"
    return collection if id is None else f"{collection}/{quote(id, safe='')}"
