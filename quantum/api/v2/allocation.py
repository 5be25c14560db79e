"""Get me a network. Most calls find one, so each looks before it opens a write."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from quantum.api.about import About, Changes, Maybe, New, Shown
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2.reading import fields, unwrap
from quantum.api.v2.resources import JSON
from quantum.core import vifs
from quantum.core.access import ADMINS, PLUGGERS, READERS, WRITERS
from quantum.core.allocation import defaults, retrieval, topology
from quantum.core.allocation.defaults import DEFAULTS
from quantum.core.allocation.retrieval import RETRIEVAL, Wanted
from quantum.core.context import Context
from quantum.core.kinds import Uuid
from quantum.core.networks import NETWORKS
from quantum.errors import BadRequest, HTTPBadRequest
from quantum.hints import shown
from quantum.model import Network
from quantum.plugin import Extension

EXTENSIONS = (
    Extension(
        "retrieve-networks", "Get me a network", "Finds a project's networks, or builds one."
    ),
    Extension("auto-allocated-topology", "Auto-allocation", "Builds a network with a way out."),
    Extension("auto-allocation-defaults", "Its defaults", "What such a network is made from."),
    Extension("choose-network", "Chosen network", "Asks the plugin for a guest's network."),
)


def endpoints() -> Iterator[Endpoint]:
    path, networks = "/v2.0/retrieve-networks" + JSON, {"networks": [Shown(NETWORKS)]}
    query = {"ids": [Uuid()], "flags": [retrieval.FLAG], "project_id": str, "tenant_id": str}
    about = About("Find a project's networks", reply=networks, query=query, roles=READERS)
    yield Endpoint("GET", path, _look, about)
    about = About(
        "Find a project's networks, or build it one",
        body={RETRIEVAL.name: New(RETRIEVAL)},
        reply=networks,
        status=200,
        roles=READERS,
    )
    yield Endpoint("POST", path, _retrieve, about)

    path, stored = "/v2.0/auto-allocation-defaults" + JSON, {DEFAULTS.name: Shown(DEFAULTS)}
    about = About("Show the auto-allocation defaults", reply=stored, roles=ADMINS)
    yield Endpoint("GET", path, _show_defaults, about)
    changes = {DEFAULTS.name: Changes(DEFAULTS)}
    about = About(
        "Change the auto-allocation defaults",
        body=changes,
        reply=stored,
        roles=ADMINS,
        errors=[404],
    )
    yield Endpoint("PUT", path, _change_defaults, about)

    path = "/v2.0/auto-allocated-topology/{project_id}" + JSON
    about = About(
        "Get a project's auto-allocated network, which is built if need be",
        reply={"auto_allocated_topology": {"id": str, "project_id": str, "tenant_id": Maybe(str)}},
        query={"fields": Literal["dry-run"]},
        roles=READERS,
        errors=[409],
    )
    yield Endpoint("GET", path, _topology, about)
    about = About("Delete a project's auto-allocated network and router", roles=WRITERS)
    yield Endpoint("DELETE", path, _remove, about)

    about = About(
        "Ask the plugin for the network of a guest that names none",
        body={vifs.CHOICE.name: New(vifs.CHOICE)},
        reply={"network": Shown(NETWORKS)},
        status=200,
        roles=PLUGGERS,
        errors=[404],
    )
    yield Endpoint("POST", "/v2.0/choose-network" + JSON, _choose, about)


def _look(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> Any:
        given: dict[str, object] = {}
        for key, texts in exchange.query.items():
            if key in ("ids", "flags"):
                given[key] = [item for text in texts for item in text.split(",") if item]
            elif key != "fields":
                if len(set(texts)) > 1:
                    raise HTTPBadRequest(f"{shown(key)} has several values. Give one.")
                given[key] = texts[0]
        return _views(ctx, exchange, retrieval.find(ctx, retrieval.parse(ctx, given)))

    return Reply(200, {"networks": exchange.read(work)})


def _retrieve(exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def look(ctx: Context) -> tuple[Wanted, Any]:
        wanted = retrieval.parse(ctx, unwrap(body, RETRIEVAL.name))
        return wanted, _views(ctx, exchange, retrieval.find(ctx, wanted))

    def build(ctx: Context) -> Any:
        return _views(ctx, exchange, retrieval.find_or_build(ctx, wanted))

    wanted, found = exchange.read(look)
    if wanted.may_build and not found:
        found = exchange.write(build)
    return Reply(200, {"networks": found})


def _views(ctx: Context, exchange: Exchange, found: Sequence[Network]) -> Any:
    return NETWORKS.view(ctx.caller, found, fields(exchange))


def _show_defaults(exchange: Exchange) -> Reply:
    found = exchange.read(lambda ctx: DEFAULTS.view(ctx.caller, [defaults.show(ctx)])[0])
    return Reply(200, {DEFAULTS.name: found})


def _change_defaults(exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> Any:
        return DEFAULTS.view(ctx.caller, [defaults.change(ctx, unwrap(body, DEFAULTS.name))])[0]

    return Reply(200, {DEFAULTS.name: exchange.write(work)})


def _topology(exchange: Exchange) -> Reply:
    def look(ctx: Context) -> tuple[str, str | None]:
        project_id = _project(ctx, exchange)
        if fields(exchange) - {"dry-run"}:
            raise BadRequest("Bad auto_allocate request: Unrecognized field. Give only dry-run.")
        return project_id, topology.built(ctx, project_id)

    def build(ctx: Context) -> str:
        ctx.caller.require(WRITERS, "have a network built")
        return topology.ensure(ctx, project_id)

    project_id, id = exchange.read(look)
    if fields(exchange):
        if id is None:
            with suppress(topology.Rehearsed):
                exchange.write(lambda ctx: topology.rehearse(ctx, project_id))
        found = {"id": "dry-run=pass", "project_id": project_id}
    else:
        id = id or exchange.write(build)
        found = {"id": id, "project_id": project_id, "tenant_id": project_id}
    return Reply(200, {"auto_allocated_topology": found})


def _remove(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> None:
        ctx.caller.require(WRITERS, "delete networks")
        topology.remove(ctx, _project(ctx, exchange))

    exchange.write(work)
    return Reply(204)


def _project(ctx: Context, exchange: Exchange) -> str:
    """Neutron's clients write None for the caller's own."""
    named = exchange.path["project_id"]
    return retrieval.project(ctx, None if named == "None" else named)


def _choose(exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> Any:
        return _views(ctx, exchange, [vifs.choose_network(ctx, unwrap(body, vifs.CHOICE.name))])[0]

    return Reply(200, {"network": exchange.write(work)})
