"""Wakes those who wait for a change, whichever server commits it."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantum.db import changelog
from quantum.db.database import Database
from quantum.errors import ServiceUnavailable

log = logging.getLogger(__name__)

ANY = "*"
# Hints only hurry the feed. Without one, as from another process on SQLite, it looks this often.
_LOOK_SECONDS = 1.0


@dataclass(eq=False)
class _Waiter:
    after: int
    wake: Callable[[], object]


class Feed:
    """One thread reads the log for all waiters, so a change costs one query and wakes its own."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._by_topic: defaultdict[str, set[_Waiter]] = defaultdict(set)
        self._read_to: int | None = None
        self._hint = threading.Event()
        self._stop = threading.Event()

    def start(self) -> None:
        self._database.on_change = self._changed
        threading.Thread(target=self._follow, name="feed", daemon=True).start()
        if self._database.postgres:
            threading.Thread(target=self._hear_other_servers, name="hints", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        self._hint.set()

    @contextmanager
    def waiting(
        self, topics: frozenset[str], after: int, wake: Callable[[], object]
    ) -> Iterator[None]:
        """While inside, `wake` is called if a change later than `after` is on one of `topics`."""
        waiter = _Waiter(after, wake)
        with self._lock:
            # Otherwise all that it could have missed is unread, and each commit gives a hint.
            may_be_late = not self._by_topic or self._read_to is None or after < self._read_to
            for topic in topics:
                self._by_topic[topic].add(waiter)
            self._rewind(after)
        if may_be_late:
            self._hint.set()
        try:
            yield
        finally:
            with self._lock:
                for topic in topics:
                    self._by_topic[topic].remove(waiter)
                    if not self._by_topic[topic]:
                        del self._by_topic[topic]

    def _changed(self) -> None:
        if self._by_topic:
            self._hint.set()

    def _rewind(self, seq: int) -> None:
        self._read_to = seq if self._read_to is None else min(self._read_to, seq)

    def _follow(self) -> None:
        while not self._stop.is_set():
            self._hint.clear()
            self._look()
            self._hint.wait(_LOOK_SECONDS)

    def _look(self) -> None:
        with self._lock:
            # Taken, so that a waiter who comes during the read sets the next one's start.
            start, self._read_to = self._read_to, None
            if start is None or not self._by_topic:
                return
        try:
            latest = self._database.read(partial(changelog.latest_by_topic, seq=start))
        except ServiceUnavailable:
            latest = {}
        latest[ANY] = max(latest.values(), default=start)
        with self._lock:
            self._rewind(latest[ANY])
            heard = [(self._by_topic.get(topic or "", ()), seq) for topic, seq in latest.items()]
            # The narrowest topic first: a port's own host, before the many that merely hear of it.
            for waiters, seq in sorted(heard, key=lambda each: len(each[0])):
                for waiter in waiters:
                    if seq > waiter.after:
                        waiter.wake()

    def _wake_all(self) -> None:
        with self._lock:
            for waiter in set().union(*self._by_topic.values()):
                waiter.wake()

    def _hear_other_servers(self) -> None:
        broken = False
        while not self._stop.is_set():
            try:
                with self._database.engine.connect() as connection:
                    driver: Any = connection.connection.driver_connection
                    connection.detach()
                    connection.exec_driver_sql(f"LISTEN {changelog.CHANNEL}")
                    if broken:  # It may have come back with a shorter log.
                        self._wake_all()
                    while not self._stop.is_set():
                        for _ in driver.notifies(timeout=_LOOK_SECONDS):
                            self._changed()
            except Exception as error:
                broken = True
                log.debug("Cannot hear other servers' commits: %s", error)
                self._stop.wait(_LOOK_SECONDS)
