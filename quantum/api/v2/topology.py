"""Segments, and how full networks are."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint
from quantum.plugin import Extension

EXTENSIONS: tuple[Extension, ...] = ()


def endpoints() -> Iterator[Endpoint]:
    yield from ()
