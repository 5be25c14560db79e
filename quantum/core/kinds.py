"""The types of API fields. Each checks a JSON value and gives its canonical form."""

import ipaddress
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar

import msgspec

from quantum.errors import ApiError, HTTPBadRequest, InvalidInput
from quantum.hints import nearest, shown

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_MAC = re.compile(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}", re.IGNORECASE | re.ASCII)

Schema = dict[str, Any]


class Kind(ABC):
    converts: ClassVar[bool] = False
    """Neutron answers a failed conversion with InvalidInput, and other faults with a plain 400."""

    @abstractmethod
    def parse(self, value: Any) -> Any:
        """The canonical value, or a ValueError whose text gives the reason and the mend."""

    def schema(self, reply: bool) -> Schema:
        """The JSON Schema of its canonical values: in a reply, or with its limits in a request."""
        return {}

    def check(self, field: str, value: Any) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            raise self.refusal(field, str(error).removesuffix(".")) from None

    def refusal(self, field: str, reason: str) -> ApiError:
        stop = "" if reason.endswith("?") else "."
        if self.converts:
            return InvalidInput(f"Invalid input for operation: {field}: {reason}{stop}")
        return HTTPBadRequest(f"Invalid input for {field}. Reason: {reason}{stop}")


def or_null(schema: Schema) -> Schema:
    if not isinstance(schema.get("type"), str):
        return {"anyOf": [schema, {"type": "null"}]}
    choices = {"enum": [*schema["enum"], None]} if "enum" in schema else {}
    return {**schema, "type": [schema["type"], "null"], **choices}


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not a valid string. Give text, in quotes")
    if "\0" in value:
        raise ValueError("it holds a NUL character. Remove that")
    return value


@dataclass(frozen=True)
class Text(Kind):
    longest: int = 255
    empty: bool = True

    def schema(self, reply: bool) -> Schema:
        limits = {"maxLength": self.longest} | ({} if self.empty else {"minLength": 1})
        return {"type": "string", **({} if reply else limits)}

    def parse(self, value: Any) -> str:
        text = _string(value)
        if len(text) > self.longest:
            raise ValueError(f"{shown(text)} exceeds maximum length of {self.longest}. Shorten it")
        if not self.empty and not text.strip():
            raise ValueError("it is empty. Give some text")
        return text


class Word(Kind):
    """A name that is safe in a URL, a config file and a command."""

    _PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}")

    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "pattern": f"^{self._PATTERN.pattern}$"}

    def parse(self, value: Any) -> str:
        if not self._PATTERN.fullmatch(_string(value)):
            raise ValueError(
                f"{shown(value)} is not a valid name. Use up to 255 letters, digits, '.', '-' and "
                "'_', starting with a letter or digit"
            )
        return str(value)


class Boolean(Kind):
    converts = True
    _WORDS: ClassVar = {"true": True, "1": True, "false": False, "0": False}

    def schema(self, reply: bool) -> Schema:
        return {"type": "boolean"}

    def parse(self, value: Any) -> bool:
        if isinstance(value, str | int) and (word := str(value).lower()) in self._WORDS:
            return self._WORDS[word]
        raise ValueError(f"{shown(value)} cannot be converted to boolean. Use true or false")


@dataclass(frozen=True)
class Integer(Kind):
    low: int = 0
    high: int = 2**31 - 1
    converts = True

    def schema(self, reply: bool) -> Schema:
        return {"type": "integer", **({} if reply else {"minimum": self.low, "maximum": self.high})}

    def parse(self, value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}", value):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int):
            raise ValueError(f"{shown(value)} is not an integer. Give a whole number")
        if not self.low <= value <= self.high:
            raise ValueError(f"{shown(value)} is out of range ({self.low} through {self.high})")
        return value


class Seconds(Kind):
    """How long a request may wait."""

    MOST = 600

    def schema(self, reply: bool) -> Schema:
        return {"type": "number", "minimum": 0, "maximum": self.MOST}

    def parse(self, value: Any) -> float:
        try:
            if not isinstance(value, bool) and 0 <= float(value) <= self.MOST:
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"{shown(value)} will not do. Give seconds, from 0 to {self.MOST}")


@dataclass(frozen=True)
class Choice(Kind):
    choices: Collection[str | int]

    def schema(self, reply: bool) -> Schema:
        words = all(isinstance(choice, str) for choice in self.choices)
        return {"type": "string" if words else "integer", "enum": sorted(self.choices)}

    def parse(self, value: Any) -> str | int:
        by_text = {str(choice): choice for choice in self.choices}
        if isinstance(value, str | int) and str(value) in by_text:
            return by_text[str(value)]
        raise ValueError(f"{shown(value)} is not supported. Use one of: {', '.join(by_text)}")


