"""What all of a project's resources share: names, tags, timestamps and revisions."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from sqlalchemy import Table, and_, bindparam, cast, exists, func, not_, or_, true
from sqlalchemy.dialects.postgresql import JSONB

from quantum.core.access import COMPUTE, PLUGGERS, READERS, WRITERS, Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import Integer, ListOf, Text, Time, Uuid
from quantum.core.resource import Resource
from quantum.errors import HTTPBadRequest
from quantum.model.resources import Owned

W = TypeVar("W", bound=Owned)

TAG = Text(empty=False)
TAGS = ListOf(TAG, most=50)
_EDITABLE: dict[str, Any] = {"create": Who.ANYONE, "update": Who.ANYONE}


def editable(name: str, kind: Any, **options: Any) -> Field:
    """A field that the owner may set and change."""
    return Field(name, kind, **_EDITABLE, **options)


OWNED_FIELDS = (
    Field("id", Uuid()),
    editable("name", Text(), default=""),
    editable("description", Text(), default=""),
    Field("project_id", Text(empty=False), create=Who.ANYONE),
    Field("tenant_id", Text(empty=False), attr="project_id", create=Who.ANYONE),
    Field("tags", TAGS, default=(), create=Who.ANYONE),
    Field("created_at", Time()),
    Field("updated_at", Time()),
    Field("revision_number", Integer()),
)


class OwnedResource(Resource[W]):
    readers = (*READERS, COMPUTE)
    writers: ClassVar[Sequence[str]] = WRITERS

    def seen_by(self, role: str) -> Clause:
        return true() if role in PLUGGERS else self.seen_by_project()

    def seen_by_project(self) -> Clause:
        return self.table.c.project_id == bindparam("project")

    def authorize(self, ctx: Context, record: W) -> None:
        ctx.caller.require_owner(record.project_id, f"change or delete this {self.name}")


def stamped(ctx: Context, values: Values) -> Values:
    """A new resource's values, with its id, its owner and its times."""
    project_id = values.get("project_id", ctx.caller.project_id)
    if not ctx.caller.owns(project_id):
        raise HTTPBadRequest(
            "Specifying 'project_id' other than the authenticated project is for admins. "
            "Leave it out."
        )
    now = ctx.tx.now
    identity = {"id": str(uuid.uuid4()), "project_id": project_id}
    return {**values, **identity, "created_at": now, "updated_at": now}


def owned_filters(table: Table) -> Mapping[str, Callable[[Context, Sequence[str]], Clause]]:
    def tagged(ctx: Context, texts: Sequence[str]) -> list[Clause]:
        tags = TAGS.check("tags", sorted({tag for text in texts for tag in text.split(",")}))
        if ctx.tx.postgres:
            return [cast(table.c.tags, JSONB).has_key(tag) for tag in tags]
        each = func.json_each(table.c.tags).table_valued("value")
        return [exists().where(each.c.value == tag) for tag in tags]

    def changed_since(ctx: Context, texts: Sequence[str]) -> Clause:
        return table.c.updated_at >= str(Time().check("changed_since", texts[0]))

    return {
        "tags": lambda ctx, texts: and_(*tagged(ctx, texts)),
        "tags-any": lambda ctx, texts: or_(*tagged(ctx, texts)),
        "not-tags": lambda ctx, texts: not_(and_(*tagged(ctx, texts))),
        "not-tags-any": lambda ctx, texts: not_(or_(*tagged(ctx, texts))),
        "changed_since": changed_since,
    }
