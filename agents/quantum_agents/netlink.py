"""Takes netlink's messages apart, many times faster than pyroute2. A bad one is an `OSError`."""

import errno
import os
import struct
from collections.abc import Iterator
from typing import Any

HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence, sender.
ATTRIBUTE = struct.Struct("=HH")  # Length and type.
ENDS = (2, 3)
"""The types of the message that ends an answer: an error or acknowledgement, and a dump's last."""
_CODE = struct.Struct("=i")


def fields(layout: struct.Struct, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    try:
        return layout.unpack_from(data, offset)
    except struct.error:
        raise _malformed() from None


def records(head: struct.Struct, data: bytes) -> Iterator[tuple[tuple[Any, ...], bytes]]:
    """Each one's head, which begins with its length, and the whole of it."""
    offset = 0
    while offset < len(data):
        found = fields(head, data, offset)
        if not head.size <= (length := found[0]) <= len(data) - offset:
            raise _malformed()
        yield found, data[offset : offset + length]
        offset += (length + 3) & ~3


def messages(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each one's type and flags, and the whole of it."""
    return ((head[1], head[2], message) for head, message in records(HEADER, data))


def attributes(data: bytes, mask: int = 0x3FFF) -> dict[int, bytes]:
    """By type, less its flags. Audits read very many, so this does without `records`."""
    found, offset, end = {}, 0, len(data)
    while offset < end:
        if end - offset < 4:
            raise _malformed()
        length, kind = ATTRIBUTE.unpack_from(data, offset)
        if not 4 <= length <= end - offset:
            raise _malformed()
        found[kind & mask] = data[offset + 4 : offset + length]
        offset += (length + 3) & ~3
    return found


def raise_if_refused(end: bytes) -> None:
    if code := -fields(_CODE, end, HEADER.size)[0]:
        raise OSError(code, os.strerror(code)) if 0 < code < 4096 else _malformed()


def _malformed() -> OSError:
    return OSError(errno.EBADMSG, "A netlink message is malformed")
