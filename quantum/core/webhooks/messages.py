"""Turns the change log into what a subscriber is sent."""

import base64
import hmac
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from sqlalchemy import bindparam, func, select

from quantum.core.access import Caller
from quantum.core.context import Context
from quantum.core.service import RESOURCES
from quantum.core.webhooks.subscriptions import ADDRESS_ALLOCATED, KINDS, Webhook, end_of
from quantum.db import changelog
from quantum.db.tables import changes
from quantum.db.transaction import AnyRow
from quantum.model import Change, Event

_WINDOW = 2000  # Changes in one look, so that a subscriber that is far behind takes its turn.
_BATCH = 50
# A read looks these up elsewhere.
_NOT_LOGGED = {"source_addresses", "port_details", "dns_assignment", "security_group_rules"}
_BY_NAME = {resource.name: resource for resource in RESOURCES}
_decode = msgspec.json.Decoder(Event).decode
_MENTIONING = (
    select(changes.c.seq, changes.c.at, changes.c.mark, changes.c.event)
    .where(
        changes.c.seq.between(bindparam("low"), bindparam("high")),
        # Both databases have `replace`, and it needs no escaping as LIKE would.
        func.replace(changes.c.event, bindparam("text"), "") != changes.c.event,
    )
    .order_by(changes.c.seq)
    .limit(_BATCH)
)


class Message(NamedTuple):
    position: int
    id: str
    body: bytes


def after(ctx: Context, hook: Webhook, position: int) -> tuple[list[Message], int]:
    """The next few messages, and the position up to which there are no others."""
    low = (position + 1) // 2
    high = min(low + _WINDOW, changelog.head(ctx.tx))
    text = '"project_id":' + msgspec.json.encode(hook.project_id).decode()
    rows = ctx.tx.all(_MENTIONING, low=low, high=high, text=text)
    # Whoever subscribed, the receiver is shown what the project's least role may read.
    reader = Caller("reader", hook.project_id, chooses_modes=ctx.setup.members_choose_router_mode)
    found = [m for row in rows for m in _messages(hook, reader, row) if m.position > position]
    return found, end_of(rows[-1].seq if len(rows) == _BATCH else high)


def signature(key: str, id: str, seconds: int, body: bytes) -> str:
    """By the Standard Webhooks scheme."""
    return "v1," + base64.b64encode(_mac(key, f"{id}.{seconds}.".encode() + body)).decode()


def _messages(hook: Webhook, reader: Caller, row: AnyRow) -> Iterator[Message]:
    change = _decode(row.event)
    if not isinstance(change, Change):
        return
    for kind, field in KINDS.items():
        record = getattr(change, field)
        if record is None or record.project_id != hook.project_id:
            continue
        view = _BY_NAME[kind].view(reader, [record])[0]
        data = {kind: {name: value for name, value in view.items() if name not in _NOT_LOGGED}}
        events: list[tuple[str, object]] = [(f"{kind}.{change.action}", data)]
        if change.new_addresses:
            events.append((ADDRESS_ALLOCATED, {**data, "addresses": change.new_addresses}))
        for position, (name, content) in enumerate(events, end_of(row.seq) - 1):
            if hook.wants(name):
                unique = f"{hook.id} {position} {row.mark}"  # Positions recur after a restore.
                id = "msg_" + _mac(hook.signing_key, unique.encode())[:16].hex()
                body = {"type": name, "timestamp": row.at, "webhook_id": hook.id, "data": content}
                yield Message(position, id, msgspec.json.encode(body))


def _mac(key: str, content: bytes) -> bytes:
    return hmac.digest(base64.b64decode(key.removeprefix("whsec_")), content, "sha256")
