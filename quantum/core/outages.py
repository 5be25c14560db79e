"""Tells a host's silence from the service's own absence.

Servers keep a pulse in the database. A gap in it is a time in which no agent could have been
heard. Whoever was alive as it began stays so for a whole time-out after its end.
"""

from sqlalchemy import insert, select, update

from quantum.db.tables.servers import pulse
from quantum.db.transaction import AnyRow, Tx

_ROW = select(pulse)
_INSERT = insert(pulse).values(id=1, away_from=0, back_at=0)
_UPDATE = update(pulse)


def beat_seconds(patience: float) -> float:
    return max(patience / 6, 0.5)


def beat(tx: Tx, patience: float) -> None:
    tx.lock("pulse")
    if (row := tx.first(_ROW)) is None:
        tx.run(_INSERT, seen_at=tx.seconds)
    elif abs(tx.seconds - row.seen_at) > beat_seconds(patience) / 2:
        away_from, back_at = _latest(tx, row, patience)
        tx.run(_UPDATE, seen_at=tx.seconds, away_from=away_from, back_at=back_at)


def alive_since(tx: Tx, patience: float) -> float:
    row = tx.first(_ROW)
    away_from, back_at = _latest(tx, row, patience) if row else (0, 0)
    return (away_from if 0 <= tx.seconds - back_at < patience else tx.seconds) - patience


def _latest(tx: Tx, row: AnyRow, patience: float) -> tuple[float, float]:
    """The last outage's start and end. Two with less than a time-out between them are one."""
    if tx.seconds - row.seen_at <= 2 * beat_seconds(patience):
        return row.away_from, min(row.back_at, tx.seconds)
    return row.away_from if row.seen_at - row.back_at < patience else row.seen_at, tx.seconds
