"""List, show, create, update and delete, for every declared resource."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlencode

from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described
from quantum.api.v2.reading import fields, revisions, unwrap, unwrap_each
from quantum.core import crud, listeners
from quantum.core.context import Context
from quantum.core.kinds import Boolean, Choice, Integer
from quantum.core.listing import Query
from quantum.core.ports import PORTS
from quantum.core.resource import Resource
from quantum.core.security.resources import GROUPS
from quantum.core.service import RESOURCES
from quantum.errors import HTTPBadRequest

JSON = "{.format:json}"
"""Ends a path that may have the suffix .json."""
_NOT_FILTERS = {"fields", "sort_key", "sort_dir", "limit", "marker", "page_reverse"}


def endpoints() -> Iterator[Endpoint]:
    for resource in RESOURCES:
        many, one = collection_path(resource) + JSON, member_path(resource) + JSON
        if resource is not GROUPS:  # Listing these may make one.
            yield Endpoint("GET", many, partial(index, resource), described.index(resource))
        if resource is not PORTS:  # Reading a port can wait, so it has a handler of its own.
            yield Endpoint("GET", one, partial(show, resource), described.show(resource))
        writes = {
            "create": ("POST", many, _create, described.create),
            "update": ("PUT", one, _update, described.update),
            "delete": ("DELETE", one, _delete, described.delete),
        }
        for verb in resource.verbs:
            method, path, handler, about = writes[verb]
            yield Endpoint(method, path, partial(handler, resource), about(resource))
    resync = described.action("Tell a listener everything again", listeners.LISTENERS)
    yield Endpoint("PUT", f"{member_path(listeners.LISTENERS)}/resync", _resync, resync)


def collection_path(resource: Resource[Any]) -> str:
    return f"/v2.0/{resource.collection.replace('_', '-')}"


def member_path(resource: Resource[Any]) -> str:
    return f"{collection_path(resource)}/{{id}}"


def index(resource: Resource[Any], exchange: Exchange) -> Reply:
    def work(ctx: Context) -> dict[str, Any]:
        query = _query(exchange.query)
        found = crud.index(ctx, resource, query)
        body = {resource.collection: resource.view(ctx.caller, found, fields(exchange))}
        if query.limit:
            body[f"{resource.collection}_links"] = _links(exchange, query, found)
        return body

    return Reply(200, exchange.read(work))


def show(resource: Resource[Any], exchange: Exchange) -> Reply:
    def work(ctx: Context) -> Any:
        found = crud.show(ctx, resource, exchange.path["id"])
        return resource.view(ctx.caller, [found], fields(exchange))[0]

    return Reply(200, {resource.name: exchange.read(work)})


def _create(resource: Resource[Any], exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> Any:
        items, bulk = unwrap_each(body, resource)
        made = resource.view(ctx.caller, crud.create(ctx, resource, items))
        return {resource.collection: made} if bulk else {resource.name: made[0]}

    return Reply(201, exchange.write(work))


def _update(resource: Resource[Any], exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> Any:
        changes = unwrap(body, resource.name)
        changed = crud.update(ctx, resource, exchange.path["id"], changes, revisions(exchange))
        return resource.view(ctx.caller, [changed])[0]

    return Reply(200, {resource.name: exchange.write(work)})


def _delete(resource: Resource[Any], exchange: Exchange) -> Reply:
    exchange.write(lambda ctx: crud.delete(ctx, resource, exchange.path["id"], revisions(exchange)))
    return Reply(204)


def _resync(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> Any:
        asked = listeners.ask_resync(ctx, exchange.path["id"])
        return listeners.LISTENERS.view(ctx.caller, [asked])[0]

    return Reply(200, {"listener": exchange.write(work)})


def _query(given: dict[str, list[str]]) -> Query:
    keys, directions = given.get("sort_key", []), given.get("sort_dir", [])
    if len(keys) != len(directions):
        raise HTTPBadRequest(
            "The number of sort_keys and sort_dirs must be same. Give a sort_dir for each sort_key."
        )
    ascending = [Choice(("asc", "desc")).check("sort_dir", each) == "asc" for each in directions]
    return Query(
        filters={name: texts for name, texts in given.items() if name not in _NOT_FILTERS},
        sort=list(zip(keys, ascending, strict=True)),
        limit=Integer().check("limit", given.get("limit", ["0"])[-1]),
        marker=given.get("marker", [""])[-1],
        reverse=Boolean().check("page_reverse", given.get("page_reverse", ["false"])[-1]),
    )


def _links(exchange: Exchange, query: Query, page: Sequence[Any]) -> list[dict[str, str]]:
    """As in Neutron, a link is left out only on the side where a short page shows the end."""
    kept = {k: v for k, v in exchange.query.items() if k not in ("marker", "page_reverse")}
    full = len(page) == query.limit

    def link(rel: str, end: int, **more: str) -> dict[str, str]:
        marker = {"marker": page[end].id} if page else {}
        text = urlencode({**kept, **marker, **more}, doseq=True)
        return {"rel": rel, "href": f"{exchange.request.path_url}?{text}"}

    onward = [link("next", -1)] if full or query.reverse else []
    back = [link("previous", 0, page_reverse="True")] if full or not query.reverse else []
    return onward + back
