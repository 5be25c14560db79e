"""How a route describes itself, for the OpenAPI document.

A *form* says what some JSON looks like. It is one of:

- a `Kind`, such as `Uuid()`;
- a type that msgspec knows: a record, `str`, `list[Record]`, `Literal["a"] | None`;
- `Shown(NETWORKS)`, `New(NETWORKS)` or `Changes(NETWORKS)`, for a declared resource, which alone
  stands for the first;
- `{"key": form}`, an object that has each key, unless that is `Maybe(form)`;
- `[form]`, a list; or `Either(form, form)`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from quantum.core.fields import Shape

Form = Any


@dataclass(frozen=True)
class Noted:
    """A form, and a sentence about it."""

    form: Form
    note: str = ""


class Maybe(Noted):
    """A key that may be absent."""


class Either:
    def __init__(self, *forms: Form) -> None:
        self.forms = forms


@dataclass(frozen=True)
class View:
    shape: Shape[Any]
    more: Mapping[str, Form] = field(default_factory=dict)
    """Keys that this route has beyond the declared fields."""


class Shown(View):
    """A resource in a reply."""


class New(View):
    """A resource in a request that makes it."""


class Changes(View):
    """A resource in a request that changes it."""


@dataclass(frozen=True)
class About:
    summary: str
    _: KW_ONLY
    body: Form = None
    reply: Form = None
    status: int | Sequence[int] | None = None
    """Of success. By default it is 204 with no reply, else 201 for a POST, else 200."""
    query: Mapping[str, Form] = field(default_factory=dict)
    """Each is optional. A list's form means that it may be repeated."""
    headers: Mapping[str, Form] = field(default_factory=dict)
    """Optional ones of its own, in the request."""
    roles: Sequence[str] = ()
    """Who may call it, if not every role."""
    public: bool = False
    """It needs no token."""
    conditional: bool = False
    """It heeds If-Match."""
    errors: Sequence[int] = ()
    """Statuses beyond those that follow from the method, the path and the rest of this."""
