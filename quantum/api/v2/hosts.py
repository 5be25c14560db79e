"""The routes that agents use."""

import hashlib
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from quantum.api.about import About, Noted
from quantum.api.exchange import SEATS, Endpoint, Exchange, Reply, Wait
from quantum.core import hosts
from quantum.core.access import AGENT, HOST_ROLES
from quantum.core.journal import Interest
from quantum.core.kinds import Integer, Seconds
from quantum.core.scopes import Remembered
from quantum.errors import ServerOutdated, ServiceUnavailable
from quantum.model import Host
from quantum.model.hoststate import (
    MAX_WAIT_SECONDS,
    PROTOCOL,
    PROTOCOL_HEADER,
    HostUpdate,
    Receipt,
    Report,
)

# Any later, and an agent would give up while its answer is made, and so would each one behind it.
_MOST_QUEUING_SECONDS = MAX_WAIT_SECONDS + 5
_AT_ONCE_SECONDS = 1
_VERSION = Noted(Integer(1, PROTOCOL), "The agent's version of these routes, 1 by default.")
_for_agents = partial(About, roles=(AGENT, "admin"), headers={PROTOCOL_HEADER: _VERSION})
_NAMES = About(
    "List the token's hosts", reply={"hosts": [{"name": str}]}, roles=(*HOST_ROLES, "admin")
)
_REGISTER = _for_agents("Register a host", body=Host, reply=Receipt)
_WATCH = _for_agents(
    "Watch what a host should look like",
    reply=HostUpdate,
    query={
        "cursor": Noted(str, "From the last answer, for only what has changed since."),
        "wait": Noted(
            Seconds(), f"How long to wait for a change. At most {MAX_WAIT_SECONDS} count."
        ),
    },
)
_REPORT = _for_agents("Report what a host looks like", body=Report, reply=Receipt, status=200)


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("GET", "/v2.0/hosts", _names, _NAMES)
    yield Endpoint("PUT", "/v2.0/hosts/{host}", _register, _REGISTER)
    yield Endpoint("GET", "/v2.0/hosts/{host}/state", _Watches().begin, _WATCH)
    yield Endpoint("POST", "/v2.0/hosts/{host}/reports", _report, _REPORT)


def _register(exchange: Exchange) -> Reply:
    protocol, host = _protocol(exchange), exchange.json(Host)
    work = partial(hosts.register, name=exchange.path["host"], host=host, protocol=protocol)
    return Reply(200, exchange.write(work, repeatable=True))


class _Told(NamedTuple):
    """A host's latest answer."""

    cursor: str
    token_digest: bytes
    at: float
    interest: Interest


class _Watches:
    def __init__(self) -> None:
        self._scopes: Remembered = {}
        self._told: dict[str, _Told] = {}

    def begin(self, exchange: Exchange) -> Reply | Wait:
        """An agent asks again as soon as it is answered, and then it can wait with no reading.

        The feed wakes it for anything since, and its token is checked before it is told a thing.
        """
        _protocol(exchange)
        cursor = exchange.query.get("cursor", [""])[-1]
        told = self._told.get(exchange.path["host"])
        if (
            told
            and (told.cursor, told.token_digest) == (cursor, _token_digest(exchange))
            and time.monotonic() - told.at < _AT_ONCE_SECONDS
            and (left := _seconds_left(exchange)) > 0
        ):
            return Wait(told.interest, left, partial(self._look, cursor))
        return self._look(cursor, exchange)

    def _look(self, cursor: str, exchange: Exchange) -> Reply | Wait:
        host, can_queue = exchange.path["host"], SEATS in exchange.request.environ
        if not can_queue and exchange.seconds_left(_MOST_QUEUING_SECONDS) <= 0:
            raise ServiceUnavailable(
                "The server is giving many hosts their whole state. Ask again."
            )
        left = _seconds_left(exchange)
        self._told.pop(host, None)
        update, interest = exchange.read(
            lambda ctx: hosts.watch(ctx, host, cursor, self._scopes, can_queue)
        )
        if left > 0 and not (update.complete or update.names_anything or update.questions):
            return Wait(interest, left, partial(self._look, update.cursor))
        self._told[host] = _Told(update.cursor, _token_digest(exchange), time.monotonic(), interest)
        return Reply(200, update)


def _seconds_left(exchange: Exchange) -> float:
    return exchange.seconds_left(min(exchange.seconds("wait", 0), MAX_WAIT_SECONDS))


def _token_digest(exchange: Exchange) -> bytes:
    return hashlib.sha256(exchange.request.environ.get("HTTP_X_AUTH_TOKEN", "").encode()).digest()


def _report(exchange: Exchange) -> Reply:
    _protocol(exchange)
    work = partial(hosts.take_report, host=exchange.path["host"], report=exchange.json(Report))
    return Reply(200, exchange.write(work, repeatable=True))


def _names(exchange: Exchange) -> Reply:
    return Reply(200, {"hosts": [{"name": name} for name in exchange.read(hosts.names)]})


def _protocol(exchange: Exchange) -> int:
    """The agent's version. A 503 sends one that is too new on to its other servers."""
    given = exchange.request.headers.get(PROTOCOL_HEADER, "1")
    if (version := int(Integer(low=1).check(PROTOCOL_HEADER, given))) > PROTOCOL:
        raise ServerOutdated(
            f"The agent speaks protocol {version}, and this server only up to {PROTOCOL}. "
            "Upgrade the servers first, or put the agent's earlier release back."
        )
    return version
