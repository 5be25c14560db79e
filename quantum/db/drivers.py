"""Runs compiled statements on a connection's own driver.

Errors and the `before_cursor_execute` event are SQLAlchemy's, as if it had run them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from sqlalchemy import Connection, Executable
from sqlalchemy.exc import DBAPIError, ResourceClosedError

from quantum.db.statements import Compiled, Values, compiled


class Outcome(NamedTuple):
    rows: list[Any]
    rowcount: int


class Driver(ABC):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._dialect = connection.dialect
        self._raw: Any = connection.connection.driver_connection
        self._error: type[Exception] = connection.dialect.loaded_dbapi.Error
        self._listeners = connection.engine.dispatch.before_cursor_execute

    def begin(self, opening: str, look: Executable) -> Any:
        """Run the SQL that opens a transaction, and give the one row of its first statement."""
        try:
            return self._begin(opening, compiled(look, self._dialect, {})).rows[0]
        except self._error as error:
            self._fail(opening, error)

    def run(self, statement: Executable, values: Values) -> Outcome:
        ready = compiled(statement, self._dialect, values)
        arguments = ready.arguments(values)
        self._announce(ready.sql, arguments, False)
        try:
            return self._run(ready, arguments)
        except self._error as error:
            self._fail(ready.sql, error)

    def run_many(self, statement: Executable, rows: Sequence[Values]) -> None:
        """Each row has the same names."""
        ready = compiled(statement, self._dialect, rows[0])
        arguments = [*map(ready.arguments, rows)]
        self._announce(ready.sql, arguments, True)
        try:
            self._run_many(ready, arguments)
        except self._error as error:
            self._fail(ready.sql, error)

    def is_spoiled(self) -> bool:
        """Whether a failed statement has doomed the transaction."""
        return False

    @abstractmethod
    def _begin(self, opening: str, look: Compiled) -> Outcome: ...

    @abstractmethod
    def _run(self, ready: Compiled, arguments: list[Any]) -> Outcome: ...

    @abstractmethod
    def _run_many(self, ready: Compiled, arguments: list[list[Any]]) -> None: ...

    def _announce(self, sql: str, arguments: object, many: bool) -> None:
        if self.connection.closed:  # Its driver may be in another's transaction by now.
            raise ResourceClosedError("This transaction has ended.")
        if self._listeners:
            for listener in tuple(self._listeners):
                listener(self.connection, None, sql, arguments, None, many)

    def _fail(self, sql: str, error: Any) -> NoReturn:
        if gone := self._dialect.is_disconnect(error, self._raw, None):
            self.connection.invalidate(error)
        raise DBAPIError.instance(
            sql, None, error, self._error, connection_invalidated=gone, dialect=self._dialect
        ) from error


class SqliteDriver(Driver):
    def _begin(self, opening: str, look: Compiled) -> Outcome:
        self._raw.execute(opening)
        return self._run(look, [])

    def _run(self, ready: Compiled, arguments: list[Any]) -> Outcome:
        cursor = self._raw.execute(ready.sql, arguments)
        if found := cursor.fetchall():
            found = ready.rows(found, lambda: (column[:2] for column in cursor.description))
        return Outcome(found, cursor.rowcount)

    def _run_many(self, ready: Compiled, arguments: list[list[Any]]) -> None:
        self._raw.executemany(ready.sql, arguments)
