"""`quantum auto-allocation`."""

import json
from pathlib import Path
from typing import Any

import click

from quantum.cli.options import connect, find_one, print_table, server_options

_PATH, _KEY = "/auto-allocation-defaults", "auto_allocation_defaults"
_KINDS = {
    "external_network_id": "network",
    "ipv4_subnetpool_id": "subnetpool",
    "ipv6_subnetpool_id": "subnetpool",
}
_json = click.option("--json", "as_json", is_flag=True, help="Print the API's answer.")


@click.group("auto-allocation")
def auto_allocation() -> None:
    """Show or change what a project's first network is made from."""


@auto_allocation.command()
@_json
@server_options
def show(as_json: bool, config: Path | None, state_dir: Path | None) -> None:
    """Print the defaults."""
    _print(connect(config, state_dir).request("GET", _PATH, reply=dict[str, Any]), as_json)


@auto_allocation.command("set")
@click.option("--network-name")
@click.option("--subnet-name")
@click.option("--router-name")
@click.option("--cidr", help="IPv4, the same for every project. Unset: the default subnet pools.")
@click.option(
    "--external-network",
    "external_network_id",
    help="A name or id. Unset: the default external network.",
)
@click.option("--ipv4-subnetpool", "ipv4_subnetpool_id", help="A name or id, to replace --cidr.")
@click.option("--ipv6-subnetpool", "ipv6_subnetpool_id", help="A name or id, to add IPv6.")
@_json
@server_options
def change(as_json: bool, config: Path | None, state_dir: Path | None, **given: str | None) -> None:
    """Change some of the defaults, on every server at once. An empty value unsets one.

    Networks that are built already stay as they are.
    """
    changes: dict[str, str | None] = {key: text for key, text in given.items() if text is not None}
    if not changes:
        raise click.UsageError("Give at least one default to change.")
    client = connect(config, state_dir)
    for key, text in changes.items():
        if key in _KINDS:
            changes[key] = find_one(client, _KINDS[key], text)["id"] if text else None
        elif key == "cidr":
            changes[key] = text or None
    _print(client.request("PUT", _PATH, {_KEY: changes}, reply=dict[str, Any]), as_json)


def _print(answer: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        print_table(["DEFAULT", "VALUE"], ((key, v or "") for key, v in answer[_KEY].items()))
