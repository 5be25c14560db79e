"""What the status page and `quantum status` read."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from quantum.api.about import About, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2.reading import parameters
from quantum.api.v2.resources import JSON
from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.kinds import Choice, Integer, Text, Uuid
from quantum.core.overview import guests, picture, scope, summary
from quantum.model.overview import STATES, GuestPorts, Overview, Picture
from quantum.plugin import Extension

EXTENSIONS = (Extension("status", "Status", "The cloud at a glance, as /status shows it."),)

_Query = Mapping[str, Noted]
_LIMIT = 25
_PROJECT = {"project_id": Noted(Text(empty=False), "By default all, or a non-admin's own.")}
_PAGE = {
    **_PROJECT,
    "offset": Noted(Integer(0, 10**9), "How many to skip."),
    "limit": Noted(Integer(1, 200), f"The default is {_LIMIT}."),
}
_FILTERS = {
    **_PAGE,
    "search": Noted(Text(), "Part of a name, instance or address, or the start of an id or MAC."),
    "state": Noted(Choice(STATES)),
    "network_id": Noted(Uuid()),
    "host": Noted(Text(empty=False), "For admins."),
}


def endpoints() -> Iterator[Endpoint]:
    draw, find = (partial(each, offset=0, limit=_LIMIT) for each in (picture.draw, guests.find))
    for path, key, form, work, query, words in (
        ("", "status", Overview, summary.summarise, _PROJECT, "Show counts, hosts and room"),
        ("/picture", "picture", Picture, draw, _PAGE, "Show how networks and routers join"),
        ("/ports", "found", GuestPorts, find, _FILTERS, "Find guests' ports, the worst first"),
    ):
        about = About(words, reply={key: form}, query=query, roles=READERS)
        yield Endpoint("GET", f"/v2.0/status{path}{JSON}", partial(_show, key, work, query), about)


def _show(key: str, find: Callable[..., object], query: _Query, exchange: Exchange) -> Reply:
    def work(ctx: Context) -> object:
        given = parameters(exchange, query)
        return find(ctx, scope.choose(ctx, given.pop("project_id", None)), **given)

    return Reply(200, {key: exchange.read(work)}, [("cache-control", "no-store")])
