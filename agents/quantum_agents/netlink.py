"""Speaks netlink, many times faster than pyroute2. A refusal or a bad message is an `OSError`."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence, sender.
ATTRIBUTE = struct.Struct("=HH")  # Length and type.
NETFILTER = 12
"""The protocol that nftables speaks."""
ACK, DUMP = 0x4, 0x300
_REQUEST, _INTERRUPTED = 0x1, 0x10
_ENDS = (2, 3)  # The types that end an answer: an error or acknowledgement, and a dump's last.
_TRIES = 10
_CODE = struct.Struct("=i")


def ask(line: socket.socket, kind: int, flags: int, body: bytes) -> list[bytes]:
    """The whole of each message in the answer. `flags` must have `ACK` or `DUMP`.

    A listing that a change interrupted may lack something, so it is never returned.
    """
    for _ in range(_TRIES):
        line.send(HEADER.pack(HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body)
        if (answer := _answer(line)) is not None:
            return answer
    raise OSError(errno.EBUSY, "Things are changing too fast to be listed")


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


def _answer(line: socket.socket) -> list[bytes] | None:
    """None if it was interrupted. Even then it is read to its end, to leave the line clear."""
    answer: list[bytes] = []
    seen = 0
    while True:
        for kind, flags, message in messages(line.recv(1 << 16)):
            seen |= flags
            if kind in _ENDS:
                _raise_if_refused(message)
                return None if seen & _INTERRUPTED else answer
            answer.append(message)


def _raise_if_refused(end: bytes) -> None:
    if code := -fields(_CODE, end, HEADER.size)[0]:
        raise OSError(code, os.strerror(code)) if 0 < code < 4096 else _malformed()


def _malformed() -> OSError:
    return OSError(errno.EBADMSG, "A netlink message is malformed")
