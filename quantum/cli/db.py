"""`quantum db`."""

import sys
from pathlib import Path

import click

from quantum.cli.options import server_options
from quantum.config import Config
from quantum.server.settings import ServerSettings, read_settings


def _no_pipe(context: click.Context, parameter: click.Parameter, file: str) -> Path:
    if file == "-":
        raise click.BadParameter("a backup cannot go through a pipe. Name a file.")
    return Path(file)


_FILE = click.argument("file", type=click.Path(dir_okay=False), callback=_no_pipe)


@click.group()
def db() -> None:
    """Back up, restore, upgrade and copy the server's database."""


def _server(config: Path | None, state_dir: Path | None) -> tuple[Config, ServerSettings]:
    parsed = Config.read(config)
    return parsed, read_settings(parsed, state_dir)


@db.command()
@_FILE
@server_options
def backup(file: Path, config: Path | None, state_dir: Path | None) -> None:
    """Write a snapshot of the database to a new FILE. The server may be running."""
    from quantum.server import maintenance

    maintenance.back_up(*_server(config, state_dir), file)
    click.echo(f"Backed up to {click.format_filename(file)}.")


@db.command()
@_FILE
@server_options
def restore(file: Path, config: Path | None, state_dir: Path | None) -> None:
    """Put a backup into the server's database, which must be absent or empty."""
    from quantum.server import maintenance

    maintenance.restore(*_server(config, state_dir), file)
    click.echo("Restored. Start the server, and its hosts will follow.")


@db.command()
@server_options
def upgrade(config: Path | None, state_dir: Path | None) -> None:
    """Bring the schema, and the plugins', up to date. A server does this too as it starts."""
    from quantum.server import maintenance

    for plugin, (old, new) in maintenance.upgrade(*_server(config, state_dir)).items():
        done = f"already at {new}" if old == new else f"upgraded from {old or 'nothing'} to {new}"
        click.echo(f"{f'Plugin {plugin}' if plugin else 'Quantum'}: {done}.")


@db.command()
@click.argument("target", metavar="URL|-")
@server_options
def copy(target: str, config: Path | None, state_dir: Path | None) -> None:
    """Copy a stopped server's SQLite database into an empty PostgreSQL one.

    With -, read the URL from standard input, which keeps its password off the command line.
    """
    from quantum.server import maintenance

    url = sys.stdin.readline().removeprefix("\ufeff") if target == "-" else target
    count = maintenance.copy(*_server(config, state_dir), url.strip())
    click.echo(f"Copied {count} rows. Set `database` under [server] to that URL, and start it.")
