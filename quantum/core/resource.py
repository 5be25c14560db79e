"""A kind of stored thing that the API lists, shows and changes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from sqlalchemy import Select, Table, bindparam, select, true

from quantum.core.access import ADMINS, EACH_ROLE, Caller
from quantum.core.context import Context
from quantum.core.fields import Clause, Shape, Values
from quantum.db.transaction import AnyRow, Rows
from quantum.errors import NotFound

R = TypeVar("R")


class Resource(Shape[R], ABC):
    table: ClassVar[Table]
    not_found: ClassVar[type[NotFound]]
    verbs: ClassVar[Collection[str]] = ("create", "update", "delete")
    readers: ClassVar[Sequence[str]] = ADMINS
    writers: ClassVar[Sequence[str]] = ADMINS
    filters: ClassVar[Mapping[str, Callable[[Context, Sequence[str]], Clause]]] = {}
    """Query parameters that are not fields."""

    @abstractmethod
    def load(self, ctx: Context, rows: Rows) -> Sequence[R]: ...

    def seen_by(self, role: str) -> Clause:
        """The rows that a reader with this role sees, given the parameters of `Caller.scope`."""
        return true()

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        """Take the locks for writing `items` to a stored resource, or with no id to new ones."""
        if id:
            ctx.tx.lock(f"{self.name}:{id}")

    def authorize(self, ctx: Context, record: R) -> None:
        """Refuse a change by a caller who has the role for it, but not the right."""
        return

    def create(self, ctx: Context, values: Values) -> R:
        raise TypeError(f"{self.collection} cannot be created")

    def create_all(self, ctx: Context, items: Sequence[Values]) -> list[R]:
        return [self.create(ctx, values) for values in items]

    def update(self, ctx: Context, record: R, values: Values) -> R:
        raise TypeError(f"{self.collection} cannot be changed")

    def delete(self, ctx: Context, record: R) -> None:
        raise TypeError(f"{self.collection} cannot be deleted")

    def visible(self, caller: Caller) -> Select[*tuple[Any, ...]]:
        return select(self.table).where(self.seen_by(caller.role))

    def find(self, ctx: Context, id: str) -> R:
        return self.load(ctx, [self.find_row(ctx, id)])[0]

    def find_row(self, ctx: Context, id: str) -> AnyRow:
        """What the caller may not see is not found, just as what does not exist."""
        row = ctx.tx.first(self._by_id[ctx.caller.role], id=id, **ctx.caller.scope)
        if row is None:
            raise self.missing(id)
        return row

    def missing(self, id: str) -> NotFound:
        return self.not_found(
            f"{self.name.replace('_', ' ').capitalize()} {id[:80]} could not be found. "
            f"List the {self.collection} to see their ids."
        )

    @cached_property
    def _by_id(self) -> dict[str, Select[*tuple[Any, ...]]]:
        named = self.table.c.id == bindparam("id")
        return {caller.role: self.visible(caller).where(named) for caller in EACH_ROLE}
