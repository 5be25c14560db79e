"""What agents ask on behalf of guests, and injected network config."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from quantum.api import nova
from quantum.api.about import About, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.api.v2.reading import refuse_other_parameters
from quantum.api.v2.resources import JSON
from quantum.core import journal
from quantum.core.access import AGENT, PLUGGERS
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.core.kinds import Boolean, Choice, ListOf, Text, Uuid
from quantum.core.metadata import guests, nics
from quantum.core.metadata.formats import FORMATS
from quantum.errors import HTTPBadRequest
from quantum.model.metadata import GuestAnswer, GuestRequest
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("metadata", "Metadata", "Answers guests, or passes their requests on to Nova."),
    Extension("network-config", "Network config", "Writes an instance's NICs as a guest's files."),
)

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.005, 0.25
_PARAMETERS = {
    "instance": Text(empty=False),
    "project_id": str,
    "host": str,
    "port_id": Noted([Uuid()], "In place of an instance, one for each NIC."),
    "format": Choice(FORMATS),
    "static": bool,
}
_CONFIG = About(
    "Write an instance's NICs as a guest's network config",
    reply={"network_config": {"format": Choice(FORMATS), "port_ids": [Uuid()], "content": str}},
    query=_PARAMETERS,
    errors=[409],
)
_ASK = About(
    "Answer a guest's request for metadata",
    body=GuestRequest,
    reply=GuestAnswer,
    status=200,
    roles=(AGENT, "admin"),
)


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("GET", "/v2.0/network-config" + JSON, _network_config, _CONFIG)
    yield Endpoint("POST", "/v2.0/hosts/{host}/metadata", partial(_ask, nova.Nova()), _ASK)


def _network_config(exchange: Exchange) -> Reply:
    def one(name: str, default: str = "") -> str:
        return exchange.query.get(name, [default])[-1]

    def work(ctx: Context) -> dict[str, object]:
        refuse_other_parameters(exchange, _PARAMETERS)
        query = exchange.query
        form = Choice(FORMATS).check("format", one("format", "interfaces"))
        static = Boolean().check("static", one("static", "false"))
        if "instance" in query and "port_id" not in query:
            if one("host"):
                ctx.caller.require(PLUGGERS, "name a host")
            instance = Text(empty=False).check("instance", one("instance"))
            ports = nics.of_instance(ctx, instance, one("project_id"), one("host"))
        elif "port_id" in query and not {"instance", "project_id", "host"} & query.keys():
            ids = ListOf(Uuid(), nics.MAX_NICS).check("port_id", query["port_id"])
            ports = nics.named(ctx, ids)
        else:
            raise HTTPBadRequest("Name an instance, or else give a port_id for each NIC.")
        planned = nics.plan(ctx, ports, static=static)
        nics.check_addressed(ports, planned)
        content = FORMATS[form](planned)
        return {"format": form, "port_ids": [port.id for port in ports], "content": content}

    return Reply(200, {"network_config": exchange.read(work)})


def _ask(service: nova.Nova, exchange: Exchange) -> Reply | Wait:
    request, host = exchange.json(GuestRequest), exchange.path["host"]
    found, nothing = exchange.read(
        lambda ctx: (guests.answer(ctx, host, request), journal.interest_in(ctx))
    )
    if isinstance(found, GuestAnswer):
        return Reply(200, found)
    return _collect(service.ask(found, request), nothing, _FIRST_LOOK_SECONDS, exchange)


def _collect(
    answer: Future[GuestAnswer], nothing: Interest, pause: float, exchange: Exchange
) -> Reply | Wait:
    """Between looks the request holds none of the API's threads."""
    if answer.done():
        return Reply(200, answer.result())
    if exchange.seconds_left(nova.SECONDS) <= 0:
        return Reply(200, nova.TOO_SLOW)
    longer = min(pause * 1.5, _LAST_LOOK_SECONDS)
    return Wait(nothing, pause, partial(_collect, answer, nothing, longer))
