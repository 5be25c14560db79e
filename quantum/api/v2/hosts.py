"""The routes that agents use."""

from collections.abc import Iterator
from functools import partial

from quantum.api.about import About, Noted
from quantum.api.exchange import SEATS, Endpoint, Exchange, Reply, Wait
from quantum.core import hosts
from quantum.core.access import AGENT, HOST_ROLES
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
    yield Endpoint("GET", "/v2.0/hosts/{host}/state", partial(_watch, remembered={}), _WATCH)
    yield Endpoint("POST", "/v2.0/hosts/{host}/reports", _report, _REPORT)


def _register(exchange: Exchange) -> Reply:
    protocol, host = _protocol(exchange), exchange.json(Host)
    work = partial(hosts.register, name=exchange.path["host"], host=host, protocol=protocol)
    return Reply(200, exchange.write(work, repeatable=True))


def _watch(exchange: Exchange, remembered: Remembered, cursor: str = "") -> Reply | Wait:
    _protocol(exchange)
    host, cursor = exchange.path["host"], cursor or exchange.query.get("cursor", [""])[-1]
    wait = min(exchange.seconds("wait", 0), MAX_WAIT_SECONDS)
    can_queue = SEATS in exchange.request.environ
    if not can_queue and exchange.seconds_left(_MOST_QUEUING_SECONDS) <= 0:
        raise ServiceUnavailable("The server is giving many hosts their whole state. Ask again.")
    update, interest = exchange.read(
        lambda ctx: hosts.watch(ctx, host, cursor, remembered, can_queue)
    )
    if interest and (left := exchange.seconds_left(wait)) > 0:
        return Wait(interest, left, partial(_watch, remembered=remembered, cursor=update.cursor))
    return Reply(200, update)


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
