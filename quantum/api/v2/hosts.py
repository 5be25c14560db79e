"""The routes that agents use."""

from collections.abc import Iterator

from quantum.api.about import About, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.core import hosts
from quantum.core.access import AGENT, HOST_ROLES
from quantum.core.kinds import Seconds
from quantum.model import Host
from quantum.model.hoststate import MAX_WAIT_SECONDS, HostUpdate, Receipt, Report

_AGENTS = (AGENT, "admin")
_NAMES = About(
    "List the token's hosts", reply={"hosts": [{"name": str}]}, roles=(*HOST_ROLES, "admin")
)
_REGISTER = About("Register a host", body=Host, reply=Receipt, roles=_AGENTS)
_WATCH = About(
    "Watch what a host should look like",
    reply=HostUpdate,
    query={
        "cursor": Noted(str, "From the last answer, for only what has changed since."),
        "wait": Noted(
            Seconds(), f"How long to wait for a change. At most {MAX_WAIT_SECONDS} count."
        ),
    },
    roles=_AGENTS,
)
_REPORT = About(
    "Report what a host looks like", body=Report, reply=Receipt, status=200, roles=_AGENTS
)


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("GET", "/v2.0/hosts", _names, _NAMES)
    yield Endpoint("PUT", "/v2.0/hosts/{host}", _register, _REGISTER)
    yield Endpoint("GET", "/v2.0/hosts/{host}/state", _watch, _WATCH)
    yield Endpoint("POST", "/v2.0/hosts/{host}/reports", _report, _REPORT)


def _register(exchange: Exchange) -> Reply:
    host = exchange.json(Host)
    return Reply(200, exchange.write(lambda ctx: hosts.register(ctx, exchange.path["host"], host)))


def _watch(exchange: Exchange) -> Reply | Wait:
    cursor = exchange.query.get("cursor", [""])[-1]
    wait = min(exchange.seconds("wait", 0), MAX_WAIT_SECONDS)
    update, interest = exchange.read(lambda ctx: hosts.watch(ctx, exchange.path["host"], cursor))
    if interest and (left := exchange.seconds_left(wait)) > 0:
        return Wait(interest, left)
    return Reply(200, update)


def _report(exchange: Exchange) -> Reply:
    report, host = exchange.json(Report), exchange.path["host"]
    return Reply(200, exchange.write(lambda ctx: hosts.take_report(ctx, host, report)))


def _names(exchange: Exchange) -> Reply:
    return Reply(200, {"hosts": [{"name": name} for name in exchange.read(hosts.names)]})
