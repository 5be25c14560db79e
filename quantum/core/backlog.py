"""Spreads a lost network host's work over many transactions.

It may have served hundreds of networks. Moved all at once, each would stay locked for seconds.
So the request that notices moves a few, and upkeep moves the rest, routers first.
"""

import uuid
from collections.abc import Iterable
from typing import Literal

from sqlalchemy import bindparam, delete, insert, select

from quantum.core.context import Context
from quantum.core.facts import Unhosted
from quantum.db.tables.servers import backlog

AT_ONCE = 16

_ADD = insert(backlog)
_NEXT = select(backlog).order_by(backlog.c.kind.desc()).limit(bindparam("most"))
_DROP = delete(backlog).where(backlog.c.id.in_(bindparam("ids")))


def first_few(ctx: Context, kind: Literal["network", "router"], ids: Iterable[str]) -> list[str]:
    """Those to see to now. Each of the others comes back later, as an `Unhosted`."""
    listed = sorted(ids)
    rows = [{"id": str(uuid.uuid4()), "kind": kind, "subject": id} for id in listed[AT_ONCE:]]
    ctx.tx.run_many(_ADD, rows)
    return listed[:AT_ONCE]


def work_off_some(ctx: Context) -> bool:
    """Whether there may be more. Any server may, and they take turns."""
    ctx.tx.lock("backlog")
    if rows := ctx.tx.all(_NEXT, most=AT_ONCE):
        ctx.tx.run(_DROP, ids=[row.id for row in rows])
        ctx.facts.extend(Unhosted(row.kind, row.subject) for row in rows)
    return len(rows) == AT_ONCE
