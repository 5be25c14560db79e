"""Runs the benchmarks, one server at a time, and prints their tables."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypeVar

import click
import msgspec

from benchmarks import report, servers
from benchmarks.api import ApiBench
from benchmarks.failover import Outage
from benchmarks.filters import FilterCost
from benchmarks.first_packet import FirstPacket
from benchmarks.measuring import ON_DISK, BenchError, memory_mib
from benchmarks.why import Answers

T = TypeVar("T")

CHECKOUT = Path(__file__).parent.parent
CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantum"


@click.command(context_settings={"show_default": True})
@click.option(
    "--only",
    type=click.Choice(["api", "taps", "failover", "filters", "why"]),
    help="Run just this.",
)
@click.option("--count", type=click.IntRange(1, 1000), default=50, help="Requests in each step.")
@click.option("--bulks", type=click.IntRange(0, 100), default=10, help="Bulks of 100 ports.")
@click.option("--taps", type=click.IntRange(1, 400), default=50, help="Taps on each switch.")
@click.option("--kills", type=click.IntRange(1, 100), default=10, help="Failovers on each switch.")
@click.option(
    "--peer",
    type=click.Path(file_okay=False, path_type=Path),
    default=CACHE / "peer-neutron",
    help="Where Neutron is installed, or will be.",
)
@click.option("--write-docs", is_flag=True, help="Put the tables in docs/performance.md too.")
def main(
    only: str | None, count: int, bulks: int, taps: int, kills: int, peer: Path, write_docs: bool
) -> None:
    """Measure the API beside real Neutron, a new tap's first packet, failover, filters and why."""
    if only and write_docs:
        raise click.UsageError("The page holds every benchmark: leave out --only.")
    try:
        with tempfile.TemporaryDirectory(prefix="quantum-bench-", dir=ON_DISK) as name:
            machine = report.describe_machine(Path(name))
            # The labs go first: they may ask for a password, and the API's part is long.
            packets = _first_packets(taps) if only in (None, "taps") else []
            outages = _outages(kills) if only in (None, "failover") else []
            filters = _filters() if only in (None, "filters") else []
            whys = _whys() if only in (None, "why") else []
            api = _api(Path(name), peer, count, bulks) if only in (None, "api") else {}
        figures = report.render(machine, api, packets, outages, filters, whys)
        click.echo(f"\n{figures}")
        if write_docs:
            report.write_into(CHECKOUT / "docs" / "performance.md", figures)
    except (BenchError, subprocess.CalledProcessError) as error:
        raise click.ClickException(str(error)) from None


def _api(folder: Path, peer: Path, count: int, bulks: int) -> dict[str, report.ApiRun]:
    contenders = {
        report.PEER: servers.neutron(folder / "neutron", peer),
        "Quantum on SQLite": servers.quantum(folder / "sqlite"),
        "Quantum on PostgreSQL": servers.quantum_on_postgresql(folder / "postgresql"),
    }
    runs = {}
    for name, start in contenders.items():
        click.echo(f"Timing the API of {name}...", err=True)
        with start as server:
            runs[name] = report.ApiRun(ApiBench(server).run(count, bulks), memory_mib(server.pids))
    return runs


def _first_packets(taps: int) -> list[FirstPacket]:
    launchers = {"ovs": ["scripts/as-root.sh"], "linuxbridge": ["scripts/with-module.sh", "8021q"]}
    runs = []
    for switch, launcher in launchers.items():
        click.echo(f"Timing {taps} new taps on {switch}...", err=True)
        command = [*launcher, sys.executable, "-m", "benchmarks.first_packet", switch, str(taps)]
        output = subprocess.check_output(command, cwd=CHECKOUT)
        runs.append(msgspec.json.decode(output, type=FirstPacket))
    return runs


def _on_each_switch(kind: type[T], doing: str, name: str, *arguments: str) -> list[T]:
    """Run the module with this name, as root."""
    runs = []
    for switch in ("ovs", "linuxbridge"):
        click.echo(f"{doing} on {switch}...", err=True)
        module = [sys.executable, "-m", f"benchmarks.{name}", switch, *arguments]
        output = subprocess.check_output(["scripts/as-root.sh", *module], cwd=CHECKOUT)
        runs.append(msgspec.json.decode(output, type=kind))
    return runs


def _outages(kills: int) -> list[Outage]:
    doing = f"Killing a router's active host {kills} times"
    return _on_each_switch(Outage, doing, "failover", str(kills))


def _filters() -> list[FilterCost]:
    return _on_each_switch(FilterCost, "Measuring security groups", "filters")


def _whys() -> list[Answers]:
    return _on_each_switch(Answers, "Timing quantum why", "why")


if __name__ == "__main__":
    main()
