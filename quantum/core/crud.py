"""The verbs of every resource, with their checks of role, ownership and revision."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from quantum.core import listing, quotas
from quantum.core.context import Context
from quantum.core.fields import Values
from quantum.core.owned import TAGS, OwnedResource
from quantum.core.resource import Resource
from quantum.errors import RevisionNumberConstraintFailed
from quantum.model.quotas import KINDS

R = TypeVar("R")

MAX_BULK = 1000


def index(ctx: Context, resource: Resource[R], query: listing.Query) -> Sequence[R]:
    ctx.caller.require(resource.readers, f"list {resource.collection}")
    return listing.page(ctx, resource, query)


def show(ctx: Context, resource: Resource[R], id: str) -> R:
    ctx.caller.require(resource.readers, f"read {resource.collection}")
    return resource.find(ctx, id)


def create(ctx: Context, resource: Resource[R], bodies: Sequence[Any]) -> list[R]:
    ctx.caller.require(resource.writers, f"create {resource.collection}")
    items = [resource.check_new(ctx.caller, body) for body in bodies]
    if len(items) > 1:
        _check_bulk(ctx, resource, items)
    resource.lock(ctx, None, items)
    return resource.create_all(ctx, items)


def update(
    ctx: Context, resource: Resource[R], id: str, body: Any, revisions: Collection[int] = ()
) -> R:
    ctx.caller.require(resource.writers, f"change {resource.collection}")
    values = resource.check_changes(body)
    record = _take(ctx, resource, id, values, revisions)
    resource.authorize_changes(ctx.caller, record, values)
    return resource.update(ctx, record, values)


def delete(ctx: Context, resource: Resource[R], id: str, revisions: Collection[int] = ()) -> None:
    ctx.caller.require(resource.writers, f"delete {resource.collection}")
    resource.delete(ctx, _take(ctx, resource, id, {}, revisions))


def retag(
    ctx: Context,
    resource: OwnedResource[Any],
    id: str,
    edit: Callable[[tuple[str, ...]], Sequence[str]],
    revisions: Collection[int] = (),
) -> tuple[str, ...]:
    """Replace a resource's tags with what `edit` makes of them."""
    ctx.caller.require(resource.writers, f"tag {resource.collection}")
    record = _take(ctx, resource, id, {}, revisions)
    tags: tuple[str, ...] = TAGS.check("tags", edit(record.tags))
    resource.update(ctx, record, {"tags": tags})
    return tags


def check_revision(resource: Resource[R], record: R, revisions: Collection[int]) -> None:
    """With no `revisions`, any will do. The caller holds the record's lock."""
    current = getattr(record, "revision_number", None)
    if revisions and current not in revisions:
        raise RevisionNumberConstraintFailed(
            f"Constrained to {', '.join(map(str, revisions))}, but current revision is {current}. "
            f"Read the {resource.name} again."
        )


def _check_bulk(ctx: Context, resource: Resource[R], items: Sequence[Values]) -> None:
    """Spare the work, and the locks, of a member's bulk that would be refused in the end."""
    if resource.name in KINDS and ctx.caller.role == "member":
        quotas.require_room(ctx, ctx.caller.project_id, {resource.name: len(items)})


def _take(
    ctx: Context, resource: Resource[R], id: str, values: Values, revisions: Collection[int]
) -> R:
    """Lock a resource that the caller may change, and read it."""
    resource.lock(ctx, id, [values])
    record = resource.find(ctx, id)
    resource.authorize(ctx, record)
    check_revision(resource, record, revisions)
    return record
