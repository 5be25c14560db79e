"""The SSH keys and user data that are given with a NIC, for its instance.

They are stored beside the VIF that brought them, so a plug that fails changes nothing. The newest
are the instance's, and pass to another of its NICs when their own is unplugged. Whoever changes
them holds the host's lock.
"""

import base64
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.fields import Field, Values
from quantum.core.kinds import Kind, ListOf, Schema
from quantum.core.orders import FAILED
from quantum.db.tables.instances import seeds, vifs
from quantum.db.transaction import AnyRow
from quantum.errors import InvalidInput
from quantum.model import Port

MAX_KEYS = 32
MAX_KEY_LENGTH = 8192
MAX_USER_DATA_BYTES = 64 * 1024

_KEY = re.compile(r"(?:^|\s)(?:ssh|ecdsa|sk)-\S{1,100}\s+[A-Za-z0-9+/]")

_NEWEST = (
    select(seeds)
    .join_from(seeds, vifs)
    .where(vifs.c.instance == bindparam("instance"))
    .order_by(seeds.c.serial.desc())
    .limit(1)
)
_SAME_GUEST = (vifs.c.host == bindparam("host")) & (vifs.c.project_id == bindparam("project_id"))
_OF_INSTANCE = _NEWEST.where(_SAME_GUEST)
_OF_PORTS = _NEWEST.where(vifs.c.port_id.in_(bindparam("ids")))
_HEIR = select(vifs.c.id).where(
    _SAME_GUEST,
    vifs.c.instance == bindparam("instance"),
    vifs.c.id != bindparam("id"),
    vifs.c.state != FAILED,
)
_INSERT = insert(seeds)
_DELETE = delete(seeds).where(seeds.c.vif_id == bindparam("id"))
_HAND_ON = update(seeds).where(seeds.c.vif_id == bindparam("id"))


class Seed(NamedTuple):
    ssh_keys: tuple[str, ...] = ()
    user_data: bytes = b""


class _SshKey(Kind):
    """Its refusals never repeat the text, which may be a private key given by mistake."""

    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "description": "The line of a .pub file."}

    def parse(self, value: Any) -> str:
        key = value.strip() if isinstance(value, str) else ""
        if len(key) > MAX_KEY_LENGTH:
            raise ValueError(f"a key is over {MAX_KEY_LENGTH} characters long. Give a public one")
        if not (key.replace("\t", " ").isprintable() and _KEY.search(key)):
            raise ValueError("a key is not one line like 'ssh-ed25519 AAAA...'. Give a .pub file's")
        return key


class _Keys(Kind):
    def schema(self, reply: bool) -> Schema:
        return ListOf(_SshKey(), MAX_KEYS, repeats=True).schema(reply)

    def parse(self, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list):
            raise ValueError("it is not a list. Put the keys in [ ]")
        return tuple(dict.fromkeys(ListOf(_SshKey(), MAX_KEYS, repeats=True).parse(value)))


class _UserData(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "contentEncoding": "base64"}

    def parse(self, value: Any) -> bytes:
        try:
            data = base64.b64decode("".join(value.split()), validate=True)
        except (AttributeError, ValueError):
            raise ValueError("it is not base64 text. Encode it so") from None
        if len(data) > MAX_USER_DATA_BYTES:
            raise ValueError(f"it holds over {MAX_USER_DATA_BYTES} bytes. Compress it with gzip")
        return data


FIELDS = (
    Field("ssh_keys", _Keys(), create=Who.ANYONE, read=Who.NOBODY),
    Field("user_data", _UserData(), create=Who.ANYONE, read=Who.NOBODY),
)


def take(ctx: Context, values: Values) -> Values:
    """Remove from a new VIF's values those that are the instance's, and give them."""
    given = {key: values.pop(key) for key in Seed._fields if key in values}
    settings = ctx.setup.metadata
    if any(given.values()) and (settings.url or not settings.address):
        raise InvalidInput.because(
            "this server does not answer guests' requests for metadata itself, so none would get "
            "ssh_keys or user_data. Leave them out"
        )
    return given


def give(ctx: Context, vif: AnyRow, given: Values) -> None:
    """What is not given stays as the instance has it."""
    last = _newest(ctx, vif)
    seed = _seed(last)._replace(**given)
    ctx.tx.run(_INSERT, vif_id=vif.id, serial=last.serial + 1 if last else 1, **seed._asdict())


def are_given(ctx: Context, vif: AnyRow, given: Values) -> bool:
    seed = _seed(_newest(ctx, vif))
    return seed._replace(**given) == seed


def withdraw(ctx: Context, vif: AnyRow) -> None:
    """The plug has failed."""
    ctx.tx.run(_DELETE, id=vif.id)


def hand_on(ctx: Context, vif: AnyRow) -> None:
    """The VIF is about to be deleted."""
    last = _newest(ctx, vif)
    if last and last.vif_id == vif.id and (heir := ctx.tx.first(_HEIR, **vif._asdict())):
        withdraw(ctx, heir)
        ctx.tx.run(_HAND_ON, id=vif.id, vif_id=heir.id)


def of(ctx: Context, nics: Sequence[Port]) -> Seed:
    """For one guest's NICs. A port that a member has given to another instance gets nothing."""
    ids = [port.id for port in nics if port.vouched]
    return _seed(ctx.tx.first(_OF_PORTS, ids=ids, instance=nics[0].device_id))


def _newest(ctx: Context, vif: AnyRow) -> AnyRow | None:
    return ctx.tx.first(
        _OF_INSTANCE, instance=vif.instance, host=vif.host, project_id=vif.project_id
    )


def _seed(row: AnyRow | None) -> Seed:
    return Seed(tuple(row.ssh_keys), row.user_data) if row else Seed()
