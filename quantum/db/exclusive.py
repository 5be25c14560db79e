"""A lock that one server holds at a time, and that ends when its holder dies or freezes."""

import fcntl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import func, select

from quantum.db.database import Database
from quantum.db.engines import SILENCE_SECONDS
from quantum.db.transaction import lock_key
from quantum.db.trouble import trouble_as_503
from quantum.errors import ServiceUnavailable

Check = Callable[[], None]
_PING = select(1)


@contextmanager
def try_exclusive(
    database: Database, name: str, lost: Callable[[], None]
) -> Iterator[Check | None]:
    """Gives None if another holds `name`; else a check, which raises once the lock is lost.

    A holder that is idle learns of that by a call of `lost`, on another thread.
    """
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

    turns, done = threading.Lock(), threading.Event()

    def check() -> None:
        with turns, trouble_as_503():
            if done.is_set() or connection.invalidated:
                raise ServiceUnavailable(f"This server has lost the lock '{name}'.")
            connection.execute(_PING)

    def keep() -> None:
        try:
            while not done.wait(SILENCE_SECONDS / 5):
                check()
                database.read(lambda tx: None)  # A server that is outdated must make way.
        except ServiceUnavailable:
            if not done.is_set():
                lost()

    with trouble_as_503(), database.engine.connect() as connection:
        if not connection.scalar(select(func.pg_try_advisory_lock(key))):
            yield None
            return
        try:
            # A frozen process's kernel still answers TCP's keep-alives.
            connection.exec_driver_sql(f"SET idle_session_timeout = '{SILENCE_SECONDS}s'")
            threading.Thread(target=keep, name=f"lock {name}", daemon=True).start()
            yield check
        finally:
            done.set()
            with turns:
                connection.invalidate()  # Ending the session is what frees the lock.
