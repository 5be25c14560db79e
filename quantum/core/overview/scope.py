"""Whose things a request is about."""

from typing import NamedTuple

from sqlalchemy import Table, true

from quantum.core import projects
from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.fields import Clause


class Scope(NamedTuple):
    project_id: str | None
    """None is every project."""

    def has(self, table: Table) -> Clause:
        return true() if self.project_id is None else table.c.project_id == self.project_id


def choose(ctx: Context, project_id: str | None) -> Scope:
    ctx.caller.require(READERS, "see the status")
    if project_id is not None:
        return Scope(projects.find(ctx, project_id))
    return Scope(None if ctx.caller.is_admin else ctx.caller.project_id)
