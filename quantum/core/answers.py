"""Remembers what a write answered, in its own transaction, so that a repeat makes nothing twice.

An answer may hold a new token. So it is sealed, with a key that only its caller can give again.
"""

import base64
import hmac
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import bindparam, delete, insert, select

from quantum.core.context import Context
from quantum.db.tables.servers import answers
from quantum.errors import AlreadyDone, IdempotencyKeyReused

T = TypeVar("T")

KEPT_SECONDS = 24 * 3600
_NONCE_BYTES = 12
_BATCH = 1000
# What comes back from JSON as it went in, or near enough.
_PLAIN = (dict, list, tuple, str, int, float, bool, type(None))

_FIND = select(answers.c.sealed).where(answers.c.id == bindparam("id"))
_INSERT = insert(answers)
_FORGET = delete(answers).where(
    answers.c.id.in_(select(answers.c.id).where(answers.c.at < bindparam("before")).limit(_BATCH))
)


class Ticket(NamedTuple):
    token: str
    key: str
    request: bytes
    """What tells this request from another that has the same key by mistake."""

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.token.encode(), f"{purpose} {self.key}".encode(), "sha256")


def once(ticket: Ticket, work: Callable[[Context], T], ctx: Context) -> T:
    """A repeat that comes while the first is still running waits for it."""
    id, cipher = ticket.derive("id").hex(), AESGCM(ticket.derive("seal"))
    ctx.tx.lock(f"answer:{id}")
    if sealed := ctx.tx.scalar(_FIND, id=id):
        return cast(T, _opened(base64.b64decode(sealed), cipher, ticket))
    result, nonce = work(ctx), os.urandom(_NONCE_BYTES)
    text = msgspec.json.encode(result) if type(result) in _PLAIN else b""
    sealed = base64.b64encode(nonce + cipher.encrypt(nonce, text, ticket.request)).decode()
    ctx.tx.run(_INSERT, id=id, at=ctx.tx.seconds, sealed=sealed)
    return result


def forget_some(ctx: Context) -> bool:
    """Whether there may be more to forget."""
    return ctx.tx.run(_FORGET, before=ctx.tx.seconds - KEPT_SECONDS).rowcount == _BATCH


def _opened(sealed: bytes, cipher: AESGCM, ticket: Ticket) -> object:
    try:
        text = cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], ticket.request)
    except InvalidTag:
        raise IdempotencyKeyReused(
            "This Idempotency-Key was used for a different request. Give each its own."
        ) from None
    if not text:
        raise AlreadyDone("This request has been carried out already. Read what it changed.")
    return msgspec.json.decode(text)
