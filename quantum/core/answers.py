"""Remembers what a write answered, in its own transaction, so that a repeat makes nothing twice.

An answer may hold a new token. So it is sealed, with a key that only its caller can give again.
"""

import base64
import hashlib
import hmac
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import bindparam, delete, insert, select

from quantum.core.context import Context
from quantum.db.tables.servers import answers
from quantum.errors import SERVER_TROUBLE, AlreadyDone, ApiError, IdempotencyKeyReused

T = TypeVar("T")

KEPT_SECONDS = 24 * 3600
KEPT_REFUSALS = 1000
"""For each role in a project, or on a set of hosts. No quota bounds them, as they make nothing."""
_NONCE_BYTES = 12
_BATCH = 1000
# What comes back from JSON as it went in, or near enough.
_PLAIN = (dict, list, tuple, str, int, float, bool, type(None))

_FIND = select(answers.c.sealed).where(answers.c.id == bindparam("id"))
_INSERT = insert(answers)
_FORGET = delete(answers).where(
    answers.c.id.in_(select(answers.c.id).where(answers.c.at < bindparam("before")).limit(_BATCH))
)
_REFUSALS = select(answers.c.id).where(answers.c.refused == bindparam("who"))
_TRIM = delete(answers).where(
    answers.c.id.in_(_REFUSALS.order_by(answers.c.at.desc()).offset(bindparam("kept")))
)


class Ticket(NamedTuple):
    token: str
    key: str
    request: bytes
    """What tells this request from another that has the same key by mistake."""

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.token.encode(), f"{purpose} {self.key}".encode(), "sha256")


class _Answer(msgspec.Struct, omit_defaults=True):
    result: Any = None
    refusal: tuple[int, str, str] | None = None


Write = Callable[[Callable[[Context], _Answer]], _Answer]


def once(ticket: Ticket, work: Callable[[Context], T], write: Write) -> T:
    """Have `write` run `work`, unless it has been. A repeat waits for one that is still running."""
    try:
        answer = write(partial(_settle, ticket, lambda ctx: _Answer(work(ctx))))
    except ApiError as error:
        if type(error) in (*SERVER_TROUBLE, IdempotencyKeyReused):
            raise
        # Or a server that gets to it late could make what the caller was told had failed.
        refused = _Answer(refusal=_told(error))
        if (answer := write(partial(_settle, ticket, lambda ctx: refused))) is refused:
            raise
    if answer.refusal:
        raise ApiError.from_reply(*answer.refusal)
    return cast(T, answer.result)


def forget_some(ctx: Context) -> bool:
    """Whether there may be more to forget."""
    return ctx.tx.run(_FORGET, before=ctx.tx.seconds - KEPT_SECONDS).rowcount == _BATCH


def _settle(ticket: Ticket, decide: Callable[[Context], _Answer], ctx: Context) -> _Answer:
    id, cipher = ticket.derive("id").hex(), AESGCM(ticket.derive("seal"))
    ctx.tx.lock(f"answer:{id}")
    if sealed := ctx.tx.scalar(_FIND, id=id):
        return _opened(base64.b64decode(sealed), cipher, ticket)
    answer, nonce = decide(ctx), os.urandom(_NONCE_BYTES)
    text = msgspec.json.encode(answer if type(answer.result) in _PLAIN else _not_kept())
    sealed = base64.b64encode(nonce + cipher.encrypt(nonce, text, ticket.request)).decode()
    who = _who(ctx) if answer.refusal else None
    ctx.tx.run(_INSERT, id=id, at=ctx.tx.seconds, sealed=sealed, refused=who)
    if who:
        ctx.tx.run(_TRIM, who=who, kept=KEPT_REFUSALS)
    return answer


def _who(ctx: Context) -> str:
    caller = ctx.caller
    named = msgspec.json.encode([caller.role, caller.project_id, caller.hosts])
    return hashlib.blake2b(named, digest_size=12).hexdigest()


def _opened(sealed: bytes, cipher: AESGCM, ticket: Ticket) -> _Answer:
    try:
        text = cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], ticket.request)
    except InvalidTag:
        raise IdempotencyKeyReused(
            "This Idempotency-Key was used for a different request. Give each its own."
        ) from None
    return msgspec.json.decode(text, type=_Answer)


def _not_kept() -> _Answer:
    done = AlreadyDone("This request has been carried out already. Read what it changed.")
    return _Answer(refusal=_told(done))


def _told(error: ApiError) -> tuple[int, str, str]:
    return error.status, type(error).__name__, str(error)
