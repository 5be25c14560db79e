"""`quantum status`."""

from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from quantum.cli.options import NoAnswer, connect, print_table, server_options
from quantum.errors import QuantumError
from quantum.hints import one_line
from quantum.model.overview import GuestPorts, HostHealth, Overview, RangeUsage, SubnetUsage

_ROWS = 5


@click.command()
@click.option("--project", metavar="NAME", help="Default: all for an admin, else the token's own.")
@click.option("--json", "as_json", is_flag=True, help="Print every host and subnet, as JSON.")
@server_options
def status(project: str | None, as_json: bool, config: Path | None, state_dir: Path | None) -> None:
    """Show the cloud at a glance: what needs attention, and what is fullest.

    It exits 0 if nothing needs attention, 1 if something does, and 2 if it cannot ask.
    """
    query = {} if project is None else {"project_id": project}
    try:
        client = connect(config, state_dir)
        found = client.request("GET", "/status", query=query, reply=dict[str, Overview])["status"]
        if as_json:
            click.echo(msgspec.json.format(msgspec.json.encode(found)))
        else:
            only = {**query, "state": "down", "limit": _ROWS}
            down = client.request("GET", "/status/ports", query=only, reply=dict[str, GuestPorts])
            _show(found, down["found"])
            click.echo(f"\nMore at {client.url}/status")
    except QuantumError as error:
        raise NoAnswer(str(error)) from error
    except UnicodeError:
        raise NoAnswer("The project's name is not valid UTF-8. Correct it.") from None
    click.get_current_context().exit(1 if found.attention else 0)


def _show(found: Overview, down: GuestPorts) -> None:
    for line in found.attention:
        click.secho(one_line(line), fg="red", bold=True)
    if not found.attention:
        click.secho("Nothing needs attention.", fg="green", bold=True)
    if found.project_id and not (found.networks or found.routers or any(found.ports.values())):
        click.secho("This project has nothing. Is its name spelt right?", fg="yellow")
    states = ", ".join(f"{count:,} {state}" for state, count in found.ports.items() if count)
    lines = {
        "Project": "all" if found.project_id is None else one_line(found.project_id),
        "Networks": f"{found.networks:,}",
        "Routers": f"{found.routers:,}",
        "Ports": states or "0",
    }
    if found.hosts is not None:
        lines["Hosts"] = (
            f"{sum(host.alive for host in found.hosts):,} of {len(found.hosts):,} alive"
        )
    click.echo()
    for label, text in lines.items():
        click.echo(f"{label:<10}{text}")

    hosts = [row for host in found.hosts or () if (row := _unwell(host))]
    _table(["HOST", "PROBLEM"], hosts, len(hosts))
    reasons = [] if found.hosts is None else ["REASON"]
    ports = [
        [port.name or port.instance, port.id, *([port.reason] if reasons else [])]
        for port in down.ports
    ]
    _table(["DOWN", "PORT", *reasons], ports, down.total)
    for heading, spaces in (("RANGE", found.ranges or ()), ("SUBNET", found.subnets)):
        _table([heading, "USED", "OF", "FULL"], [_room(each) for each in spaces], len(spaces))


def _unwell(host: HostHealth) -> list[str]:
    if not host.alive:
        return [host.name, f"Silent for {host.silent_seconds:,} s."]
    return [host.name, " ".join(host.problems)] if host.problems else []


def _room(space: RangeUsage | SubnetUsage) -> list[str]:
    size = f"{space.size:,}" if space.size < 10**9 else f"{space.size:.1e}"
    percent = 100 * space.used // space.size if space.size else None
    full = "no pool" if percent is None else "<1%" if space.used and not percent else f"{percent}%"
    return [space.label, f"{space.used:,}", size, full]


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]], total: int) -> None:
    if rows:
        click.echo()
        print_table(headings, rows[:_ROWS])
    if total > _ROWS:
        click.echo(f"... and {total - _ROWS:,} more")
