"""Copies a SQLite database into PostgreSQL, in one transaction.

The migrations make the tables, so they are just as on any PostgreSQL. The rows then go as they are
stored: COPY reads SQLite's 0 and 1 as booleans, and its text as JSON.
"""

import sqlite3
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg
from psycopg.sql import SQL, Identifier
from sqlalchemy import MetaData, Table, func, select

from quantum.db import backups, migrate
from quantum.db.database import Database
from quantum.db.transaction import Tx
from quantum.errors import ConfigError

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
_COLUMNS = "SELECT name FROM pragma_table_info(?)"


def copy(
    path: Path, target: Database, migrations: Callable[[Collection[str]], Mapping[str, Path]]
) -> int:
    """Count the rows. `migrations` gives the plugins' folders, for the tables that there are."""
    try:
        with closing(backups.open_sqlite(path)) as source:
            # Every connection to a WAL database holds a shared lock, so even an idle one shows.
            source.execute("PRAGMA locking_mode=EXCLUSIVE")
            source.execute("BEGIN EXCLUSIVE")
            names = {name for (name,) in source.execute(_TABLES)}
            if "alembic_version" not in names:
                raise ConfigError(f"{path} has no tables of Quantum's. Check --state-dir.")
            folders = migrations(names)
            return target.write(lambda tx: _copy_all(source, names, tx, folders))
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise ConfigError(
                f"{path} is in use, and what is written to it from now on would be lost. "
                "Stop the server first."
            ) from None
        raise ConfigError(f"Cannot read {path}: {error}. Nothing was copied.") from None


def _copy_all(
    source: sqlite3.Connection, names: set[str], tx: Tx, folders: Mapping[str, Path]
) -> int:
    tx.take_its_time()
    tx.lock("migrations")  # A server that starts meanwhile waits for the copy.
    backups.require_empty(tx)
    migrate.upgrade(tx, folders)
    schema = MetaData()
    schema.reflect(tx.connection)
    _check_alike(source, names, tx, schema)
    driver: Any = tx.connection.connection.driver_connection
    step = "the tables"
    try:
        # Migrations write rows too.
        driver.execute(SQL("TRUNCATE {}").format(SQL(", ").join(map(Identifier, names))))
        driver.execute("SET CONSTRAINTS ALL DEFERRED; SET LOCAL timezone = 'UTC'")
        count = 0
        for table in schema.sorted_tables:
            step = f"the table {table.name}"
            count += _copy_rows(source, driver, table)
            _move_sequences(tx, table)
        step = "the rows"
        driver.execute("SET CONSTRAINTS ALL IMMEDIATE; ANALYZE")
    except psycopg.Error as error:
        cause = error.diag.message_primary or error  # The rest may repeat a row, with its secrets.
        raise ConfigError(f"PostgreSQL did not take {step}: {cause}. Nothing was copied.") from None
    return count


def _check_alike(source: sqlite3.Connection, names: set[str], tx: Tx, schema: MetaData) -> None:
    for name in sorted(names & schema.tables.keys()):
        if name.startswith("alembic_version"):
            have = {row[0] for row in source.execute(f"SELECT * FROM {_quoted(name)}")}
            if have != {row[0] for row in tx.all(select(schema.tables[name]))}:
                raise ConfigError(
                    f"The source's schema ({name}: {', '.join(sorted(have))}) is not that of the "
                    "installed release. Run `quantum db upgrade` first."
                )
    if unknown := sorted(names - schema.tables.keys()):
        raise ConfigError(
            f"Nothing that is installed makes these tables, so they would be lost: "
            f"{', '.join(unknown)}. Install their plugin, or drop them."
        )
    if missing := sorted(schema.tables.keys() - names):
        raise ConfigError(f"The source lacks the table {missing[0]}. Restore it from a backup.")


def _copy_rows(source: sqlite3.Connection, driver: Any, table: Table) -> int:
    columns = [name for (name,) in source.execute(_COLUMNS, [table.name])]
    statement = SQL("COPY {} ({}) FROM STDIN").format(
        Identifier(table.name), SQL(", ").join(map(Identifier, columns))
    )
    rows = source.execute(f"SELECT {', '.join(map(_quoted, columns))} FROM {_quoted(table.name)}")
    with driver.cursor() as cursor:
        with cursor.copy(statement) as stream:
            for row in rows:
                stream.write_row(row)
        return int(cursor.rowcount)


def _move_sequences(tx: Tx, table: Table) -> None:
    """Past the ids that were copied, for a plugin's table that numbers its own rows."""
    for column in table.c:
        if column.autoincrement is True:
            sequence = func.pg_get_serial_sequence(_quoted(table.name), column.name)
            tx.run(select(func.setval(sequence, func.max(column))).having(func.max(column) > 0))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
