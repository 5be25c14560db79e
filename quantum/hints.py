"""Pieces of error messages and log lines: quoting a user's words, and guessing what was meant."""

import difflib
import reprlib
from collections.abc import Iterable

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlevel = 3


def shown(value: object) -> str:
    """A user's value, quoted, on one line, and cut short if it is long."""
    return _short.repr(value)


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name most like `name`, or else all of them."""
    names = sorted(valid)
    if close := difflib.get_close_matches(name[:100].lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def lead(*request_ids: str) -> str:
    """What a line of the log starts with, if requests led to it."""
    return "".join(f"{id} " for id in request_ids if id)


def one_line(text: str) -> str:
    """An outsider's words, fit to store, to log and to print on a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()
