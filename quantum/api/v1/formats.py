"""JSON and XML, as v1 writes them."""

import re
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import msgspec

from quantum.api.exchange import Encoded, Exchange
from quantum.errors import BadRequest
from quantum.hints import shown

JSON, XML = "application/json", "application/xml"
MAX_BODY_BYTES = 16384  # A body holds one name or one id.

_ATTRIBUTES = {"id", "name", "state", "op-status", "code"}
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Unreadable(BadRequest):
    """The body is missing, or is not in its format."""


def chosen(exchange: Exchange) -> str:
    """The one format of both the request and its reply."""
    headers = exchange.request.headers
    for hint in (exchange.path.get("format"), headers.get("Content-Type"), headers.get("Accept")):
        if found := re.search(r"(?:^|(?:application|text)/)(json|xml)\b", (hint or "").lower()):
            return f"application/{found[1]}"
    return JSON


def decode(raw: bytes, media: str) -> Any:
    """None for an empty body."""
    if len(raw) > MAX_BODY_BYTES:
        raise Unreadable("The body is over 16 KiB. Send only the fields that v1 has.")
    if not raw.strip():
        return None
    try:
        if media == XML:
            return _XmlReader().read(raw)
        return msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, expat.ExpatError, LookupError, ValueError, RecursionError) as why:
        raise Unreadable(
            f"Unable to read the body as {media}: {str(why)[:200]}. Correct it, or its format."
        ) from None


def encode(body: dict[str, Any], media: str, version: str) -> Encoded:
    if media == JSON:
        return Encoded(media, msgspec.json.encode(body))
    ((name, value),) = body.items()
    root = _element(name.replace(" ", ""), value)
    root.set("xmlns", f"http://openstack.org/quantum/api/{version}")
    # With no whitespace: clients of the time take every child node for an item.
    text = ElementTree.tostring(root, encoding="unicode")
    return Encoded(media, _NOT_XML.sub("\ufffd", text).encode())


def _element(name: str, value: Any) -> ElementTree.Element:
    element = ElementTree.Element(name)
    if isinstance(value, list):
        element.extend([_element(name.removesuffix("s"), item) for item in value])
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key in _ATTRIBUTES:
                element.set(key, str(inner))
            else:
                element.append(_element(key, inner))
    else:
        element.text = value
    return element


class _XmlReader:
    """Reads one element, whose fields are its attributes and its children.

    Entities and outside files can be named only in a DOCTYPE, and reading stops where one begins.
    """

    def __init__(self) -> None:
        self._open: list[str] = []
        self._fields: dict[str, str] = {}
        self._body: dict[str, Any] = {}

    def read(self, raw: bytes) -> dict[str, Any]:
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = lambda name: self._open.pop()
        parser.CharacterDataHandler = self._text
        parser.Parse(raw, True)
        return self._body

    def _doctype(self, *declared: object) -> None:
        raise ValueError("a DOCTYPE is not allowed")

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(" ")[2]
        if not self._open:
            self._fields.update(attributes)
            self._body[name] = self._fields
        elif len(self._open) > 1 or attributes:
            raise ValueError(f"{shown([*self._open, name][1])} must hold only text")
        elif name in self._fields:
            raise ValueError(f"{shown(name)} is given twice")
        else:
            self._fields[name] = ""
        self._open.append(name)

    def _text(self, text: str) -> None:
        if len(self._open) > 1:
            self._fields[self._open[1]] += text
        elif text.strip():
            raise ValueError(f"the text {shown(text)} is in no field")
