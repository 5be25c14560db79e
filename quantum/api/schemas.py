"""Turns the forms of `quantum.api.about` into JSON Schema."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import NODEFAULT

from quantum.api.about import Changes, Either, Form, Maybe, New, Noted, Shown, View
from quantum.core.access import Who
from quantum.core.fields import Field, Shape
from quantum.core.kinds import Kind, Schema

_REF = "#/components/schemas/{name}"
_SUFFIXES = {Shown: "", New: "Create", Changes: "Update"}
_WHO = {
    Who.ADMIN: "an admin",
    Who.COMPUTE: "an admin or a compute service",
    Who.MODE_CHOOSER: "an admin, unless the server lets members,",
}


class Schemas:
    """Collects the named schemas that a document's forms refer to."""

    def __init__(self) -> None:
        self._named: dict[str, Schema] = {}
        self._records: list[tuple[Any, Schema]] = []

    def of(self, form: Form, *, reply: bool) -> Schema:
        """The schema of a type stays empty until `finish`."""
        match form:
            case Kind():
                return form.schema(reply)
            case Shape():
                return self._view(Shown(form), reply)
            case View():
                return self._view(form, reply)
            case Noted():
                schema = self.of(form.form, reply=reply)
                if form.note:
                    schema["description"] = form.note
                return schema
            case Either():
                return {"anyOf": [self.of(each, reply=reply) for each in form.forms]}
            case [item]:
                return {"type": "array", "items": self.of(item, reply=reply)}
            case Mapping():
                keys = {key: self.of(each, reply=reply) for key, each in form.items()}
                needed = [key for key, each in form.items() if not isinstance(each, Maybe)]
                return _object(keys, needed, reply)
        blank: Schema = {}
        self._records.append((form, blank))
        return blank

    def finish(self) -> dict[str, Schema]:
        """msgspec is given all the types at once, so that it keeps those of one name apart."""
        types = [record for record, _ in self._records]
        found, named = msgspec.json.schema_components(types, ref_template=_REF + "Record")
        for (_, blank), schema in zip(self._records, found, strict=True):
            blank.update(schema)
        records = {f"{name}Record": schema for name, schema in named.items()}
        return dict(sorted({**self._named, **records}.items()))

    def _view(self, view: View, reply: bool) -> Schema:
        if view.more:
            return self._declared(view, reply)
        name = view.shape.name.title().replace("_", "") + _SUFFIXES[type(view)]
        if name not in self._named:
            self._named[name] = self._declared(view, reply)
        return {"$ref": _REF.format(name=name)}

    def _declared(self, view: View, reply: bool) -> Schema:
        """A reply requires no field: roles see different ones, and `fields` chooses among them."""
        keys = {
            field.name: self._field(view, field)
            for field in view.shape.fields
            if _who(view, field) is not Who.NOBODY
        }
        keys |= {key: self.of(form, reply=reply) for key, form in view.more.items()}
        needed = [f.name for f in view.shape.fields if f.required and isinstance(view, New)]
        return _object(keys, needed, reply)

    def _field(self, view: View, field: Field) -> Schema:
        shown = isinstance(view, Shown)
        schema = self.of((shown and field.shows) or field.kind, reply=shown)
        if who := _WHO.get(_who(view, field)):
            schema["description"] = f"Only {who} can {'see' if shown else 'set'} it."
        if isinstance(view, New) and field.default not in (NODEFAULT, None):
            default = msgspec.json.decode(msgspec.json.encode(field.default))
            with suppress(ValueError):  # Some stand for "not given", and cannot be sent.
                field.kind.parse(default)
                schema["default"] = default
        return schema


def _who(view: View, field: Field) -> Who:
    return {Shown: field.read, New: field.create, Changes: field.update}[type(view)]


def _object(keys: Mapping[str, Schema], needed: list[str], reply: bool) -> Schema:
    """A reply stays open, so that a client made from this document survives a new field."""
    required = {"required": needed} if needed else {}
    closed = {} if reply else {"additionalProperties": False}
    return {"type": "object", "properties": keys, **required, **closed}
