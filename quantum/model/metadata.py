"""A guest's request for metadata, as its host passes it on, and the answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_REQUEST_BYTES = 16 * 1024


class GuestRequest(Struct, frozen=True, kw_only=True):
    """It has no headers, so a guest can claim nothing in one."""

    port_id: str
    mac_address: str
    ip_address: str
    method: Literal["GET", "POST"] = "GET"
    path: Annotated[str, Meta(max_length=MAX_REQUEST_BYTES)]
    body: Annotated[bytes, Meta(max_length=MAX_REQUEST_BYTES)] = b""


class GuestAnswer(Struct, frozen=True):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"

    @classmethod
    def saying(cls, status: int, sentence: str) -> "GuestAnswer":
        return cls(status, f"{sentence}\n".encode())
