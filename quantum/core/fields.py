"""Declares a resource's fields once. Validation, permissions, views and filters follow from it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import NODEFAULT
from sqlalchemy import ColumnElement, false, true

from quantum.core.access import EACH_ROLE, Caller, Who
from quantum.core.context import Context
from quantum.core.kinds import Kind
from quantum.errors import HTTPBadRequest, PolicyNotAuthorized
from quantum.hints import nearest, shown

R = TypeVar("R")
Values = dict[str, Any]
"""Checked input, keyed by each field's `attr`."""
Clause = ColumnElement[bool]


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    _: KW_ONLY
    attr: str = ""
    """Its name in the record and the table, if not `name`. A plain column can filter and sort."""
    default: Any = NODEFAULT
    required: bool = False
    read: Who = Who.ANYONE
    create: Who = Who.NOBODY
    update: Who = Who.NOBODY
    get: Callable[[Any], Any] | None = None
    """Computes its value from the record."""
    shows: Any = None
    """What a reply holds, if that is not of its `kind`: a form, as in quantum.api.about."""
    where: Callable[[Context, Sequence[str]], Clause] | None = None
    """Filters by it, given the query's texts."""
    open_if: Callable[[Caller, Mapping[str, Sequence[str]]], bool] | None = None
    """Given all of a query's filters, whether one who cannot read the field may filter by it."""

    @cached_property
    def key(self) -> str:
        return self.attr or self.name

    @cached_property
    def value_in(self) -> Callable[[Any], Any]:
        return self.get or attrgetter(self.key)


def constant(name: str, kind: Kind, value: str | None) -> Field:
    """A field that Neutron's clients expect, and that has the same value on every resource."""

    def where(ctx: Context, texts: Sequence[str]) -> Clause:
        return true() if (value or "") in texts else false()

    return Field(name, kind, get=lambda record: value, where=where)


class _Viewer:
    """Reads all of a record's stored fields in one call, as a long listing is mostly this."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self._names = [field.name for field in fields]
        self._computed = [(field.name, field.get) for field in fields if field.get]
        # `__class__` keeps a computed field's place. With two more, it is always a tuple.
        keys = ["__class__" if field.get else field.key for field in fields]
        self._stored = attrgetter(*keys, "__class__", "__class__")

    def __call__(self, records: Sequence[Any]) -> list[Values]:
        views = [dict(zip(self._names, self._stored(record), strict=False)) for record in records]
        for name, get in self._computed:
            for view, record in zip(views, records, strict=True):
                view[name] = get(record)
        return views


class Shape(Generic[R]):
    name: ClassVar[str]
    fields: ClassVar[Sequence[Field]]

    @cached_property
    def collection(self) -> str:
        return f"{self.name}s"

    @cached_property
    def by_name(self) -> Mapping[str, Field]:
        return {field.name: field for field in self.fields}

    def view(
        self, caller: Caller, records: Sequence[R], only: Collection[str] = ()
    ) -> list[Values]:
        """Records as the API shows them to this caller."""
        viewer = self._viewers[caller.role, caller.chooses_modes]
        return (_Viewer([f for f in viewer.fields if f.name in only]) if only else viewer)(records)

    def check_new(self, caller: Caller, body: Any) -> Values:
        values = dict(self._defaults)
        given: Values = {}
        for field, value in self._check(body, "create"):
            if not caller.is_among(field.create) and value != field.default:
                raise self._admins_only(field)
            if given.setdefault(field.key, value) != value:
                raise HTTPBadRequest(f"'{field.key}' and '{field.name}' do not match. Give one.")
        for field in self.fields:
            if field.required and field.key not in given:
                raise HTTPBadRequest(
                    f"Failed to parse request. Required attribute '{field.name}' not specified. "
                    f"Add it to the {self.name}."
                )
        return values | given

    def check_changes(self, body: Any) -> Values:
        return {field.key: value for field, value in self._check(body, "update")}

    def authorize_changes(self, caller: Caller, record: R, values: Values) -> None:
        """Anyone may send back a value that they were shown."""
        for field in self.fields:
            if (
                field.key in values
                and field.update is not Who.NOBODY
                and not caller.is_among(field.update)
            ):
                shown_to_caller = caller.is_among(field.read)
                if not shown_to_caller or values[field.key] != field.value_in(record):
                    raise self._admins_only(field)

    def _check(self, body: Any, verb: str) -> list[tuple[Field, Any]]:
        if not isinstance(body, Mapping):
            raise HTTPBadRequest(f"A {self.name} must be a JSON object, not {shown(body)}.")
        if unknown := [name for name in body if name not in self.by_name]:
            settable = [f.name for f in self.fields if getattr(f, verb) is not Who.NOBODY]
            names = shown(", ".join(unknown[:10]))
            raise HTTPBadRequest(
                f"Unrecognized attribute(s) {names}. {nearest(unknown[0], settable)}"
            )
        fields = [self.by_name[name] for name in body]
        for field in fields:
            if getattr(field, verb) is Who.NOBODY:
                raise HTTPBadRequest(
                    f"Cannot update read-only attribute {field.name}. Leave it out."
                    if verb == "update"
                    else f"Attribute '{field.name}' not allowed in POST. Leave it out."
                )
        return [(field, field.kind.check(field.name, body[field.name])) for field in fields]

    def _admins_only(self, field: Field) -> PolicyNotAuthorized:
        return PolicyNotAuthorized(
            f"Only an admin can set a {self.name}'s {field.name}. Leave it out, or ask an admin."
        )

    @cached_property
    def _defaults(self) -> Values:
        return {field.key: field.default for field in self.fields if field.default is not NODEFAULT}

    @cached_property
    def _viewers(self) -> dict[tuple[str, bool], _Viewer]:
        callers = (Caller(c.role, chooses_modes=may) for c in EACH_ROLE for may in (False, True))
        return {
            (c.role, c.chooses_modes): _Viewer([f for f in self.fields if c.is_among(f.read)])
            for c in callers
        }
