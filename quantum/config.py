"""Reads INI files into typed settings.

`configparser` forgets line numbers and cannot tell a comment from a password, so this does not
use it. docs/configuration.md gives the syntax.
"""

import codecs
import math
import re
import types
import typing
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from quantum import loader
from quantum.errors import ConfigError
from quantum.hints import nearest, shown
from quantum.model import Secret, Settings

S = TypeVar("S", bound=Settings)

MAX_BYTES = 1024 * 1024

# One file may serve both programs. Each has its own sections, and those of what it loads.
_OWNERS = {
    **dict.fromkeys(["server", "metadata", "quotas", "webhooks", "keystone_authtoken"], "server"),
    **dict.fromkeys(["agent", "dhcp"], "agent"),
}
_PROGRAMS = {
    "server": (loader.PLUGINS, loader.LISTENERS),
    "agent": (loader.SWITCHES, loader.VIF_DRIVERS),
}
_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[#;].*)?")
_ASSIGNMENT = re.compile(r"([\w.-]+)\s*=(.*)")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1\s*(?:[#;].*)?""")
_COMMENT = re.compile(r"(?:^|\s)[#;].*")
_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


@dataclass
class _Value:
    line: int
    indent: int
    lines: list[str]

    def goes_on(self, indent: int, text: str) -> bool:
        """Whether a line belongs to this value. A pasted certificate need not be indented."""
        pasted = _inside_pem(self.lines) or text.startswith("-----BEGIN")
        return pasted or (indent > self.indent and not _ASSIGNMENT.fullmatch(text))


@dataclass
class _Section:
    line: int
    values: dict[str, _Value] = field(default_factory=dict)


class Config:
    """A parsed file. With no text it is empty, and every setting has its default."""

    def __init__(self, text: str = "", path: Path | None = None) -> None:
        self.path = path
        self.secrets: set[str] = set()
        """Each `Secret` that has been read so far."""
        self._sections: dict[str, _Section] = {}
        self._parse(text)

    @classmethod
    def read(cls, path: Path | str | None) -> "Config":
        if path is None:
            return cls()
        try:
            with Path(path).open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
        if len(raw) > MAX_BYTES:
            raise ConfigError(f"{path} is over 1 MiB. Is it really a config file?")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # A comment may be in any encoding. A value that does not decode is refused when read.
        return cls(raw.decode("utf-16" if wide else "utf-8-sig", "replace"), Path(path))

    def section(self, name: str, kind: type[S]) -> S:
        """The section's keys as `kind`. Refuses unknown keys and values of the wrong type."""
        found = self._sections.get(name.lower(), _Section(0))
        fields = {spec.name: spec for spec in msgspec.structs.fields(kind)}
        values = {}
        for key, value in found.values.items():
            if key not in fields:
                raise self.error(name, key, f"there is no such setting. {nearest(key, fields)}")
            try:
                values[key] = self._convert(value.lines, fields[key].type)
            except ValueError as error:
                raise self.error(name, key, _sentence(error)) from None
        for key, spec in fields.items():
            if spec.required and key not in values:
                raise self.error(name, key, f"this is required. Add `{key} = ...` under [{name}].")
        try:
            return kind(**values)
        except ValueError as error:
            # The check's own words say which key it is about.
            key = next((word for word in re.findall(r"\w+", str(error)) if word in values), "")
            raise self._error_at(
                found.values[key].line if key else found.line, f"[{name}]: {_sentence(error)}"
            ) from None

    def peek(self, section: str, key: str) -> str:
        """The text of a key that decides which others its section may have."""
        value = self._sections.get(section.lower(), _Section(0)).values.get(key)
        return _bare(value.lines[0], keep_comment=False) if value else ""

    def refuse_other_sections(self, program: str, used: Collection[str]) -> None:
        """Refuse each section that neither `program` nor the other program in this file reads."""
        allowed = {program, *(name.lower() for name in used)}
        if self._sections.keys() <= allowed:
            return
        readers = {name: {owner} for name, owner in _OWNERS.items()}
        for owner, groups in _PROGRAMS.items():
            for name in (name for group in groups for name in loader.installed(group)):
                readers.setdefault(name.lower(), set()).add(owner)
        for name, section in self._sections.items():
            if name in allowed:
                continue
            if name not in readers:
                raise self.error(name, None, f"there is no such section. {nearest(name, readers)}")
            if not section.values or (readers[name] - {program}) & self._sections.keys():
                continue
            if program not in readers[name]:
                (owner,) = readers[name]
                problem = f"only the {owner} reads this. Move it to the file that has [{owner}]."
            elif name == "keystone_authtoken":
                mend = "Set `auth = keystone` under [server], or remove the section."
                problem = f"'{name}' is not in use here. {mend}"
            elif name in _OWNERS:
                problem = f"'{name}' is not in use here. Remove the section."
            else:
                mend = f"Enable it under [{program}], or remove the section."
                problem = f"'{name}' is not in use here. {mend}"
            raise self.error(name, None, problem)

    def error(self, section: str, key: str | None, problem: str) -> ConfigError:
        """An error that points at the key's line, or failing that at the section's."""
        found = self._sections.get(section.lower(), _Section(0))
        line = found.values[key].line if key in found.values else found.line
        return self._error_at(line, f"[{section}]{f' {key}' if key else ''}: {problem}")

    def _error_at(self, line: int, problem: str) -> ConfigError:
        place = ", ".join(filter(None, [str(self.path or ""), f"line {line}" if line else ""]))
        return ConfigError(f"{place}: {problem}" if place else problem)

    def _parse(self, text: str) -> None:
        section: _Section | None = None
        value: _Value | None = None
        for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            line = raw.strip()
            indent = len(raw) - len(raw.lstrip())
            if not line or line[0] in "#;":
                continue
            if header := _HEADER.fullmatch(line):
                section = self._sections.setdefault(header[1].strip().lower(), _Section(number))
                value = None
            elif value and value.goes_on(indent, line):
                value.lines.append(line)
            elif not (assignment := _ASSIGNMENT.fullmatch(line)):
                # The line is not repeated: it may hold a password.
                raise self._error_at(number, "expected `[section]` or `key = value`.")
            elif section is None:
                raise self._error_at(number, f"put {assignment[1]} under a `[section]` line.")
            else:
                key = assignment[1].lower().replace("-", "_")
                if earlier := section.values.get(key):
                    problem = f"{key} is already set on line {earlier.line}. Keep one of the two."
                    raise self._error_at(number, problem)
                value = section.values[key] = _Value(number, indent, [assignment[2].strip()])

    def _convert(self, lines: list[str], kind: Any) -> Any:
        optional = typing.get_origin(kind) in (types.UnionType, typing.Union)
        if optional:
            (kind,) = (choice for choice in typing.get_args(kind) if choice is not type(None))
        text = "\n".join(filter(None, (_bare(line, keep_comment=kind is Secret) for line in lines)))
        if _inside_pem(lines):
            raise ValueError("the certificate has no -----END line. Paste all of it")
        if "\n" in text and typing.get_origin(kind) not in (tuple, dict) and text[:5] != "-----":
            raise ValueError("the value must be on one line. Is a `key =` missing below it?")
        if "\ufffd" in text or "\0" in text:
            raise ValueError("the value is not UTF-8 text. Save the file as UTF-8")
        if kind is Secret:
            self.secrets.add(text)
        return None if optional and not text else self._typed(text, kind)

    def _typed(self, text: str, kind: Any) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is tuple:
            return tuple(self._typed(item, arguments[0]) for item in _items(text))
        if origin is dict:
            return {key: self._typed(item, arguments[1]) for key, item in _pairs(text).items()}
        if origin is Literal:
            if text.lower() not in arguments:
                raise ValueError(f"{shown(text)} is not known. {nearest(text, arguments)}")
            return text.lower()
        if kind is bool:
            if text.lower() not in _BOOLEANS:
                raise ValueError(f"{shown(text)} is neither true nor false")
            return _BOOLEANS[text.lower()]
        if kind in (int, float):
            return _number(text, kind)
        if kind is Path:
            if not text:
                raise ValueError("give a path, or remove the line")
            try:
                path = Path(text).expanduser()
            except RuntimeError:
                raise ValueError(f"{shown(text)} names no user's home. Give a full path") from None
            return ((self.path.parent if self.path else Path()) / path).absolute()
        return getattr(kind, "parse", kind)(text)


def _inside_pem(lines: list[str]) -> bool:
    opened = lines[0].startswith("-----BEGIN") or "".join(lines[1:2]).startswith("-----BEGIN")
    return opened and not lines[-1].startswith("-----END")


def _bare(line: str, *, keep_comment: bool) -> str:
    if quoted := _QUOTED.fullmatch(line):
        return quoted[2]
    return line if keep_comment else _COMMENT.sub("", line).strip()


def _items(text: str) -> list[str]:
    return [item for part in re.split(r"[,\n]", text) if (item := part.strip().strip("\"'"))]


def _pairs(text: str) -> dict[str, str]:
    pairs = {}
    for item in _items(text):
        key, _, value = (part.strip() for part in item.partition(":"))
        if not key or not value:
            raise ValueError(f"{shown(item)} must be written name:value")
        if key in pairs:
            raise ValueError(f"{shown(key)} is given twice")
        pairs[key] = value
    return pairs


def _number(text: str, kind: type[float]) -> float:
    try:
        if math.isfinite(number := kind(text)):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{shown(text)} is not a {'whole ' if kind is int else ''}number")


def _sentence(error: Exception) -> str:
    return str(error) if str(error).endswith((".", "?")) else f"{error}."
