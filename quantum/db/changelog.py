"""The change log: every committed change, numbered in the order of commit.

A sequence would hand out numbers that commit out of order, and a reader that asks for "all after
n" would miss some. So the numbers come from a one-row counter, as the last work before COMMIT.
"""

import secrets
from typing import NamedTuple

import msgspec
from sqlalchemy import bindparam, delete, insert, select, text, update

from quantum.db.tables import change_head, changes
from quantum.db.transaction import Entry, Rows, Tx

CHANNEL = "quantum_changes"

_HEAD = select(change_head.c.seq)
_ADVANCE = (
    update(change_head)
    .values(seq=change_head.c.seq + bindparam("count"))
    .returning(change_head.c.seq)
)
_INSERT = insert(changes)
# Every other writer waits from the UPDATE to the COMMIT, so on PostgreSQL this is one round trip.
_COLUMNS = ", ".join(Entry._fields)
_APPEND_AND_NOTIFY = text(f"""
    WITH head AS (UPDATE change_head SET seq = seq + :count RETURNING seq),
    added AS (
        INSERT INTO changes (seq, at, mark, request_id, {_COLUMNS})
        SELECT head.seq - :count + number, :at, :mark, :request_id,
            {", ".join(f"entry ->> {n}" for n in range(len(Entry._fields)))}
        FROM head, jsonb_array_elements(CAST(:entries AS jsonb))
            WITH ORDINALITY AS given (entry, number))
    SELECT pg_notify('{CHANNEL}', '')""")
_AFTER = (
    select(changes)
    .where(changes.c.seq > bindparam("after"))
    .order_by(changes.c.seq)
    .limit(bindparam("limit"))
)
_TOUCHED = (
    select(*changes.c["topic", "network_id", "port_id", "router_id", "group_id", "request_id"])
    .where(changes.c.seq > bindparam("after"))
    .distinct()
)
_ON_TOPICS = _TOUCHED.where(changes.c.topic.in_(bindparam("ids")))
_TOPICS_AFTER = (
    select(changes.c.topic, changes.c.port_id, changes.c.seq)
    .where(changes.c.seq > bindparam("after"))
    .order_by(changes.c.seq)
)
_MARK_AT = select(changes.c.mark).where(changes.c.seq == bindparam("seq")).scalar_subquery()
_MARKS = select(change_head.c.seq, changes.c.mark, _MARK_AT).outerjoin_from(
    change_head, changes, changes.c.seq == change_head.c.seq
)
_OLDEST = (
    select(changes.c.seq, changes.c.at)
    .where(changes.c.seq < _HEAD.scalar_subquery())
    .order_by(changes.c.seq)
    .limit(bindparam("limit"))
)
_PRUNE = delete(changes).where(changes.c.seq <= bindparam("seq"))


class Place(NamedTuple):
    """A point in one history of the log."""

    seq: int
    mark: int


def append(tx: Tx) -> None:
    count = len(tx.entries)
    stamp = {"at": tx.now, "mark": secrets.randbits(63), "request_id": tx.request_id}
    if tx.postgres:
        entries = msgspec.json.encode(tx.entries).decode()  # psycopg is slow to write arrays.
        tx.run(_APPEND_AND_NOTIFY, count=count, **stamp, entries=entries)
    else:
        numbered = enumerate(tx.entries, tx.scalar(_ADVANCE, count=count) - count + 1)
        tx.run_many(_INSERT, [{"seq": n, **stamp, **e._asdict()} for n, e in numbered])


def head(tx: Tx) -> int:
    """The number of the latest change."""
    return int(tx.scalar(_HEAD))


def locate(tx: Tx, place: Place | None) -> tuple[Place, bool]:
    """The log's end, and whether the log leads there from `place` with nothing missing."""
    seq, mark, found = tx.all(_MARKS, seq=place.seq if place else 0)[0]
    end = Place(seq, mark or 0)
    if place == (0, 0):  # Every history begins so.
        return end, seq == 0 or [row.seq for row in after(tx, 0, 1)] == [1]
    return end, place is not None and place.mark == found


def oldest(tx: Tx, limit: int) -> Rows:
    """Never the latest, which stays for its mark."""
    return tx.all(_OLDEST, limit=limit)


def prune(tx: Tx, seq: int) -> int:
    """Remove the changes up to `seq`, and count them."""
    return tx.run(_PRUNE, seq=seq).rowcount


def after(tx: Tx, seq: int, limit: int) -> Rows:
    return tx.all(_AFTER, after=seq, limit=limit)


def touched(tx: Tx, topics: frozenset[str], seq: int, head: int) -> Rows:
    """The networks, ports, routers and groups that these topics have named since `seq`, and why.

    It goes by the changes or by the topics, whichever are fewer.
    """
    if head - seq > len(topics):
        return tx.all_among(_ON_TOPICS, topics, after=seq)
    return [row for row in tx.all(_TOUCHED, after=seq) if row.topic in topics] if head > seq else ()


def latest_by_topic(tx: Tx, seq: int) -> dict[str | None, int]:
    """The number of the latest change on each topic since `seq`. A port's id is a topic too."""
    rows = tx.all(_TOPICS_AFTER, after=seq)
    return {topic: row.seq for row in rows for topic in (row.topic, row.port_id)}
