"""`quantum port`."""

from pathlib import Path
from typing import Any

import click

from quantum import loader
from quantum.cli.options import connect, find_one, print_table, server_options
from quantum.errors import InstanceNotFound
from quantum.vif import VifDriver

_FORMATS = ("interfaces", "netplan", "cloud-init", "network-data")
_SHOWN = (
    *("id", "name", "network_id", "mac_address", "fixed_ips", "device_id"),
    *("port_security_enabled", "security_groups", "allowed_address_pairs"),
    *("binding:host_id", "binding:vif_type", "status", "status_reason"),
    *("dhcp_state", "dhcp_asked_at"),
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
    found["port_security_enabled"] = str(found["port_security_enabled"]).lower()
    found["security_groups"] = ", ".join(found["security_groups"]) or "none"
    pairs = found["allowed_address_pairs"]
    found["allowed_address_pairs"] = ", ".join(pair["ip_address"] for pair in pairs)
    print_table(["FIELD", "VALUE"], [(key, found[key] or "") for key in _SHOWN if key in found])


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


@port.command("config")
@click.argument("names", metavar="INSTANCE|PORT...", nargs=-1, required=True)
@click.option(
    "--format", "form", type=click.Choice(_FORMATS), default=_FORMATS[0], show_default=True
)
@click.option("--static", is_flag=True, help="Write addresses out, even where there is DHCP.")
@click.option("--project", help="The instance's, if several have one of that name.")
@click.option("--host", help="Likewise.")
@server_options
def network_config(
    names: tuple[str, ...],
    form: str,
    static: bool,
    project: str | None,
    host: str | None,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Print a guest's network config: for the ports with a device_id, or for these ports."""
    client = connect(config, state_dir)
    place = {key: value for key, value in [("project_id", project), ("host", host)] if value}

    def show_for(**which: object) -> None:
        query = {"format": form, "static": static, **place, **which}
        answer = client.request("GET", "/network-config", query=query, reply=dict[str, Any])
        click.echo(answer["network_config"]["content"], nl=False)

    if len(names) == 1:
        try:
            return show_for(instance=names[0])
        except InstanceNotFound:
            if place:
                raise
    elif place:
        raise click.UsageError("--project and --host are for an instance, not for ports.")
    return show_for(port_id=[find_one(client, "port", name)["id"] for name in names])
