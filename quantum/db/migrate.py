"""Brings the core's tables, and each plugin's, up to date."""

from collections.abc import Mapping
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.script.revision import ResolutionError
from alembic.util import CommandError

from quantum.db.transaction import Tx
from quantum.errors import ConfigError

_SCRIPTS = Path(__file__).with_name("migrations")


def upgrade(tx: Tx, plugins: Mapping[str, Path]) -> dict[str, str]:
    """All in the caller's transaction, so a failure leaves the old schema whole.

    It gives the revision that each version table is left with.
    """
    require_utf8(tx)
    tx.take_its_time()
    tx.lock("migrations")
    owners = {"alembic_version": ("Quantum", _SCRIPTS / "versions")}
    for name, folder in plugins.items():
        owners[f"alembic_version_{name}"] = f"the plugin '{name}'", folder
    heads = {table: _upgrade(tx, *owner, table) for table, owner in owners.items()}
    return {table: head for table, head in heads.items() if head}


def require_utf8(tx: Tx) -> None:
    """Another encoding cannot hold every name, or counts its length in bytes."""
    if not tx.postgres:
        return
    encoding = tx.connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding != "UTF8":
        raise ConfigError(
            f"The database {tx.connection.engine.url.database} has the encoding {encoding}, and "
            "Quantum needs UTF8. Make one with `createdb --owner USER --encoding UTF8 --locale C "
            "--template template0 NAME`."
        )


def _upgrade(tx: Tx, owner: str, versions: Path, version_table: str) -> str | None:
    if not versions.is_dir():
        raise ConfigError(f"The migrations of {owner} are not at {versions}. Install it again.")
    config = Config(attributes={"connection": tx.connection, "version_table": version_table})
    config.set_main_option("path_separator", "newline")
    for option, path in (("script_location", _SCRIPTS), ("version_locations", versions)):
        config.set_main_option(option, str(path).replace("%", "%%"))
    head = ScriptDirectory.from_config(config).get_current_head()
    store = MigrationContext.configure(tx.connection, opts={"version_table": version_table})
    if (current := store.get_current_revision()) == head:
        return head
    if current and tx.postgres:  # Running servers finish what they have begun, and then wait.
        tx.connection.exec_driver_sql("LOCK alembic_version IN ACCESS EXCLUSIVE MODE")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        if not isinstance(error.__cause__, ResolutionError):
            raise
        raise ConfigError(
            f"The database was last used by a newer release of {owner}: its schema is "
            f"'{error.__cause__.argument}'. Install that release."
        ) from None
    return head
