"""Projects. One needs no creating, so all that is known of it is where its name is used."""

from sqlalchemy import select, union

from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.kinds import Text
from quantum.db.tables.columns import metadata
from quantum.errors import PolicyNotAuthorized
from quantum.hints import shown

_IN_USE = union(
    *(select(t.c.project_id).distinct() for t in metadata.tables.values() if "project_id" in t.c)
)


def in_use(ctx: Context) -> list[str]:
    """For an admin, each that has a token or owns something. For others, their own."""
    ctx.caller.require(READERS, "list projects")
    if not ctx.caller.is_admin:
        return [ctx.caller.project_id]
    return sorted({ctx.caller.project_id, *(row[0] for row in ctx.tx.all(_IN_USE) if row[0])})


def find(ctx: Context, name: str) -> str:
    """An admin finds any name, so as to give a project its first network or its quota."""
    ctx.caller.require(READERS, "look up projects")
    if not ctx.caller.owns(name):
        raise PolicyNotAuthorized(
            f"This token is for project {shown(ctx.caller.project_id)}, not {shown(name)}. "
            "Only an admin can name another project."
        )
    return str(Text(empty=False).check("project", name))
