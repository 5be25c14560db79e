"""Tells the database's own trouble from our bugs, and names its cause and its mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy.exc import DatabaseError, DBAPIError, InterfaceError, OperationalError

from quantum.errors import ServiceUnavailable


class Trouble(NamedTuple):
    """Any caller may read it, so it names no path and no host."""

    cause: str
    mend: str

    def error(self) -> ServiceUnavailable:
        return ServiceUnavailable(f"The database cannot be used: {self.cause}. {self.mend}")


_RESTORE = "Stop the server, move the database aside, and run `quantum db restore`."
FULL = Trouble("its disk is full", "Free some space there.")
FAILING = Trouble("its disk is full or failing", "Free some space there, or see the kernel's log.")
LOCKED = Trouble(
    "it has been locked for too long", "Try again, or end the program that holds the lock."
)
READ_ONLY = Trouble(
    "it is read-only",
    "Let the server's user write to it and its disk, or on PostgreSQL name the primary.",
)
DAMAGED = Trouble("it is damaged", _RESTORE)
SHUT = Trouble(
    "its files cannot be opened",
    "See that the server's user may write to them and their folder, and that the disk has room.",
)
LOST = Trouble(
    "one of its files has been deleted or replaced",
    "Put that back. If it is gone, stop the server with SIGTERM, and restore a backup unless it "
    "starts again.",
)
AWAY = Trouble("it is out of reach, or did not finish the work", "See that it runs, and try again.")

# By SQLite's result code, or else its primary one; and by PostgreSQL's SQLSTATE.
_KNOWN = {
    "SQLITE_FULL": FULL,
    "SQLITE_IOERR": FAILING,
    "SQLITE_IOERR_SHORT_READ": DAMAGED,
    "SQLITE_BUSY": LOCKED,
    "SQLITE_READONLY": READ_ONLY,
    "SQLITE_CORRUPT": DAMAGED,
    "SQLITE_NOTADB": DAMAGED,
    "SQLITE_CANTOPEN": SHUT,
    "53100": FULL,
    "58030": FAILING,
    "55P03": LOCKED,
    "25006": READ_ONLY,
    "XX001": DAMAGED,
    "XX002": DAMAGED,
    "58P01": DAMAGED,
}


class Found(Exception):
    """Trouble that the database did not raise itself."""

    def __init__(self, trouble: Trouble, words: str) -> None:
        super().__init__(words)
        self.trouble = trouble


def trouble_of(error: BaseException | None) -> Trouble:
    """`error` is the driver's own, as in the `__cause__` of a 503."""
    if isinstance(error, Found):
        return error.trouble
    code = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
    return _KNOWN.get(code) or _KNOWN.get("_".join(code.split("_")[:2]), AWAY)


@contextmanager
def trouble_as_503() -> Iterator[None]:
    """The database's own words stay in `__cause__`: they are for the operator, not the caller."""
    try:
        yield
    except Found as found:
        raise found.trouble.error() from found
    except DBAPIError as error:
        trouble = trouble_of(error.orig)
        theirs = type(error) in (OperationalError, InterfaceError, DatabaseError)
        if trouble is AWAY and not (theirs or error.connection_invalidated):
            raise
        raise trouble.error() from error.orig
