"""Tracks which hosts may be carrying each segment.

A host counts from its first port on a segment until it confirms that the segment is gone, or is
evicted. Until then the segment's id stays taken: a stopped agent's guests are still on that VLAN.
"""

import uuid
from collections.abc import Iterable

from sqlalchemy import ColumnElement, Exists, bindparam, delete, exists, insert, select, update

from quantum.core import segments
from quantum.core.context import Context
from quantum.db import records, tables
from quantum.db.transaction import Rows, Tx
from quantum.model import Segment
from quantum.model.hoststate import Release

_c, _segments = tables.carriers.c, tables.segments
_THIS = (_c.segment_id == bindparam("segment"), _c.host == bindparam("name"))
_COUNT = (
    update(tables.carriers)
    .where(*_THIS)
    .values(ports=_c.ports + bindparam("by"), release_id=None)
    .returning(_c.ports)
)
_INSERT = insert(tables.carriers)
_ASK_RELEASE = update(tables.carriers).where(*_THIS)
_CONFIRM = delete(tables.carriers).where(*_THIS, _c.release_id == bindparam("release"))
_ON_HOST = (
    select(_segments, _c.release_id)
    .join_from(_segments, tables.carriers)
    .where(_c.host == bindparam("host"))
)
_IN_USE = _ON_HOST.where(_c.ports > 0, _segments.c.network_id.in_(bindparam("ids")))
_IS_LEAVING = _c.release_id.is_not(None)
_LEAVING = _ON_HOST.where(_IS_LEAVING).order_by(_segments.c.id)


def add_port(tx: Tx, segment_id: str, host: str) -> bool:
    """Whether it is the segment's first on the host."""
    count = tx.scalar(_COUNT, segment=segment_id, name=host, by=1)
    if count is None:
        tx.run(_INSERT, segment_id=segment_id, host=host, ports=1)
    return count in (None, 1)


def remove_port(tx: Tx, segment_id: str, host: str) -> bool:
    """Whether it was the segment's last on the host."""
    if tx.scalar(_COUNT, segment=segment_id, name=host, by=-1):
        return False
    tx.run(_ASK_RELEASE, segment=segment_id, name=host, release_id=str(uuid.uuid4()))
    return True


def in_use(tx: Tx, host: str, network_ids: Iterable[str]) -> Rows:
    """The rows of these networks' segments that have ports on the host."""
    return tx.all_among(_IN_USE, network_ids, host=host)


def any_leaving(host: ColumnElement[str]) -> Exists:
    return exists().where(_c.host == host, _IS_LEAVING)


def leaving(tx: Tx, host: str) -> Rows:
    return tx.all(_LEAVING, host=host)


def releases(tx: Tx, host: str) -> tuple[Release, ...]:
    rows = leaving(tx, host)
    pairs = zip(rows, records.convert(rows, Segment), strict=True)
    return tuple(Release(id=row.release_id, segment=segment) for row, segment in pairs)


def networks_on(tx: Tx, host: str) -> list[str]:
    return [row.network_id for row in tx.all(_ON_HOST, host=host)]


def confirm(ctx: Context, host: str, rows: Rows) -> None:
    """Forget these rows of `leaving`, unless the segment has come back to the host since."""
    for row in rows:
        ctx.tx.run(_CONFIRM, segment=row.id, name=host, release=row.release_id)
        segments.free_uncarried(ctx, row.network_id)
