"""As little of an HTTP client as will do, so that one process can be a thousand agents."""

import asyncio
import re
import time
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from benchmarks.measuring import BenchError
from quantum.model.hoststate import PROTOCOL, PROTOCOL_HEADER

T = TypeVar("T")

_IDLE_SECONDS = 40  # Well before the server would close it, perhaps just as it is used.
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)


class Refused(BenchError):
    """The server's answer was an error."""


class Busy(Refused):
    """It was a 503."""


class Wire:
    """One connection, which is made when it is first needed and kept."""

    def __init__(self, url: str, token: str) -> None:
        self._address = urlsplit(url)
        self._headers = (
            f"Host: {self._address.netloc}\r\nX-Auth-Token: {token}\r\n"
            f"{PROTOCOL_HEADER}: {PROTOCOL}\r\nContent-Type: application/json\r\n"
        )
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._used_at = 0.0

    async def json(self, method: str, path: str, body: object = None) -> Any:
        return await self.ask(method, path, body, object)

    async def ask(self, method: str, path: str, body: object, reply: type[T]) -> T:
        if self._streams is None or time.monotonic() - self._used_at > _IDLE_SECONDS:
            self.close()
            address = self._address
            self._streams = await asyncio.open_connection(address.hostname, address.port)
        reader, writer = self._streams
        self._used_at = time.monotonic()
        sent = b"" if body is None else msgspec.json.encode(body)
        start = f"{method} /v2.0{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(sent)}"
        try:
            writer.write(f"{start}\r\n\r\n".encode() + sent)
            head = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(head)
            raw = await reader.readexactly(int(length[1])) if length else b"null"
        except (OSError, EOFError) as error:
            raise BenchError(f"{method} {path} got no answer: {error!r}") from None
        except asyncio.CancelledError:
            self.close()
            raise
        if (status := int(head[9:12])) >= 300:
            raise (Busy if status == 503 else Refused)(
                f"{method} {path} gave {status}: {raw[:300]!r}"
            )
        return msgspec.json.decode(raw, type=reply)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None