class Uuid(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "format": "uuid"}

    def parse(self, value: Any) -> str:
        if not isinstance(value, str) or not _UUID.fullmatch(value):
            raise ValueError(f"{shown(value)} is not a valid UUID. Give the id, not the name")
        return str(uuid.UUID(value))


class Ip(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "format": "ip-address", "examples": ["10.0.0.5"]}

    def parse(self, value: Any) -> str:
        try:
            if isinstance(value, str) and len(value) < 64 and "%" not in value:
                return str(ipaddress.ip_address(value))
        except ValueError:
            pass
        raise ValueError(f"{shown(value)} is not a valid IP address. Write it like 10.0.0.5")


class Cidr(Kind):
    """Host bits are dropped, as in Neutron."""

    converts = True

    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "format": "cidr", "examples": ["10.0.0.0/24"]}

    def parse(self, value: Any) -> str:
        try:
            if isinstance(value, str) and len(value) < 64 and "/" in value and "%" not in value:
                return str(ipaddress.ip_network(value, strict=False))
        except ValueError:
            pass
        raise ValueError(f"{shown(value)} is not in a CIDR format. Write it like 10.0.0.0/24")


class Mac(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "pattern": "^[0-9A-Fa-f][02468ACEace]([:-][0-9A-Fa-f]{2}){5}$"}

    def parse(self, value: Any) -> str:
        if not isinstance(value, str) or not _MAC.fullmatch(value):
            raise ValueError(
                f"{shown(value)} is not a valid MAC address. Write it like fa:16:3e:01:02:03"
            )
        mac = value.lower().replace("-", ":")
        if int(mac[:2], 16) & 1 or mac == "00:00:00:00:00:00":
            raise ValueError(f"{mac} is not a unicast MAC address. Make its first byte even")
        return mac


class Time(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "format": "date-time"}

    def parse(self, value: Any) -> str:
        try:
            moment = datetime.fromisoformat(_string(value))
            moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
        except (ValueError, OverflowError):
            example = "2030-01-02T03:04:05Z"
            raise ValueError(f"{shown(value)} is not a time. Write it like {example}") from None
        return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Dictionary(Kind):
    """Any JSON object of a limited size."""

    largest: int = 4095

    def schema(self, reply: bool) -> Schema:
        return {"type": "object"}

    def parse(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"{shown(value)} is not a dictionary. Give a JSON object")
        if len(msgspec.json.encode(value)) > self.largest:
            raise ValueError(f"it is over {self.largest} bytes as JSON. Shorten it")
        return value


@dataclass(frozen=True)
class Nullable(Kind):
    kind: Kind
    meaning: Any = None
    """What null stands for."""

    def schema(self, reply: bool) -> Schema:
        schema = self.kind.schema(reply)
        return schema if reply and self.meaning is not None else or_null(schema)

    def parse(self, value: Any) -> Any:
        return self.meaning if value is None else self.kind.parse(value)

    def refusal(self, field: str, reason: str) -> ApiError:
        return self.kind.refusal(field, reason)


@dataclass(frozen=True)
class ListOf(Kind):
    item: Kind
    most: int
    repeats: bool = False

    def schema(self, reply: bool) -> Schema:
        limits = {"maxItems": self.most} | ({} if self.repeats else {"uniqueItems": True})
        return {"type": "array", "items": self.item.schema(reply), **({} if reply else limits)}

    def parse(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise ValueError(f"{shown(value)} is not a list. Put the items in [ ]")
        if len(value) > self.most:
            raise ValueError(f"it has {len(value)} items. Give at most {self.most}")
        items = tuple(map(self.item.parse, value))
        if not self.repeats and len(set(items)) < len(items):
            twice = next(
                raw for raw, item in zip(value, items, strict=True) if items.count(item) > 1
            )
            raise ValueError(f"{shown(twice)} is a duplicate. Give it once")
        return items


@dataclass(frozen=True)
class Object(Kind):
    """A JSON object with known keys, passed as keywords to `build`."""

    build: Callable[..., Any]
    keys: Mapping[str, Kind]
    all_required: bool = True

    def schema(self, reply: bool) -> Schema:
        keys = {key: kind.schema(reply) for key, kind in self.keys.items()}
        needed = {"required": list(keys)} if self.all_required else {"minProperties": 1}
        closed = {} if reply else {"additionalProperties": False}
        return {"type": "object", "properties": keys, **needed, **closed}

    def parse(self, value: Any) -> Any:
        needed = (" and " if self.all_required else " or ").join(self.keys)
        if not isinstance(value, dict):
            raise ValueError(f"{shown(value)} is not a dictionary. Give an object with {needed}")
        for key in value:
            if key not in self.keys:
                raise ValueError(f"{shown(key)} is not a known key. {nearest(key, self.keys)}")
        if not value or (self.all_required and len(value) < len(self.keys)):
            raise ValueError(f"{shown(value)} is incomplete. Give {needed}")
        return self.build(**{key: self.keys[key].parse(item) for key, item in value.items()})
