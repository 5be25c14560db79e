"""Each project's limits, and how much of them it has used."""

from collections.abc import Iterator
from functools import partial

from quantum.api.about import About, Changes, Maybe
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import short_lists
from quantum.api.v2.reading import unwrap
from quantum.api.v2.resources import JSON
from quantum.core import quotas
from quantum.core.access import ADMINS
from quantum.model.quotas import API_KINDS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("quotas", "Quotas", "Limits what each project may have."),
    Extension("quota_details", "Quota details", "Shows how much of each quota is used."),
    Extension("quota-check-limit", "Checked limits", "A limit can be checked against the use."),
    Extension("quota-check-limit-default", "Forced limits", "It is checked unless it is forced."),
)

_OWNER = {"project_id": str, "tenant_id": str}
_LIMITS = dict.fromkeys(API_KINDS, int)
_ONE = {"quota": _LIMITS}
_LISTED = {name: Maybe(form) for name, form in {**_OWNER, **_LIMITS}.items()}
_DETAILS = {"quota": {kind: {"used": int, "limit": int, "reserved": int} for kind in API_KINDS}}


def endpoints() -> Iterator[Endpoint]:
    one, read = "/v2.0/quotas/{id}", partial(About, roles=quotas.QUOTA_READERS)
    write = partial(About, roles=ADMINS)
    query = {name: [str] for name in (*_OWNER, "fields")}
    listing = write("List projects' own quotas", reply={"quotas": [_LISTED]}, query=query)
    change = write("Set a project's quotas", body={"quota": Changes(quotas.LIMITS)}, reply=_ONE)
    default, details = f"{one}/default{JSON}", f"{one}/details{JSON}"
    yield Endpoint("GET", f"/v2.0/quotas{JSON}", _index, listing)
    yield Endpoint("GET", default, _default, read("Show the default quotas", reply=_ONE))
    yield Endpoint("GET", details, _details, read("Show what a project uses", reply=_DETAILS))
    yield Endpoint("GET", one + JSON, _show, read("Show a project's quotas", reply=_ONE))
    yield Endpoint("PUT", one + JSON, _update, change)
    yield Endpoint("DELETE", one + JSON, _delete, write("Give a project the default quotas"))


def _index(exchange: Exchange) -> Reply:
    found = exchange.read(quotas.index)
    views = ({"project_id": id, "tenant_id": id, **limits} for id, limits in found.items())
    return short_lists.reply(exchange, "quotas", views, list(_OWNER))


def _show(exchange: Exchange) -> Reply:
    return Reply(200, {"quota": exchange.read(lambda ctx: quotas.limits(ctx, exchange.path["id"]))})


def _default(exchange: Exchange) -> Reply:
    found = exchange.read(lambda ctx: quotas.defaults(ctx, exchange.path["id"]))
    return Reply(200, {"quota": found})


def _details(exchange: Exchange) -> Reply:
    found = exchange.read(lambda ctx: quotas.standings(ctx, exchange.path["id"]))
    # Nothing is ever half made, so nothing is reserved.
    details = {kind: {**each._asdict(), "reserved": 0} for kind, each in found.items()}
    return Reply(200, {"quota": details})


def _update(exchange: Exchange) -> Reply:
    body, id = exchange.json(object), exchange.path["id"]
    changed = exchange.write(lambda ctx: quotas.change(ctx, id, unwrap(body, "quota")))
    return Reply(200, {"quota": changed})


def _delete(exchange: Exchange) -> Reply:
    exchange.write(lambda ctx: quotas.reset(ctx, exchange.path["id"]))
    return Reply(204)
