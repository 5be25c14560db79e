"""Who holds each address, and who did.

A tenure that lasts is just a row of `addresses`, with its `since`. It is copied to `tenures` as it
ends, so making a port costs nothing here. A floating IP's is the row of the port that holds it.
"""

from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import (
    Double,
    Select,
    and_,
    bindparam,
    case,
    delete,
    func,
    insert,
    null,
    or_,
    select,
)

from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.db.tables import addresses, ports
from quantum.db.tables.columns import String
from quantum.db.tables.history import tenures
from quantum.db.tables.routing import floating_ips, routers
from quantum.db.transaction import AnyRow, timestamp
from quantum.model import FloatingIp, Port
from quantum.model.history import History, Tenure
from quantum.model.resources import Owned

_BATCH = 1000
_DAY_SECONDS = 86400

_own, _floating, _target = ports.c, floating_ips.c, ports.alias("target")
_IS_ROUTERS = and_(_own.project_id == "", _own.device_owner == "network:router_gateway")
_IS_FLOATING = and_(_own.project_id == "", _own.device_owner == "network:floatingip")


def _of_holder(column: str, label: str = "") -> Any:
    return case((_IS_FLOATING, _target.c[column]), else_=_own[column]).label(label or column)


_LASTING = (
    select(
        *addresses.c["ip_address", "subnet_id", "since"],
        _own.network_id,
        func.coalesce(_floating.project_id, routers.c.project_id, _own.project_id).label(
            "project_id"
        ),
        _floating.id.label("floatingip_id"),
        _floating.fixed_ip_address,
        _of_holder("id", "port_id"),
        _of_holder("name", "port_name"),
        *map(_of_holder, ("mac_address", "device_id", "device_owner")),
    )
    .join_from(addresses, ports)
    .outerjoin(floating_ips, _floating.floating_port_id == _own.id)
    .outerjoin(_target, _target.c.id == _floating.port_id)
    .outerjoin(routers, and_(_IS_ROUTERS, routers.c.id == _own.device_id))
    .where(or_(~_IS_FLOATING, _floating.id.is_not(None)))
)
_NOW = bindparam("now", type_=Double)
# A port's own addresses, and the floating IPs that lead to it.
_OF_PORT = addresses.c.port_id.in_(
    select(bindparam("port", type_=String)).union_all(
        select(_floating.floating_port_id).where(_floating.port_id == bindparam("port"))
    )
)
_ONE = and_(addresses.c.port_id == bindparam("port"), addresses.c.ip_address == bindparam("ip"))
# One that began in this very transaction was never seen. On PostgreSQL, one that this transaction
# waited for may have begun after it.
_ENDING = _LASTING.where(addresses.c.since != _NOW).add_columns(
    case((addresses.c.since > _NOW, addresses.c.since), else_=_NOW).label("until")
)
_END_ALL, _END_ONE = (
    insert(tenures).from_select([*_ENDING.selected_columns.keys()], _ENDING.where(which))
    for which in (_OF_PORT, _ONE)
)
_BEGIN_ALL = addresses.update().where(_OF_PORT).values(since=_NOW)
_EXPIRED = select(tenures.c.id).where(tenures.c.until < bindparam("before")).limit(_BATCH)
_FORGET = delete(tenures).where(tenures.c.id.in_(_EXPIRED))


def note(ctx: Context, old: Owned, new: Owned | None) -> None:
    """End the tenures that a change ends. Call it before the change is stored."""
    if isinstance(old, FloatingIp):
        now = (new.port_id, new.fixed_ip_address) if isinstance(new, FloatingIp) else None
        if now != (old.port_id, old.fixed_ip_address):
            _hand_over(ctx, old.floating_port_id)
    elif isinstance(old, Port) and old.fixed_ips:
        if not isinstance(new, Port) or _holder(old) != _holder(new):
            _hand_over(ctx, old.id)
            return
        for fixed in old.fixed_ips:
            if fixed not in new.fixed_ips:
                ctx.tx.run(_END_ONE, port=old.id, ip=fixed.ip_address, now=ctx.tx.seconds)


def of_address(
    ctx: Context,
    address: str,
    *,
    at: str | None,
    whole_day: bool,
    network_id: str | None,
    limit: int,
) -> History:
    """With `at`, only the tenures that had any part of that second, or of that day."""
    ctx.caller.require(READERS, "read an address's history")
    lasting = _LASTING.add_columns(null().label("until"))
    ended = select(tenures).where(tenures.c.until >= _horizon(ctx))
    start = datetime.fromisoformat(at).timestamp() if at else None
    span = _DAY_SECONDS if whole_day else 1
    if start is not None:
        ended = ended.where(tenures.c.until >= start)

    def narrowed(query: Select[*tuple[Any, ...]]) -> Select[*tuple[Any, ...]]:
        c = query.selected_columns
        query = query.where(c.ip_address == address).order_by(c.since.desc()).limit(limit + 1)
        if not ctx.caller.is_admin:
            query = query.where(c.project_id == ctx.caller.project_id)
        if network_id:
            query = query.where(c.network_id == network_id)
        return query if start is None else query.where(c.since < start + span)

    rows = [row for query in (lasting, ended) for row in ctx.tx.all(narrowed(query))]
    rows.sort(key=lambda row: row.since, reverse=True)
    return History(
        tenures=[*map(_tenure, rows[:limit])],
        more=len(rows) > limit,
        kept_days=ctx.setup.keep_history_days,
    )


def forget_some(ctx: Context) -> bool:
    """Whether there may be more to forget."""
    return ctx.tx.run(_FORGET, before=_horizon(ctx)).rowcount == _BATCH


def _holder(port: Port) -> tuple[str, str]:
    """A port that passes to another guest takes its addresses along."""
    return port.device_id, port.mac_address


def _hand_over(ctx: Context, port_id: str) -> None:
    for statement in (_END_ALL, _BEGIN_ALL):
        ctx.tx.run(statement, port=port_id, now=ctx.tx.seconds)


def _horizon(ctx: Context) -> float:
    return ctx.tx.seconds - ctx.setup.keep_history_days * _DAY_SECONDS


def _tenure(row: AnyRow) -> Tenure:
    fields = {str(name): value for name, value in row._asdict().items()}
    fields |= {"since": timestamp(row.since), "until": row.until and timestamp(row.until)}
    return msgspec.convert(fields, Tenure)
