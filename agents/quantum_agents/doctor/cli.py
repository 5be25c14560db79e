"""The command."""

import os
from collections import Counter
from pathlib import Path

import click

from quantum.hints import one_line

_DEFAULT = Path("/etc/quantum/agent.conf")
_COLOURS = {"passed": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"The agent's settings. Default {_DEFAULT}, if that exists.",
)
@click.option("--switch", metavar="NAME", help="With no config: linuxbridge (the default) or ovs.")
@click.option(
    "--uplink",
    "uplinks",
    metavar="NAME:DEVICE",
    multiple=True,
    help="With no config: a physical network, and its device. Repeatable.",
)
@click.option(
    "--mtu",
    type=click.IntRange(68, 65535),
    metavar="BYTES",
    help="The MTU that the uplinks, and the device where tunnels end, must have.",
)
def doctor(
    path: Path | None, switch: str | None, uplinks: tuple[str, ...], mtu: int | None
) -> None:
    """Check this host, before or after its agent is set up. It changes nothing."""
    if path and (switch or uplinks):
        raise click.UsageError(
            "--switch and --uplink stand in for a config. Leave them out, or it."
        )
    if any(":" not in each for each in uplinks):
        raise click.UsageError("Give --uplink a physical network and a device, like physnet1:eth1.")
    if not (path or switch or uplinks) and os.path.lexists(_DEFAULT):
        path = _DEFAULT

    from quantum_agents.doctor.checks import examine, planned

    verdicts: Counter[str] = Counter()
    for check, verdict, text in examine(path or planned(switch, uplinks), mtu):
        verdicts[verdict] += 1
        label = click.style(f"{verdict:11}", fg=_COLOURS.get(verdict))
        click.echo(f"{label}  {check:11}  {one_line(text)}")
    if verdicts["warning"] > 1:
        verdicts["warnings"] = verdicts.pop("warning")
    click.echo(", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items())) + ".")
    raise SystemExit(1 if verdicts["failed"] else 0)
