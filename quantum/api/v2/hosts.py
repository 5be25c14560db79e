"""The routes that agents use."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.core import hosts
from quantum.errors import HTTPBadRequest
from quantum.hints import shown
from quantum.model import Host
from quantum.model.hoststate import MAX_WAIT_SECONDS, Report


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("PUT", "/v2.0/hosts/{host}", _register)
    yield Endpoint("GET", "/v2.0/hosts/{host}/state", _watch)
    yield Endpoint("POST", "/v2.0/hosts/{host}/reports", _report)


def _register(exchange: Exchange) -> Reply:
    host = exchange.json(Host)
    return Reply(200, exchange.write(lambda ctx: hosts.register(ctx, exchange.path["host"], host)))


def _watch(exchange: Exchange) -> Reply | Wait:
    cursor = exchange.query.get("cursor", [""])[-1]
    wait = _seconds(exchange.query.get("wait", ["0"])[-1])
    update, interest = exchange.read(lambda ctx: hosts.watch(ctx, exchange.path["host"], cursor))
    if interest and (left := exchange.seconds_left(wait)) > 0:
        return Wait(interest, left)
    return Reply(200, update)


def _report(exchange: Exchange) -> Reply:
    report, host = exchange.json(Report), exchange.path["host"]
    return Reply(200, exchange.write(lambda ctx: hosts.take_report(ctx, host, report)))


def _seconds(text: str) -> float:
    try:
        if (seconds := float(text)) >= 0:
            return min(seconds, MAX_WAIT_SECONDS)
    except ValueError:
        pass
    raise HTTPBadRequest(f"wait is {shown(text)}. Give a number of seconds.")
