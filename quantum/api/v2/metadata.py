"""What agents ask on behalf of guests, and injected network config."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint
from quantum.plugin import Extension

EXTENSIONS: tuple[Extension, ...] = ()


def endpoints() -> Iterator[Endpoint]:
    yield from ()
