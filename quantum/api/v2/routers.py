"""Routers and floating IPs, beyond the usual verbs."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint
from quantum.plugin import Extension

EXTENSIONS: tuple[Extension, ...] = ()


def endpoints() -> Iterator[Endpoint]:
    yield from ()
