"""PostgreSQL's driver: psycopg converts the values, and libpq makes the round trip.

A psycopg cursor does that in Python, which takes three times as long as a short statement.
"""

from typing import Any

from psycopg import RawCursor
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, TransactionStatus
from sqlalchemy import Connection

from quantum.db.drivers import Driver, Outcome
from quantum.db.statements import Compiled

MOST_PREPARED = 1000
_FEW = 4  # Up to this many rows, a round trip for each costs less than a pipeline.


class PostgresDriver(Driver):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._libpq = self._raw.pgconn
        if __name__ not in connection.info:  # That lasts as long as the session does.
            connection.info[__name__] = Transformer(self._raw), {}
        self._values, self._prepared = connection.info[__name__]

    def is_spoiled(self) -> bool:
        return bool(self._libpq.transaction_status == TransactionStatus.INERROR)

    def _begin(self, opening: str, look: Compiled) -> Outcome:
        """All in one round trip."""
        script = b"%s; EXECUTE %s" % (opening.encode(), self._prepare(look.sql, ()))
        return self._outcome(look, self._libpq.exec_(script))

    def _run(self, ready: Compiled, arguments: list[Any]) -> Outcome:
        if not ready.has_run:  # It may never run again. This way, a signal can end its wait, too.
            ready.has_run = True
            return self._outcome(ready, RawCursor(self._raw).execute(ready.sql, arguments).pgresult)
        dumped = self._values.dump_sequence(arguments, [PyFormat.AUTO] * len(arguments))
        name = self._prepare(ready.sql, self._values.types)
        return self._outcome(ready, self._libpq.exec_prepared(name, dumped, self._values.formats))

    def _run_many(self, ready: Compiled, arguments: list[list[Any]]) -> None:
        if len(arguments) > _FEW:
            RawCursor(self._raw).executemany(ready.sql, arguments)
        else:
            for each in arguments:
                self._run(ready, each)

    def _prepare(self, sql: str, types: tuple[int, ...]) -> bytes:
        name: bytes | None = self._prepared.get((sql, types))
        if name is None:
            if len(self._prepared) >= MOST_PREPARED:
                _check(self._libpq.exec_(b"DEALLOCATE ALL"))
                self._prepared.clear()
            name = b"quantum%d" % len(self._prepared)
            _check(self._libpq.prepare(name, sql.encode(), types))
            self._prepared[sql, types] = name
        return name

    def _outcome(self, ready: Compiled, result: Any) -> Outcome:
        _check(result)
        rows = []
        if result.ntuples:
            self._values.set_pgresult(result)
            rows = ready.rows(
                self._values.load_rows(0, result.ntuples, tuple),
                lambda: [
                    (result.fname(n).decode(), result.ftype(n)) for n in range(result.nfields)
                ],
            )
            self._values.set_pgresult(None)
        return Outcome(rows, result.command_tuples or 0)


def _check(result: Any) -> None:
    if result.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        raise error_from_result(result)
