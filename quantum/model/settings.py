"""Typed settings, as plugins, listeners, drivers and switches declare them."""

from msgspec import Struct


class Secret(str):
    """A password. It hides from `repr`, and in a config file `#` does not start a comment in it."""

    def __repr__(self) -> str:
        return "'***'"


class Settings(Struct, frozen=True):
    """One section of a config file: subclass it with a field for each key.

    A field may be a `str`, `int`, `float`, `bool`, `Path`, `Secret` or `Literal`; a class with a
    `parse(text)` class method; `X | None`; `tuple[X, ...]`, written `a, b`; or `dict[str, X]`,
    written `key:a, other:b`. Raise `ValueError` from `parse` or `__post_init__` to refuse a value.
    """
