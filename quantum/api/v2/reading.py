"""Reads what v2.0's requests have in common: the body's wrapper, parameters and If-Match."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from quantum.api.about import Noted
from quantum.api.exchange import Exchange
from quantum.core import crud
from quantum.core.resource import Resource
from quantum.errors import HTTPBadRequest
from quantum.hints import nearest, shown


def unwrap(body: object, key: str) -> Any:
    if not isinstance(body, dict) or key not in body:
        raise HTTPBadRequest(f"Unable to find '{key}' in request body. Send {{\"{key}\": ...}}.")
    if stray := [other for other in body if other != key]:
        raise HTTPBadRequest(f"{shown(stray[0])} is outside '{key}'. Move it inside, or remove it.")
    return body[key]


def unwrap_each(body: object, resource: Resource[Any]) -> tuple[list[Any], bool]:
    """What a POST asks for, and whether it is a bulk."""
    if not isinstance(body, dict) or resource.collection not in body:
        return [unwrap(body, resource.name)], False
    items = unwrap(body, resource.collection)
    if not isinstance(items, list) or not 0 < len(items) <= crud.MAX_BULK:
        raise HTTPBadRequest(
            f"'{resource.collection}' must be a list of 1 to {crud.MAX_BULK} items. "
            "Send more in several requests."
        )
    # Neutron also takes each item wrapped in its singular name.
    key = resource.name
    return [i[key] if isinstance(i, dict) and [*i] == [key] else i for i in items], True


def fields(exchange: Exchange) -> set[str]:
    """Unknown names are ignored, as in Neutron: clients ask for every extension's."""
    return {name for name in exchange.query.get("fields", ()) if name}


def refuse_other_parameters(exchange: Exchange, known: Collection[str]) -> None:
    for name in exchange.query:
        if name not in known:
            raise HTTPBadRequest(f"{shown(name)} is not a parameter here. {nearest(name, known)}")


def parameters(exchange: Exchange, forms: Mapping[str, Noted]) -> dict[str, Any]:
    """Those that are given, each just once. Every form is of a `Kind`, which checks its value."""
    refuse_other_parameters(exchange, forms)
    given = {}
    for name, texts in exchange.query.items():
        if len(texts) > 1:
            raise HTTPBadRequest(f"{name} is given {len(texts)} times. Give it once.")
        given[name] = forms[name].form.check(name, texts[0])
    return given


def revisions(exchange: Exchange) -> list[int]:
    """The revisions that If-Match allows. With none, any will do."""
    header = exchange.request.headers.get("If-Match", "*").strip()
    if header == "*":
        return []
    parts = [re.fullmatch(r'\s*"?revision_number=(\d{1,18})"?\s*', p) for p in header.split(",")]
    if not all(parts):
        raise HTTPBadRequest(f"If-Match is {shown(header)}. Write it like revision_number=3.")
    return [int(part[1]) for part in parts if part]
