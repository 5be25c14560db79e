"""Tokens. Only a digest is stored, so the database gives none away."""

import hashlib
import math
import uuid
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, insert, select

from quantum.core.access import HOST_ROLES, MONITOR, PROJECT_ROLES, SERVER, Caller, Who
from quantum.core.context import Context
from quantum.core.fields import Field, Values
from quantum.core.kinds import Choice, Integer, ListOf, Nullable, Text, Time, Uuid, Word
from quantum.core.resource import Resource
from quantum.db import records, tables
from quantum.db.transaction import Rows, Tx, timestamp
from quantum.errors import HTTPUnauthorized, InvalidInput, TokenNotFound
from quantum.model.tokens import new_secret

_table = tables.tokens
_BY_DIGEST = select(_table.c.role, _table.c.project_id, _table.c.hosts, _table.c.expires_at).where(
    _table.c.digest == bindparam("digest")
)
_WHOLE = select(_table).where(_table.c.digest == bindparam("digest"))
_INSERT = insert(_table)
_DELETE = delete(_table).where(_table.c.id == bindparam("id"))
_DELETE_FOLDERS = delete(_table).where(_table.c.state_folder == bindparam("folder"))
_DELETE_BY_DIGEST = delete(_table).where(_table.c.digest == bindparam("digest"))


class Token(Struct, frozen=True, kw_only=True):
    id: str
    role: str
    project_id: str
    hosts: tuple[str, ...]
    description: str
    created_at: str
    expires_at: str | None
    secret: str | None = None
    """Known only in the request that makes it."""


class Tokens(Resource[Token]):
    name = "token"
    table = _table
    not_found = TokenNotFound
    verbs = ("create", "delete")
    fields = (
        Field("id", Uuid()),
        Field(
            "role", Choice((*PROJECT_ROLES, *HOST_ROLES, MONITOR)), required=True, create=Who.ADMIN
        ),
        Field("project_id", Word(), default="", create=Who.ADMIN, shows=str),
        Field("hosts", ListOf(Word(), most=1000), default=(), create=Who.ADMIN),
        Field("description", Text(), default="", create=Who.ADMIN),
        Field("expires_in", Integer(low=1), read=Who.NOBODY, create=Who.ADMIN),
        Field("expires_at", Nullable(Time())),
        Field("created_at", Time()),
        Field("secret", Nullable(Text())),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Token]:
        return records.convert(rows, Token)

    def create(self, ctx: Context, values: Values) -> Token:
        for_hosts = values["role"] in HOST_ROLES
        if values["role"] == MONITOR:
            if values["hosts"] or values["project_id"]:
                raise InvalidInput.because("the monitor role takes no project_id and no hosts")
        elif bool(values["hosts"]) != for_hosts or bool(values["project_id"]) == for_hosts:
            needs, lacks = ("hosts", "project_id") if for_hosts else ("a project_id", "hosts")
            raise InvalidInput.because(f"the {values['role']} role takes {needs}, and no {lacks}")
        return _issue(ctx.tx, dict(values), state_folder=None)

    def delete(self, ctx: Context, record: Token) -> None:
        ctx.tx.run(_DELETE, id=record.id)


def authenticate(tx: Tx, secret: str) -> Caller:
    """Read on every request, so that a revocation holds at once on every server."""
    row = tx.first(_BY_DIGEST, digest=_digest(secret))
    if row is None:
        raise HTTPUnauthorized(
            "The X-Auth-Token header is missing, or its token is unknown or revoked. "
            "An admin makes one with `quantum token create`."
        )
    if row.expires_at is not None and row.expires_at <= tx.now:
        raise HTTPUnauthorized(f"The token expired at {row.expires_at}. Ask an admin for another.")
    return Caller(row.role, row.project_id, tuple(row.hosts))


def own(ctx: Context, secret: str) -> Token:
    """The record of the token that the caller was authenticated by."""
    return records.convert(ctx.tx.all(_WHOLE, digest=_digest(secret)), Token)[0]


def replace_admin(tx: Tx, state_folder: str, known: str) -> str:
    """A new admin token for a state folder. Its earlier ones, and `known`, are revoked."""
    tx.run(_DELETE_FOLDERS, folder=state_folder)
    tx.run(_DELETE_BY_DIGEST, digest=_digest(known))
    values: Values = {"role": SERVER.role, "project_id": SERVER.project_id, "hosts": ()}
    values["description"] = f"admin.token in {state_folder}"
    return str(_issue(tx, values, state_folder).secret)


def _issue(tx: Tx, values: Values, state_folder: str | None) -> Token:
    life = values.pop("expires_in", None)
    expires_at = timestamp(math.ceil(tx.seconds) + life) if life else None
    token = Token(id=str(uuid.uuid4()), created_at=tx.now, expires_at=expires_at, **values)
    secret = new_secret(token.id)
    stored = {name: value for name, value in asdict(token).items() if name in _table.c}
    tx.run(_INSERT, **stored, digest=_digest(secret), state_folder=state_folder)
    return replace(token, secret=secret)


def _digest(secret: str) -> str:
    """A token holds 192 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


TOKENS = Tokens()
