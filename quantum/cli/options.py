"""What several commands share: finding the server, and printing tables."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from quantum.client import Client
from quantum.config import Config
from quantum.errors import ConfigError
from quantum.hints import nearest, one_line, shown
from quantum.server.settings import read_settings

F = TypeVar("F", bound=Callable[..., Any])


class NoAnswer(click.ClickException):
    """For a command that exits 1 when it finds a fault, so that a script can tell the two apart."""

    exit_code = 2


def server_options(command: F) -> F:
    """Adds `config` and `state_dir`."""
    path = click.Path(path_type=Path)
    config = click.option("--config", type=path, metavar="FILE", help="The server's config file.")
    state = click.option("--state-dir", type=path, metavar="DIR", help="The server's state folder.")
    return config(state(command))


def find_server(config: Path | None, state_dir: Path | None) -> tuple[str, str, Path | None]:
    """The URL, token and certificate: by the options, the environment, or the default folder."""
    given = {name: os.getenv(f"QUANTUM_{name}", "") for name in ("URL", "TOKEN", "CA")}
    if config is None and state_dir is None and (given["URL"] or given["TOKEN"]):
        Client.from_env()  # It names whichever is missing.
        return given["URL"], given["TOKEN"], Path(given["CA"]) if given["CA"] else None
    folder = read_settings(Config.read(config), state_dir).folder
    url, certificate = folder.address()
    if not url:
        raise ConfigError(
            f"No server has run in {folder.path}. Start it, give its --state-dir, or set "
            "QUANTUM_URL and QUANTUM_TOKEN."
        )
    if not (token := folder.admin_token()):
        raise ConfigError(
            f"{folder.path} has no admin.token. Replace it with `quantum token reset-admin`."
        )
    return url, token, certificate


def connect(config: Path | None, state_dir: Path | None, timeout: float = 60) -> Client:
    url, token, certificate = find_server(config, state_dir)
    client = Client(url, token, ca=certificate, timeout=timeout)
    return click.get_current_context().with_resource(client)


def find_one(client: Client, kind: str, which: str, **only: str) -> dict[str, Any]:
    """The resource that has this id, or the only one that has this name."""
    found = client.list(kind, only, id=which) or client.list(kind, only, name=which, limit=10)
    if len(found) > 1:
        ids = ", ".join(each["id"] for each in found)
        raise click.ClickException(f"Several {kind}s are named {shown(which)}. Give one of: {ids}")
    if not found:
        names = {each["name"] for each in client.list(kind, only, fields="name", limit=50)} - {""}
        hint = one_line(nearest(which, names))
        raise click.ClickException(f"No {kind} has the name or id {shown(which)}. {hint}")
    return found[0]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never read as markup, and never cut short: scripts read ids from them."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    with (console := Console(width=10_000)).capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        click.echo(line.rstrip())
