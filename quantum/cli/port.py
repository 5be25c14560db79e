"""`quantum port`."""

from pathlib import Path

import click

from quantum import loader
from quantum.cli.options import connect, find_one, print_table, server_options
from quantum.vif import VifDriver

_SHOWN = (
    *("id", "name", "network_id", "mac_address", "fixed_ips", "device_id"),
    *("binding:host_id", "binding:vif_type", "status", "status_reason"),
)


@click.group()
def port() -> None:
    """See why a port is down, or describe it for a guest that you start yourself."""


@port.command()
@click.argument("name", metavar="PORT")
@server_options
def show(name: str, config: Path | None, state_dir: Path | None) -> None:
    """Print where a port is and how it stands, with the reason that `openstack` leaves out."""
    found = find_one(connect(config, state_dir), "port", name)
    found["fixed_ips"] = ", ".join(fixed["ip_address"] for fixed in found["fixed_ips"])
    print_table(["FIELD", "VALUE"], [(key, found[key]) for key in _SHOWN if key in found])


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
