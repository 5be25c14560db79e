"""`quantum listener`."""

from pathlib import Path
from urllib.parse import quote

import click

from quantum.cli.options import connect, print_table, server_options


@click.group()
def listener() -> None:
    """See how the enabled listeners are doing."""


@listener.command("list")
@server_options
def list_listeners(config: Path | None, state_dir: Path | None) -> None:
    """List each listener, how many changes it is behind, and its error if it is failing."""
    rows = [
        [each["id"], "resyncing" if each["resyncing"] else each["behind"], each["error"]]
        for each in connect(config, state_dir).list("listener")
    ]
    print_table(["LISTENER", "BEHIND", "ERROR"], rows)


@listener.command()
@click.argument("name")
@server_options
def resync(name: str, config: Path | None, state_dir: Path | None) -> None:
    """Give a listener everything again, in place of the changes that it has yet to hear."""
    path = f"/listeners/{quote(name, safe='')}/resync"
    connect(config, state_dir).request("PUT", path, reply=object)
