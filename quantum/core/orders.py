"""The life of a NIC that Quantum plugs itself, and the orders that its host's agent gets.

    plugging ──▶ wiring ──▶ plugged
       │  └─────────┴──────────┴──▶ unplugging ──▶ (gone)
       └──▶ failed

`plugging` and `unplugging` have an open order. In `wiring` the driver is done, and the host has yet
to report the port. A `failed` row has no port: it only keeps the reason for whoever is waiting.
"""

import uuid
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Exists, bindparam, exists, or_, select, update

from quantum.core import journal
from quantum.core.context import Context
from quantum.db.tables import vifs
from quantum.db.transaction import AnyRow, Rows
from quantum.errors import PortInUse
from quantum.model import Host, Port, Vif
from quantum.model.hoststate import Order

PLUGGING, WIRING, PLUGGED = "plugging", "wiring", "plugged"
UNPLUGGING, FAILED = "unplugging", "failed"

_OF_PORT = select(vifs).where(vifs.c.port_id == bindparam("port_id"))
_IS_OPEN = or_(vifs.c.state == PLUGGING, vifs.c.state == UNPLUGGING)
_OPEN = (
    select(vifs)
    .where(vifs.c.host == bindparam("host"), _IS_OPEN)
    .order_by(vifs.c.queued_at, vifs.c.position)
)
_OPEN_AMONG = _OPEN.where(vifs.c.order_id.in_(bindparam("ids")))
_FOLLOW = update(vifs).where(vifs.c.port_id == bindparam("port"))
_UPDATE = update(vifs).where(vifs.c.id == bindparam("key"))


def of_port(ctx: Context, port_id: str) -> AnyRow | None:
    return ctx.tx.first(_OF_PORT, port_id=port_id)


def any_open(host: ColumnElement[str]) -> Exists:
    return exists().where(vifs.c.host == host, _IS_OPEN)


def open_on(ctx: Context, host: str) -> tuple[Order, ...]:
    return tuple(
        Order(
            id=row.order_id,
            action="plug" if row.state == PLUGGING else "unplug",
            instance=row.instance,
            request_id=row.request_id,
            vif=msgspec.convert(row.vif, Vif),
        )
        for row in ctx.tx.all(_OPEN, host=host)
    )


def by_order(ctx: Context, host: str, order_ids: Iterable[str]) -> Rows:
    """The VIFs that still have one of these orders open on the host."""
    return ctx.tx.all_among(_OPEN_AMONG, order_ids, host=host)


def fresh(ctx: Context, state: str) -> dict[str, Any]:
    """The columns that open an order. Its new id voids any outcome of the one before."""
    order = {"order_id": str(uuid.uuid4()), "request_id": ctx.request_id}
    return {"state": state, **order, "queued_at": ctx.tx.seconds}


def change(ctx: Context, row: AnyRow, /, **values: Any) -> None:
    ctx.tx.run(_UPDATE, key=row.id, **values)
    journal.tell_host(ctx, row.host, row.network_id, row.port_id)


def advance(ctx: Context, port: Port) -> None:
    """Finish a plug if the port now stands as it must: wired or, for a stopped guest, ready."""
    row = of_port(ctx, port.id) if port.host_ready else None
    if row and row.state == WIRING and (port.status == "ACTIVE" or not row.live):
        change(ctx, row, state=PLUGGED)


def check_move(ctx: Context, port: Port, target: Host | None) -> None:
    """Refuse a move after which no agent could unplug the port's NIC. None is to no host."""
    if (row := of_port(ctx, port.id)) is None:
        return
    if row.state != PLUGGED:
        mend = "Wait for its host's agent."
    elif target is None:
        mend = "Delete the VIF first, or name a host that can take the port."
    elif row.hypervisor not in (target.hypervisor, *target.other_drivers):
        mend = f"It can move only to another {row.hypervisor} host."
    else:
        return
    raise PortInUse(f"Port {port.id} is a NIC of {row.instance}, by VIF {row.id}. {mend}")


def follow(ctx: Context, port: Port) -> None:
    """The port has changed hosts. Its VIF goes with it."""
    ctx.tx.run(_FOLLOW, port=port.id, host=port.host)
