"""Connection pools for SQLite and PostgreSQL."""

import os
import sqlite3
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import URL, Engine, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from quantum.errors import ConfigError

POOL_SIZE = 8
SILENCE_SECONDS = 10
"""How long a server that has frozen keeps its locks."""

_EXAMPLES = "Write postgresql+psycopg://USER:PASSWORD@HOST/NAME, or sqlite:////PATH/TO/FILE."
_COMMON: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",  # quantum.db.database writes its own BEGIN and COMMIT.
    "poolclass": QueuePool,
    "pool_size": POOL_SIZE,
    "max_overflow": -1,  # The number of threads is the limit.
    "pool_use_lifo": True,
    "hide_parameters": True,
    "json_serializer": lambda value: msgspec.json.encode(value).decode(),
    "json_deserializer": msgspec.json.decode,
}
# Notice a database that has gone without a word within half a minute.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "client_encoding": "utf8",
    "application_name": "quantum",
}
# A server that freezes, or whose machine vanishes, must not keep its locks from the others.
_POSTGRES_SESSION = {
    "idle_in_transaction_session_timeout": f"{SILENCE_SECONDS}s",
    "lock_timeout": "30s",
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    # Every statement is short and has an index. By its defaults, which are for spinning disks,
    # PostgreSQL reads a table of some thousands of rows whole to find fifty.
    "random_page_cost": "1.1",
    "jit": "off",
}


def parse_url(text: str) -> URL:
    """Check a `database` setting. Errors never repeat it, as it may hold a password."""
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise ValueError(f"this is not a database URL. {_EXAMPLES}") from None
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        if "@" in (url.host or ""):  # It is the end of the password, and errors show the host.
            raise ValueError("this URL has a second @. In a password, write @ as %40.")
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    if url.drivername == "sqlite" and Path(url.database or "").is_absolute() and not url.query:
        return url
    raise ValueError(f"only PostgreSQL and a SQLite file by its full path will do. {_EXAMPLES}")


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


def create(url: URL) -> Engine:
    if url.drivername != "sqlite":
        engine = create_engine(url, **_COMMON)
        event.listen(engine, "connect", _prepare_postgres)
        return engine
    try:
        # Made here so that only its owner can read it. SQLite gives its other files the same mode.
        os.close(os.open(str(url.database), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        raise ConfigError(
            f"Cannot create the database {url.database}: {error.strerror}. See that its folder "
            "exists, has room, and can be written to by this user."
        ) from None
    options = {"check_same_thread": False, "timeout": 10, "cached_statements": 512}
    engine = create_engine(url, connect_args=options, **_COMMON)
    event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_postgres(connection: Any, record: object) -> None:
    connection.execute("; ".join(f"SET {k} = '{v}'" for k, v in _POSTGRES_SESSION.items()))
    connection.commit()
    connection.prepare_threshold = None  # quantum.db.libpq prepares; psycopg would undo that.


def _prepare_sqlite(connection: sqlite3.Connection, record: object) -> None:
    # A commit syncs a page of each table and index that it touches, so small pages are faster.
    for pragma in ("page_size=2048", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}").close()
