"""Work on the server's database from the command line, whether or not a server is running."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from sqlalchemy import URL, column, select, table

from quantum import loader
from quantum.config import Config
from quantum.db import backups, engines, migrate, transfer
from quantum.db.database import Database
from quantum.db.transaction import Tx
from quantum.errors import ConfigError
from quantum.plugin import Plugin
from quantum.server.assembly import classes, database_url, explained, new_admin_token
from quantum.server.settings import ServerSettings

_VERSIONS = "alembic_version"


def back_up(config: Config, settings: ServerSettings, path: Path) -> None:
    with _opened(_existing(config, settings)) as database:
        backups.back_up(database, path)


def restore(config: Config, settings: ServerSettings, path: Path) -> None:
    url = database_url(config, settings)
    if url.drivername == "sqlite":
        settings.folder.make()
        backups.restore_sqlite(path, Path(str(url.database)))
    else:
        with _opened(url) as database:
            backups.restore_postgres(path, database)


def upgrade(config: Config, settings: ServerSettings) -> dict[str, tuple[str, str]]:
    """By plugin, or "" for the core: its schema's revision before, if it had one, and after."""

    def work(tx: Tx) -> dict[str, tuple[str, str]]:
        tx.take_its_time()
        tx.lock("migrations")
        before = _revisions(tx)
        migrate.upgrade(tx, _migrations(config, settings.plugins, backups.tables_in(tx)))
        return {name: (before.get(name, ""), now) for name, now in _revisions(tx).items()}

    with _opened(_existing(config, settings)) as database:
        return database.write(work)


def copy(config: Config, settings: ServerSettings, target: str) -> int:
    try:
        url = engines.parse_url(target)
    except ValueError:
        url = None
    if url is None or url.drivername == "sqlite":
        raise ConfigError(
            "The target must be like postgresql+psycopg://USER:PASSWORD@HOST/NAME, with any @ in "
            "the password as %40."
        )
    source = _existing(config, settings)
    if source.drivername != "sqlite":
        problem = "the source must be SQLite. Copy first, and change this line afterwards."
        raise config.error("server", "database", problem)
    with _opened(url) as database:
        return transfer.copy(Path(str(source.database)), database, partial(_migrations, config, ()))


def reset_admin_token(config: Config, settings: ServerSettings) -> str:
    """Replace the state folder's admin token."""
    folder, url = settings.folder, database_url(config, settings)
    if settings.database is None and not folder.database.exists():
        raise ConfigError(
            f"There is no database in {folder.path}. Give the server's --state-dir, and its "
            "--config if it has one."
        )
    with _opened(url) as database:
        database.write(lambda tx: migrate.upgrade(tx, {}))
        folder.make()
        return new_admin_token(database, settings)


def _existing(config: Config, settings: ServerSettings) -> URL:
    """A mistyped folder must not get a new, empty database."""
    url = database_url(config, settings)
    if url.drivername == "sqlite":
        try:
            Path(str(url.database)).stat()
        except OSError as error:
            raise ConfigError(
                f"Cannot find the database {url.database}: {error.strerror}. Run as the server's "
                "user, and give its --state-dir, and its --config if it has one."
            ) from None
    return url


@contextmanager
def _opened(url: URL) -> Iterator[Database]:
    with closing(Database(url)) as database, explained(database):
        yield database


def _migrations(
    config: Config, enabled: Collection[str], tables: Collection[str]
) -> dict[str, Path]:
    """Those of the enabled plugins, and of the installed ones that once were."""
    former = [name for name in loader.installed(loader.PLUGINS) if f"{_VERSIONS}_{name}" in tables]
    plugins = classes(config, "plugins", [*enabled, *former], Plugin)
    return {name: plugin.migrations for name, plugin in plugins.items() if plugin.migrations}


def _revisions(tx: Tx) -> dict[str, str]:
    names = sorted(name for name in backups.tables_in(tx) if name.startswith(_VERSIONS))
    found = {name: tx.scalar(select(table(name, column("version_num")))) for name in names}
    return {name[len(_VERSIONS) + 1 :]: revision for name, revision in found.items() if revision}
