"""Brings the core's tables, and each plugin's, up to date."""

from collections.abc import Mapping
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script.revision import ResolutionError
from alembic.util import CommandError

from quantum.db.transaction import Tx
from quantum.errors import ConfigError

_SCRIPTS = Path(__file__).with_name("migrations")


def upgrade(tx: Tx, plugins: Mapping[str, Path]) -> None:
    """All in the caller's transaction, so a failure leaves the old schema whole."""
    tx.take_its_time()
    tx.lock("migrations")
    _upgrade(tx, "Quantum", _SCRIPTS / "versions", "alembic_version")
    for name, folder in plugins.items():
        _upgrade(tx, f"the plugin '{name}'", folder, f"alembic_version_{name}")


def _upgrade(tx: Tx, owner: str, versions: Path, version_table: str) -> None:
    if not versions.is_dir():
        raise ConfigError(f"The migrations of {owner} are not at {versions}. Install it again.")
    config = Config(attributes={"connection": tx.connection, "version_table": version_table})
    config.set_main_option("path_separator", "newline")
    for option, path in (("script_location", _SCRIPTS), ("version_locations", versions)):
        config.set_main_option(option, str(path).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        if not isinstance(error.__cause__, ResolutionError):
            raise
        raise ConfigError(
            f"The database was last used by a newer release of {owner}: its schema is "
            f"'{error.__cause__.argument}'. Install that release."
        ) from None
