"""Backs a database up while it is in use, and restores it, each with the database's own tool."""

import os
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from psycopg.conninfo import make_conninfo
from sqlalchemy import URL, inspect

from quantum.db.database import Database
from quantum.db.migrate import require_utf8
from quantum.db.transaction import Tx
from quantum.errors import ConfigError
from quantum.hints import one_line

_SQLITE, _PG_DUMP = b"SQLite format 3\0", b"PGDMP"


def back_up(database: Database, path: Path) -> None:
    """One snapshot, at whatever schema it has. Writers do not wait for it."""
    if "alembic_version" not in database.read(tables_in):
        raise ConfigError("The database has no tables of Quantum's. Check [server] database.")
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists already. Name a new file.")
    with _new_file(path) as draft:
        if database.postgres:
            _run(database.engine.url, "pg_dump", "--format=custom", f"--file={draft}")
        else:
            _copy_sqlite(Path(str(database.engine.url.database)), draft)


def restore_sqlite(backup: Path, path: Path) -> None:
    _check_kind(backup, _SQLITE, "Restore it with a config whose database is PostgreSQL")
    # A log that was left beside it would be played into the new file, and ruin it.
    for each in (path, Path(f"{path}-wal"), Path(f"{path}-journal")):
        if os.path.lexists(each):
            raise ConfigError(
                f"{each} exists, and a restore overwrites nothing. Stop the server, and move "
                f"{path}* to another folder."
            )
    with _new_file(path) as draft:
        _copy_sqlite(backup, draft)


def restore_postgres(backup: Path, database: Database) -> None:
    _check_kind(backup, _PG_DUMP, "Restore it to SQLite, and then run `quantum db copy`")
    database.read(require_empty)
    database.read(require_utf8)
    options = ("--single-transaction", "--no-owner", "--no-privileges")
    _run(database.engine.url, "pg_restore", *options, str(backup.absolute()))
    database.write(_analyze)


def tables_in(tx: Tx) -> list[str]:
    return inspect(tx.connection).get_table_names()


def require_empty(tx: Tx) -> None:
    if found := sorted(tables_in(tx)):
        raise ConfigError(
            f"The database {tx.connection.engine.url.database} is not empty: it has the table "
            f"{found[0]}. Make a new one with createdb, and start no server on it yet."
        )


def open_sqlite(path: Path) -> sqlite3.Connection:
    """It never makes the file."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=2)


def _analyze(tx: Tx) -> None:
    tx.take_its_time()
    tx.connection.exec_driver_sql("ANALYZE")


def _check_kind(backup: Path, wanted: bytes, mend: str) -> None:
    try:
        with backup.open("rb") as file:
            start = file.read(len(_SQLITE))
    except OSError as error:
        raise ConfigError(f"Cannot read {backup}: {error.strerror}.") from None
    if not start.startswith((_SQLITE, _PG_DUMP)):
        raise ConfigError(f"{backup} is no backup. Give a file that `quantum db backup` made.")
    if not start.startswith(wanted):
        kind = "PostgreSQL" if wanted == _SQLITE else "SQLite"
        raise ConfigError(f"{backup} is a backup of a {kind} database. {mend}.")


def _copy_sqlite(source: Path, draft: Path) -> None:
    try:
        with closing(open_sqlite(source)) as connection:
            connection.execute("SELECT version_num FROM alembic_version").fetchall()
            # VACUUM copies some damage as it is, and passes over rows that other damage hides.
            ((verdict,),) = connection.execute("PRAGMA integrity_check(1)").fetchall()
            if verdict != "ok":
                raise ConfigError(
                    f"{source} is damaged: {one_line(verdict)}. Nothing was written. Restore an "
                    "earlier backup."
                )
            connection.execute("VACUUM INTO ?", [str(draft)])
    except (sqlite3.Error, UnicodeError) as error:  # Its complaint may quote the damage.
        raise ConfigError(f"Cannot copy {source}: {error}. Nothing was written.") from None


def _run(url: URL, program: str, *arguments: str) -> None:
    _, keys = url.get_dialect()().create_connect_args(url)
    password = keys.pop("password", None)  # Anyone can read a command line.
    keys.pop("context", None)
    command = [program, "--no-password", f"--dbname={make_conninfo(**keys)}", *arguments]
    environment = os.environ | ({"PGPASSWORD": password} if password else {})
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
    except FileNotFoundError:
        raise ConfigError(
            f"{program} is not installed. Install PostgreSQL's client (postgresql-client on "
            "Debian), of the database's version or a later one."
        ) from None
    if done.returncode:
        raise ConfigError(f"{program} failed, and nothing was changed: {one_line(done.stderr)}")


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """An empty file for its owner alone, which gets the name only once it is whole and on disk."""
    try:
        descriptor, name = tempfile.mkstemp(dir=path.absolute().parent, prefix=".quantum-")
        os.close(descriptor)
        draft = Path(name)
        try:
            yield draft
            _sync(draft)
            draft.rename(path)
            _sync(draft.parent)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
