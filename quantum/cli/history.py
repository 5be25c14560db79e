"""`quantum history`."""

import re
from pathlib import Path
from urllib.parse import quote

import click
import msgspec

from quantum.cli.options import connect, find_one, print_table, server_options
from quantum.model.history import DEFAULT_LIMIT, MAX_LIMIT, History, Tenure

_ID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_HEADINGS = ("SINCE", "UNTIL", "PROJECT", "NETWORK", "AS", "PORT", "NAME", "MAC", "DEVICE")


@click.command()
@click.argument("address")
@click.option("--at", metavar="TIME", help="Only then: 2030-01-02T03:04:05, or a day. In UTC.")
@click.option("--network", metavar="NAME|ID", help="Only on this network. A deleted one by its id.")
@click.option(
    "--limit", type=click.IntRange(1, MAX_LIMIT), default=DEFAULT_LIMIT, show_default=True
)
@click.option("--json", "as_json", is_flag=True, help="Print the API's answer.")
@server_options
def history(
    address: str,
    at: str | None,
    network: str | None,
    limit: int,
    as_json: bool,
    config: Path | None,
    state_dir: Path | None,
) -> None:
    """Show who has held a fixed or floating address, the latest first."""
    if not (address := address.strip()) or "/" in address:
        raise click.UsageError("Give one address, with no prefix length, like 10.0.0.5.")
    client = connect(config, state_dir)
    if network is not None and not re.fullmatch(_ID, network):
        network = find_one(client, "network", network)["id"]
    given = {"at": at, "network_id": network, "limit": limit}
    query = {name: value for name, value in given.items() if value is not None}
    path = f"/address-history/{quote(address, safe='')}"
    found = client.request("GET", path, query=query, reply=dict[str, History])["address_history"]
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(found)))
    elif not found.tenures:
        click.echo(
            f"No holder of {address} is known{' at that time' if at else ''}. History is kept for "
            f"{found.kept_days:g} days, and only an admin sees other projects'."
        )
    else:
        print_table(_HEADINGS, map(_row, found.tenures))
        if found.more:
            click.echo("There are earlier ones. Raise --limit, or give --at.", err=True)


def _row(tenure: Tenure) -> list[str]:
    use = "fixed"
    if tenure.floatingip_id:
        use = f"floating, to {tenure.fixed_ip_address}" if tenure.port_id else "floating, unused"
    place = (tenure.since, tenure.until or "now", tenure.project_id, tenure.network_id, use)
    holder = (tenure.port_id, tenure.port_name, tenure.mac_address, tenure.device_id)
    return [cell or "-" for cell in (*place, *holder)]
