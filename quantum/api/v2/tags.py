"""Tags, on each resource that a project owns."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from quantum.api.about import About
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described
from quantum.api.v2.reading import revisions, unwrap
from quantum.api.v2.resources import member_path
from quantum.core import crud
from quantum.core.owned import TAGS, OwnedResource
from quantum.core.service import RESOURCES
from quantum.errors import TagNotFound
from quantum.hints import shown

Tags = tuple[str, ...]


def endpoints() -> Iterator[Endpoint]:
    for resource in RESOURCES:
        if isinstance(resource, OwnedResource):
            yield from _endpoints(resource)


def _endpoints(resource: OwnedResource[Any]) -> Iterator[Endpoint]:
    every = f"{member_path(resource)}/tags"
    one = f"{every}/{{tag:.+}}"
    whose, tags = f"{described.one(resource)}'s tags", {"tags": TAGS}
    read = partial(About, roles=resource.readers)
    write = partial(About, roles=resource.writers, conditional=True)
    for method, path, handler, about in (
        ("GET", every, _list, read(f"List {whose}", reply=tags)),
        ("PUT", every, _replace, write(f"Replace {whose}", body=tags, reply=tags)),
        ("POST", every, _extend, write(f"Add to {whose}", body=tags, reply=tags, status=200)),
        ("DELETE", every, _clear, write(f"Remove all of {whose}")),
        ("GET", one, _check, read(f"Check for one of {whose}")),
        ("PUT", one, _add, write(f"Add one to {whose}", reply=type(None), status=201)),
        ("DELETE", one, _remove, write(f"Remove one of {whose}")),
    ):
        yield Endpoint(method, path, partial(handler, resource), about)


def _list(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    return Reply(200, {"tags": _read(resource, exchange)})


def _replace(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    body = exchange.json(object)
    return Reply(200, {"tags": _edit(resource, exchange, lambda old: unwrap(body, "tags"))})


def _extend(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    body = exchange.json(object)
    tags = _edit(
        resource, exchange, lambda old: _with(old, TAGS.check("tags", unwrap(body, "tags")))
    )
    return Reply(200, {"tags": tags})


def _clear(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    _edit(resource, exchange, lambda old: ())
    return Reply(204)


def _check(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    _without(_read(resource, exchange), exchange.path["tag"])
    return Reply(204)


def _add(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    _edit(resource, exchange, lambda old: _with(old, [exchange.path["tag"]]))
    return Reply(201)


def _remove(resource: OwnedResource[Any], exchange: Exchange) -> Reply:
    _edit(resource, exchange, lambda old: _without(old, exchange.path["tag"]))
    return Reply(204)


def _read(resource: OwnedResource[Any], exchange: Exchange) -> Tags:
    return tuple(exchange.read(lambda ctx: crud.show(ctx, resource, exchange.path["id"])).tags)


def _edit(
    resource: OwnedResource[Any], exchange: Exchange, edit: Callable[[Tags], Sequence[str]]
) -> Tags:
    id = exchange.path["id"]
    return exchange.write(lambda ctx: crud.retag(ctx, resource, id, edit, revisions(exchange)))


def _with(tags: Tags, more: Sequence[str]) -> Tags:
    return tuple(dict.fromkeys([*tags, *more]))


def _without(tags: Tags, tag: str) -> Tags:
    if tag not in tags:
        raise TagNotFound(f"Tag {shown(tag)} could not be found. List the tags to see them.")
    return tuple(other for other in tags if other != tag)
