"""Runs work in transactions, and turns the database's own trouble into a 503."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from sqlalchemy import URL, Connection
from sqlalchemy.exc import DatabaseError, DBAPIError, InterfaceError, OperationalError

from quantum.db import changelog, engines
from quantum.db.transaction import Contended, Tx
from quantum.errors import ServiceUnavailable

T = TypeVar("T")

_DEADLOCK = "40P01"
_ATTEMPTS = 5
_BEGIN_WRITE = {False: "BEGIN IMMEDIATE", True: "BEGIN ISOLATION LEVEL READ COMMITTED"}
_BEGIN_READ = {False: "BEGIN", True: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"}


class Database:
    def __init__(self, url: URL) -> None:
        self.engine = engines.create(url)
        self.postgres = self.engine.dialect.name == "postgresql"
        self.on_change: Callable[[], None] = lambda: None
        """Called after each commit that added to the change log."""
        # SQLite's own wait for its write lock polls; a queue here cuts p99 tenfold.
        self._writer: AbstractContextManager[object] = (
            nullcontext() if self.postgres else threading.Lock()
        )

    def read(self, work: Callable[[Tx], T]) -> T:
        """Run `work` on one consistent snapshot."""
        with self._transaction(_BEGIN_READ[self.postgres]) as tx:
            return work(tx)

    def write(self, work: Callable[[Tx], T]) -> T:
        """Run `work` and commit, or change nothing. It may run again, so it does no other I/O."""
        attempt, locks = 1, frozenset[str]()
        while True:
            try:
                return self._write_once(work, locks)
            except Contended as contended:  # Each time it starts with more, so this ends.
                locks = contended.names
            except ServiceUnavailable as error:
                if getattr(error.__cause__, "sqlstate", None) != _DEADLOCK or attempt == _ATTEMPTS:
                    raise
                attempt += 1

    def close(self) -> None:
        self.engine.dispose()

    def _write_once(self, work: Callable[[Tx], T], locks: frozenset[str]) -> T:
        with self._writer, self._transaction(_BEGIN_WRITE[self.postgres]) as tx:
            tx.lock(*locks)
            result = work(tx)
            if tx.entries:
                changelog.append(tx)
            tx.connection.exec_driver_sql("COMMIT")
        if tx.entries:
            self.on_change()
        return result

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Tx]:
        """Closing the connection rolls back whatever was not committed."""
        with trouble_as_503(), self._begin(begin) as connection:
            yield Tx(connection)

    def _begin(self, begin: str, *, retry: bool = True) -> Connection:
        connection = self.engine.connect()
        try:
            connection.exec_driver_sql(begin)
        except DBAPIError as error:
            connection.close()
            if retry and error.connection_invalidated:  # Pooled since before a restart.
                return self._begin(begin, retry=False)
            raise
        return connection


@contextmanager
def trouble_as_503() -> Iterator[None]:
    """The database's own words stay in `__cause__`: they are for the operator, not the caller."""
    try:
        yield
    except DBAPIError as error:
        # SQLite reports a damaged file as a plain DatabaseError. Its subclasses are our bugs.
        theirs = type(error) in (OperationalError, InterfaceError, DatabaseError)
        if not (theirs or error.connection_invalidated):
            raise
        message = "The database cannot be used just now. Try again; the server's log says why."
        raise ServiceUnavailable(message) from error.orig
