"""Keeps a write from being acknowledged in a SQLite file that could not keep it.

SQLite goes on writing to a file that has been deleted, and to the sound pages of a damaged one.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine, event

from quantum.db.trouble import DAMAGED, LOCKED, LOST, Found, trouble_of
from quantum.errors import ServiceUnavailable


class SqliteGuard:
    def __init__(self, engine: Engine) -> None:
        self._path = str(engine.url.database)
        self._log = f"{self._path}-wal"
        self._inodes = {self._path: _inode(self._path)}
        self._connections: set[sqlite3.Connection] = set()
        self._counting = threading.Lock()
        # SQLite's own wait for its write lock polls; a queue here cuts p99 tenfold.
        self._writer = threading.Lock()
        self._locked_out_at = 0.0
        self.suspect = True
        """Whether the whole file must be found sound before the next write."""
        event.listen(engine, "do_connect", lambda *_: self._check_files())
        event.listen(engine, "connect", self._opened)
        event.listen(engine, "close", self._closed)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Those who queued behind a writer that was locked out do not each wait as long again."""
        came = time.monotonic()
        with self._writer:
            if came < self._locked_out_at:
                raise LOCKED.error() from Found(LOCKED, "database is locked")
            try:
                yield
            except ServiceUnavailable as error:
                if trouble_of(error.__cause__) is LOCKED:
                    self._locked_out_at = time.monotonic()
                raise

    def check(self, connection: Connection) -> None:
        """Call it in each write."""
        self._check_files()
        if self.suspect:
            verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
            if verdict != "ok":
                raise Found(DAMAGED, f"database disk image is malformed: {verdict}")
            self.suspect = False

    def _check_files(self) -> None:
        with self._counting:
            for path, inode in self._inodes.items():
                if _inode(path) != inode:
                    raise Found(LOST, f"{path} is not the file that the server opened")

    def _opened(self, connection: sqlite3.Connection, record: object) -> None:
        connection.execute("PRAGMA schema_version").fetchall()  # A read opens the log.
        with self._counting:
            self._connections.add(connection)
            self._inodes.setdefault(self._log, _inode(self._log))

    def _closed(self, connection: sqlite3.Connection, record: object) -> None:
        with self._counting:
            self._connections.discard(connection)
            if not self._connections:  # The last one deletes the log.
                self._inodes.pop(self._log, None)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116 (Path would double the cost.)
    except OSError:
        return None
