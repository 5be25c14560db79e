"""Runs work in transactions, and turns the database's own trouble into a 503."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, text
from sqlalchemy.exc import DBAPIError

from quantum.db import changelog, engines
from quantum.db.drivers import Driver, SqliteDriver
from quantum.db.sqlite_guard import SqliteGuard
from quantum.db.transaction import COMMIT, Contended, Tx
from quantum.db.trouble import DAMAGED, READ_ONLY, trouble_as_503, trouble_of
from quantum.errors import OutcomeUnknown, ServerOutdated, ServiceUnavailable

T = TypeVar("T")

_DEADLOCK = "40P01"
_ATTEMPTS = 5
_BEGIN_WRITE = {False: "BEGIN IMMEDIATE", True: "BEGIN ISOLATION LEVEL READ COMMITTED"}
_BEGIN_READ = {False: "BEGIN", True: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"}
_CLOCK = "CAST(extract(epoch FROM clock_timestamp()) AS float8)"


class Database:
    def __init__(self, url: URL) -> None:
        self.engine = engines.create(url)
        self.postgres = self.engine.dialect.name == "postgresql"
        self.on_change: Callable[[], None] = lambda: None
        """Called after each commit that added to the change log."""
        self._guard = None if self.postgres else SqliteGuard(self.engine)
        self._driver: type[Driver] = SqliteDriver
        if self.postgres:  # Only then, as psycopg takes 10 MiB.
            from quantum.db.libpq import PostgresDriver

            self._driver = PostgresDriver
        self.keep_to({})

    def keep_to(self, schema: Mapping[str, str]) -> None:
        """From now on, work only while each of these version tables holds this revision."""
        revisions = [f'(SELECT max(version_num) FROM "{table}")' for table in schema]
        look = "SELECT " + ", ".join([_CLOCK if self.postgres else "NULL", *revisions])
        # An upgrade waits for this lock's holders. It comes before the snapshot is taken.
        fence = "; LOCK alembic_version IN ACCESS SHARE MODE" if self.postgres and schema else ""
        self._fence, self._look, self._schema = fence, text(look), tuple(schema.values())

    def read(self, work: Callable[[Tx], T]) -> T:
        """Run `work` on one consistent snapshot."""
        with self._transaction(_BEGIN_READ[self.postgres]) as tx:
            result = work(tx)
            if self.postgres:  # The pool would roll it back, and more slowly.
                tx.run(COMMIT)
        return result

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
        turn = self._guard.turn() if self._guard else nullcontext()
        with turn, self._transaction(_BEGIN_WRITE[self.postgres]) as tx:
            if self._guard:
                self._guard.check(tx.connection)
            tx.lock(*locks)
            result = work(tx)
            if tx.entries:
                changelog.append(tx)
            _commit(tx)
        if tx.entries:
            self.on_change()
        for call in tx.afterwards:
            call()
        return result

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Tx]:
        """Closing the connection rolls back whatever was not committed."""
        with trouble_as_503():
            driver, (seconds, *schema) = self._begin(begin)
            with driver.connection as connection:
                for found, known in zip(schema, self._schema, strict=True):
                    if found != known:
                        raise ServerOutdated(
                            f"The database's schema has changed from '{known}' to '{found}' since "
                            "this server started. Upgrade this server, and start it again."
                        )
                try:
                    yield Tx(driver, seconds)
                except DBAPIError as error:
                    self._learn_from(error.orig, connection)
                    raise

    def _learn_from(self, error: BaseException | None, connection: Connection) -> None:
        trouble = trouble_of(error)
        if trouble is READ_ONLY:  # This connection would stay so.
            connection.invalidate()
        elif trouble is DAMAGED and self._guard:
            self._guard.suspect = True

    def _begin(self, begin: str) -> tuple[Driver, tuple[Any, ...]]:
        stale = 0
        while True:
            connection = self.engine.connect()
            driver = self._driver(connection)
            try:
                return driver, driver.begin(begin + self._fence, self._look)
            except DBAPIError as error:
                self._learn_from(error.orig, connection)
                connection.close()
                # It may have been in the pool since before a restart.
                if not error.connection_invalidated or (stale := stale + 1) > engines.POOL_SIZE:
                    raise trouble_of(error.orig).error() from error.orig


def _commit(tx: Tx) -> None:
    try:
        tx.commit()
    except DBAPIError as error:
        if not error.connection_invalidated:
            raise
        raise OutcomeUnknown(
            "The database went away as the change was being committed, so it may or may not have "
            "been made. Look, or send it again with the same Idempotency-Key."
        ) from error.orig
