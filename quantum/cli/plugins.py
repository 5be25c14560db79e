"""`quantum plugins`."""

import click

from quantum import loader
from quantum.cli.options import print_table
from quantum.errors import LoadError
from quantum.plugin import Listener, Plugin
from quantum.vif import VifDriver

# The agent's switch contract is its own, so here a switch need only load.
_CONTRACTS: dict[str, type] = {
    loader.PLUGINS: Plugin,
    loader.LISTENERS: Listener,
    loader.VIF_DRIVERS: VifDriver,
    loader.SWITCHES: object,
}


@click.command()
def plugins() -> None:
    """List the installed plugins, listeners, VIF drivers and switches."""
    rows = []
    for group, contract in _CONTRACTS.items():
        for name, entry in sorted(loader.installed(group).items()):
            try:
                about = (loader.load(group, name, contract).__doc__ or "").strip().split("\n")[0]
            except LoadError as error:
                about = f"UNUSABLE: {error}"
            source = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
            rows.append([loader.NOUNS[group], name, source, about])
    print_table(["KIND", "NAME", "FROM", "ABOUT"], rows)
