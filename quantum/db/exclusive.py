"""A lock that one server holds at a time, and that ends with its holder. It needs no clock."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import func, select

from quantum.db.database import Database, trouble_as_503
from quantum.db.transaction import lock_key

Check = Callable[[], None]
_PING = select(1)


@contextmanager
def try_exclusive(database: Database, name: str) -> Iterator[Check | None]:
    """Gives None if another holds `name`; else a check, which raises once the lock is lost."""
    key = lock_key(name)
    if not database.postgres:
        with Path(f"{database.engine.url.database}-lock{key & 0xFFFFFFFF:08x}").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield None
            else:
                yield lambda: None
        return

    def check() -> None:
        connection.execute(_PING)

    with trouble_as_503(), database.engine.connect() as connection:
        if not connection.scalar(select(func.pg_try_advisory_lock(key))):
            yield None
            return
        try:
            yield check
        finally:
            connection.invalidate()  # Ending the session is what frees the lock.
