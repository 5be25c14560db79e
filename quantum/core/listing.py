"""Filters, sorts and pages any declared resource."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import JSON, ColumnElement, and_, func, literal, or_

from quantum.core.context import Context
from quantum.core.fields import Clause, Field
from quantum.core.kinds import Boolean, Integer, Nullable
from quantum.core.resource import Resource
from quantum.errors import HTTPBadRequest, PolicyNotAuthorized
from quantum.hints import nearest, shown

R = TypeVar("R")
Order = list[tuple[ColumnElement[Any], bool]]


@dataclass(frozen=True)
class Query:
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A resource must match every filter, by any of its values."""
    sort: Sequence[tuple[str, bool]] = ()
    """Fields, each with whether it ascends. The id breaks ties."""
    limit: int = 0
    marker: str | None = None
    reverse: bool = False
    """Take the page before the marker, not the one after."""


def page(ctx: Context, resource: Resource[R], query: Query) -> Sequence[R]:
    scope = ctx.caller.scope
    visible = resource.visible(ctx.caller)
    order = [(key, up != query.reverse) for key, up in _order(ctx, resource, query.sort)]
    statement = visible.where(*(_filter(ctx, resource, name, query) for name in query.filters))
    if query.marker:
        keys = visible.with_only_columns(*(key.label(None) for key, _ in order))
        marked = ctx.tx.once(keys.where(resource.table.c.id == query.marker), **scope)
        if not marked:
            raise resource.missing(query.marker)
        statement = statement.where(_beyond(order, marked[0]))
    statement = statement.order_by(*(key.asc() if up else key.desc() for key, up in order))
    rows = ctx.tx.once(statement.limit(query.limit or None), **scope)
    return resource.load(ctx, rows[::-1] if query.reverse else rows)


def matching(column: ColumnElement[Any], declared: Field, texts: Sequence[str]) -> Clause:
    """`column` has one of these values. Text that no value could equal matches nothing."""
    kind = declared.kind.kind if isinstance(declared.kind, Nullable) else declared.kind
    values = []
    for text in texts:
        try:
            values.append(kind.parse(text))
        except ValueError:
            # Clients look a name up by trying it as an id first, so that must be no error.
            if isinstance(kind, Boolean | Integer):
                kind.check(declared.name, text)
    return or_(column.in_(values), column.is_(None)) if "" in texts else column.in_(values)


def filterable(resource: Resource[Any]) -> dict[str, Field]:
    return {f.name: f for f in resource.fields if f.where or _column(resource, f) is not None}


def sortable(resource: Resource[Any]) -> dict[str, Field]:
    return {f.name: f for f in resource.fields if _column(resource, f) is not None}


def _filter(ctx: Context, resource: Resource[Any], name: str, query: Query) -> Clause:
    texts = query.filters[name]
    if name in resource.filters:
        return resource.filters[name](ctx, texts)
    usable = filterable(resource)
    if name not in usable:
        hint = nearest(name, [*usable, *resource.filters])
        raise HTTPBadRequest(f"[{shown(name)}] is invalid attribute for filtering. {hint}")
    declared = usable[name]
    if not (declared.open_if and declared.open_if(ctx.caller, query.filters)):
        _readable(ctx, declared)
    if declared.where:
        return declared.where(ctx, texts)
    return matching(resource.table.c[declared.key], declared, texts)


def _order(ctx: Context, resource: Resource[Any], sort: Sequence[tuple[str, bool]]) -> Order:
    usable = sortable(resource)
    ascends: dict[str, bool] = {}
    for name, up in [*sort, ("id", True)]:
        if name not in usable:
            hint = nearest(name, usable)
            raise HTTPBadRequest(f"[{shown(name)}] is invalid attribute for sort_keys. {hint}")
        ascends.setdefault(_readable(ctx, usable[name]).key, up)
    columns = [(resource.table.c[key], up) for key, up in ascends.items()]
    # The databases disagree on where NULL sorts, so it counts as "" or 0.
    return [(func.coalesce(c, c.type.python_type()) if c.nullable else c, up) for c, up in columns]


def _beyond(order: Order, marker: Sequence[Any]) -> Clause:
    ties: list[Clause] = []
    ways = []
    for (key, up), raw in zip(order, marker, strict=True):
        value = literal(raw, key.type)
        ways.append(and_(*ties, key > value if up else key < value))
        ties.append(key == value)
    return or_(*ways)


def _column(resource: Resource[Any], declared: Field) -> ColumnElement[Any] | None:
    column = None if declared.get else resource.table.c.get(declared.key)
    return None if column is None or isinstance(column.type, JSON) else column


def _readable(ctx: Context, declared: Field) -> Field:
    """Filtering or sorting by a field would give its value away."""
    if not ctx.caller.is_among(declared.read):
        raise PolicyNotAuthorized(
            f"Only an admin can filter or sort by {declared.name}. Leave it out."
        )
    return declared
