"""Lists that are made whole in memory, and so are neither sorted nor paged."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from quantum.api.exchange import Exchange, Reply
from quantum.api.v2.reading import fields
from quantum.core.kinds import Boolean
from quantum.errors import HTTPBadRequest
from quantum.hints import shown


def reply(
    exchange: Exchange, key: str, views: Iterable[Mapping[str, Any]], filters: Sequence[str] = ()
) -> Reply:
    """Applies `fields`, and the parameters that are among `filters`. Any other is refused."""
    for name, texts in exchange.query.items():
        if name in filters:
            views = [view for view in views if _matches(name, view[name], texts)]
        elif name != "fields":
            raise HTTPBadRequest(
                f"[{shown(name)}] is invalid attribute for filtering. "
                f"This list takes only {', '.join([*filters, 'fields'])}."
            )
    only = fields(exchange)
    narrowed = [{k: v for k, v in view.items() if not only or k in only} for view in views]
    return Reply(200, {key: narrowed})


def _matches(name: str, value: object, texts: Sequence[str]) -> bool:
    return value in (
        [Boolean().check(name, t) for t in texts] if isinstance(value, bool) else texts
    )
