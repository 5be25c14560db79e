"""`quantum port`."""

from pathlib import Path

import click

from quantum import loader
from quantum.cli.options import connect, find_one, server_options
from quantum.vif import VifDriver


@click.group()
def port() -> None:
    """Describe a port for a guest that you start yourself."""


@port.command()
@click.argument("name", metavar="PORT")
@server_options
def xml(name: str, config: Path | None, state_dir: Path | None) -> None:
    """Print the <interface> to paste into a libvirt domain. PORT is a name or id."""
    client = connect(config, state_dir)
    found = find_one(client, "port", name)
    vif = client.vif(found["id"])
    # Not by load_driver, which insists on the hypervisor's SDK: a description needs none.
    kind = loader.load(loader.VIF_DRIVERS, "libvirt", VifDriver)
    click.echo(kind(kind.Settings()).describe(vif))
    if not vif.host and not client.get("network", vif.network_id).get("adoptable", True):
        click.echo(
            "Note: no host will wire this port, as it is not bound and its network is not "
            f"adoptable. Run `openstack port set --host HOST {vif.port_id}`.",
            err=True,
        )
