"""`quantum plug`, `unplug` and `vifs`."""

import base64
import codecs
import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import click

from quantum.cli.options import connect, find_one, print_table, server_options
from quantum.errors import ServiceUnavailable, Unreachable
from quantum.hints import shown

_MARGIN_SECONDS = 30  # For the server's answer to a time-out to arrive before our own.
_MOST_READ = 1024 * 1024  # Far more than the server takes, so that it is the one to refuse.
_PLUGGED = ("id", "port_id", "mac_address", "device", "addresses")
_LISTED = ("id", "instance", "host", "network_id", "addresses", "status", "status_reason")
_timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, 600, min_open=True),
    default=45,
    metavar="SECONDS",
    show_default=True,
)


@click.command()
@click.argument("instance")
@click.option("--host", required=True, help="Where the guest is.")
@click.option(
    "--network",
    "networks",
    multiple=True,
    help="A name or id. One NIC for each. Default: the plugin's choice.",
)
@click.option("--port", help="An existing port to use, by name or id.")
@click.option(
    "--security-group",
    "groups",
    multiple=True,
    help="A name or id, for the new port. Default: its project's default group.",
)
@click.option("--project", help="The new port's owner. Default: the named network's, or yours.")
@click.option("--hypervisor", help="Must be the host's, or noop to have the NIC only described.")
@click.option("--id", "vif_id", type=click.UUID, help="Given again, it makes no second NIC.")
@click.option(
    "--ssh-key",
    "key_files",
    type=click.File("rb"),
    multiple=True,
    metavar="FILE",
    help="Public keys, one a line, for the guest to read from the metadata service.",
)
@click.option("--user-data", type=click.File("rb"), metavar="FILE", help="Likewise. Up to 64 KiB.")
@click.option("--json", "as_json", is_flag=True, help="Print the API's answer.")
@_timeout
@server_options
def plug(
    instance: str,
    host: str,
    networks: tuple[str, ...],
    port: str | None,
    groups: tuple[str, ...],
    project: str | None,
    hypervisor: str | None,
    vif_id: uuid.UUID | None,
    key_files: tuple[BinaryIO, ...],
    user_data: BinaryIO | None,
    as_json: bool,
    timeout: float,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Give a guest, named by its UUID or unique name, a NIC. Returns once that is wired."""
    client = connect(config, state_dir, timeout + _MARGIN_SECONDS)
    found = [find_one(client, "network", name) for name in networks]
    network_ids = [network["id"] for network in found]
    # Every project has a group named default.
    owner = project or (found and found[0]["project_id"])
    among = {"project_id": owner} if owner else {}
    group_ids = [find_one(client, "security_group", name, **among)["id"] for name in groups]
    several = len(network_ids) > 1
    vif = {
        "id": str(vif_id or uuid.uuid4()),
        "instance": instance,
        "host": host,
        "timeout": timeout,
        "hypervisor": hypervisor,
        "project_id": project,
        "port_id": port and find_one(client, "port", port)["id"],
        "network_ids": network_ids if several else None,
        "network_id": network_ids[0] if len(network_ids) == 1 else None,
        "security_groups": group_ids or None,
        "ssh_keys": [key for file in key_files for key in keys_in(file)] or None,
        "user_data": user_data and base64.b64encode(user_data.read(_MOST_READ)).decode(),
    }
    body = {"vif": {key: value for key, value in vif.items() if value is not None}}
    try:
        answer = client.request("POST", "/vifs", body, reply=dict[str, Any])
    except (Unreachable, ServiceUnavailable) as error:
        raise click.ClickException(
            f"{error} To go on with no second NIC, run this again with --id {vif['id']}"
        ) from None
    if as_json:
        click.echo(json.dumps(answer, indent=2))
        return
    plugged = answer["vifs"] if several else [answer["vif"]]
    _print(plugged, _PLUGGED)
    for each in plugged:
        if not each["live"]:
            click.echo(f"\n{each['device']} will be wired when the guest starts, with this NIC:")
            click.echo(each["nic_description"])


@click.command()
@click.argument("which", metavar="VIF|INSTANCE")
@click.option("--host", help="Only the instance of that name on this host.")
@click.option("--network", help="Only the instance's NICs on this network.")
@click.option("--all", "every", is_flag=True, help="Even if the instance has several.")
@_timeout
@server_options
def unplug(
    which: str,
    host: str | None,
    network: str | None,
    every: bool,
    timeout: float,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Take away a NIC that `quantum plug` gave, and the port if it made one."""
    client = connect(config, state_dir, timeout + _MARGIN_SECONDS)
    only = {"host": host} if host else {}
    only |= {"network_id": find_one(client, "network", network)["id"]} if network else {}
    found = client.list("vif", only, id=which) or client.list("vif", only, instance=which)
    if not found:
        raise click.ClickException(f"No VIF has the id or instance {shown(which)}.")
    # Guests on different hosts may share a name, and --all is for one guest.
    if len(found) > 1 and not (every and len({each["host"] for each in found}) == 1):
        _print(found, _LISTED)
        raise click.ClickException(
            "Several VIFs match. Name one, or use --host, --network or --all."
        )
    for each in found:
        client.request("DELETE", f"/vifs/{each['id']}", query={"timeout": timeout}, reply=object)


@click.command("vifs")
@server_options
def list_vifs(config: Path | None, state_dir: Path | None) -> None:
    """List the NICs that `quantum plug` gave, and why any is still coming or going."""
    _print(connect(config, state_dir).list("vif"), _LISTED)


def keys_in(file: BinaryIO) -> list[str]:
    raw = file.read(_MOST_READ)
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", "replace")
    if "PRIVATE KEY" in text or text.startswith("PuTTY-User-Key-File"):
        raise click.ClickException(f"{file.name} holds a private key. Give the .pub file.")
    keys = [key for line in text.splitlines() if (key := line.strip()) and key[0] != "#"]
    if not keys:
        raise click.ClickException(f"{file.name} holds no key. Give a .pub file.")
    return keys


def _print(vifs: list[dict[str, Any]], columns: Sequence[str]) -> None:
    rows = []
    for vif in vifs:
        addresses = ",".join(fixed["ip_address"] for fixed in vif["fixed_ips"])
        rows.append([addresses if key == "addresses" else vif[key] for key in columns])
    print_table([key.upper() for key in columns], rows)
