"""One open transaction."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Executable, text

from quantum.db.drivers import Driver, Outcome

AnyRow = Any
"""A named tuple."""
Rows = Sequence[AnyRow]

COMMIT = text("COMMIT")
_CHUNK = 512  # Values in one IN list: far below what either database allows.
# A set-returning function yields its rows in order, so the locks are taken in order.
_LOCK = text("SELECT pg_advisory_xact_lock(key) FROM unnest(CAST(:keys AS bigint[])) AS key")
_TRY_LOCK = text(
    "SELECT bool_and(pg_try_advisory_xact_lock(key)) FROM unnest(CAST(:keys AS bigint[])) AS key"
)
# Kinds of lock, in the order in which they are waited for. Any other kind comes before these.
_ORDER = {
    kind: place
    for place, kind in enumerate(("vif", "host", "network", "segment ids", "placement", "router"))
}


class Contended(Exception):
    """A lock is taken, and waiting for it could deadlock. Start again, with `names` first."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


class Crowded(Exception):
    """A lock that many may want is taken. Queue for it without a thread, and start again."""

    def __init__(self, name: str) -> None:
        self.name = name


class Entry(NamedTuple):
    """A row for the change log. Listeners read `event`; hosts that watch `topic` read the ids."""

    event: str | None = None
    topic: str | None = None
    network_id: str | None = None
    port_id: str | None = None
    binding_id: str | None = None
    router_id: str | None = None
    group_id: str | None = None


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def lock_key(name: str) -> int:
    """PostgreSQL names its advisory locks by number."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def _rank(name: str) -> tuple[int, str]:
    return _ORDER.get(name.partition(":")[0], -1), name


class Tx:
    def __init__(self, driver: Driver, seconds: float | None = None) -> None:
        self._driver = driver
        self.connection = driver.connection
        self.postgres = self.connection.dialect.name == "postgresql"
        self.seconds = seconds or time.time()
        """When it began. On PostgreSQL by that one's clock, so that servers' own may differ."""
        self.now = timestamp(self.seconds)
        self.entries: list[Entry] = []
        """Appended to the change log as the transaction commits."""
        self.seats: threading.Semaphore | None = None
        """If whoever asked for it can take `Crowded`: how many more threads may wait for locks."""
        self.request_id: str | None = None
        """Stored with those entries."""
        self.afterwards: list[Callable[[], object]] = []
        """Called once it has committed, for what must not be said of work that is undone."""
        self._locked: set[str] = set()
        self._highest = _rank("")

    def run(self, statement: Executable, /, **values: Any) -> Outcome:
        """Like the next four, it is fast for a statement that is kept. Otherwise use `once`."""
        return self._driver.run(statement, values)

    def run_many(self, statement: Executable, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._driver.run_many(statement, rows)

    def all(self, statement: Executable, /, **values: Any) -> Rows:
        return self._driver.run(statement, values).rows

    def first(self, statement: Executable, /, **values: Any) -> AnyRow | None:
        rows = self._driver.run(statement, values).rows
        return rows[0] if rows else None

    def scalar(self, statement: Executable, /, **values: Any) -> Any:
        rows = self._driver.run(statement, values).rows
        return rows[0][0] if rows else None

    def once(self, statement: Executable, /, **values: Any) -> Rows:
        """`all`, for a statement that was built for this call."""
        return self.connection.execute(statement, values).all()

    def all_among(self, statement: Executable, ids: Iterable[str], /, **values: Any) -> Rows:
        """Run a statement that has `IN :ids`, however many ids there are."""
        listed = list(ids)
        chunks = (listed[start : start + _CHUNK] for start in range(0, len(listed), _CHUNK))
        return [row for chunk in chunks for row in self.all(statement, ids=chunk, **values)]

    def commit(self) -> None:
        if self._driver.is_spoiled():  # PostgreSQL would roll back, and report no error.
            raise RuntimeError(
                "A statement failed and its error was caught, so the transaction cannot commit."
            )
        self.run(COMMIT)

    def take_its_time(self) -> None:
        """Lift PostgreSQL's limits on pausing and on waiting for locks, for long work."""
        for limit in ("idle_in_transaction_session_timeout", "lock_timeout"):
            if self.postgres:
                self.run(text(f"SET LOCAL {limit} = 0"))

    def lock_or_queue(self, name: str) -> None:
        """`lock`, for a name that more callers may want at once than a server has threads."""
        may_refuse = self.postgres and self.seats and name not in self._locked
        if may_refuse and not self.scalar(_TRY_LOCK, keys=[lock_key(name)]):
            raise Crowded(name)
        self.lock(name)

    def lock(self, *names: str) -> None:
        """Hold these names, against every server, until the transaction ends.

        It waits only for those that come after all that it holds, so these locks never deadlock.
        SQLite has one writer at a time, and needs no more.
        """
        if not (self.postgres and (new := sorted(set(names) - self._locked, key=_rank))):
            return
        early = [lock_key(name) for name in new if _rank(name) < self._highest]
        if early and not self.scalar(_TRY_LOCK, keys=early):
            raise Contended([*self._locked, *new])
        if late := new[len(early) :]:
            self._wait_for(late)
            self._highest = _rank(late[-1])
        self._locked.update(new)

    def _wait_for(self, names: Sequence[str]) -> None:
        if self.seats is None or self.seats.acquire(blocking=False):
            try:
                self.run(_LOCK, keys=[lock_key(name) for name in names])
            finally:
                if self.seats:
                    self.seats.release()
            return
        for name in names:
            if not self.scalar(_TRY_LOCK, keys=[lock_key(name)]):
                raise Crowded(name)
