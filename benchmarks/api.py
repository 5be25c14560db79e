"""The API beside real Neutron: the same requests to each server in turn."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import servers
from benchmarks.measuring import CACHE, ON_DISK, memory_mib
from benchmarks.report import Report, Table, Verdict, number
from benchmarks.workload import CREATE_PORT, GET_A_NETWORK, ApiBench, Result

PEER = "Neutron"
TARGETS = {CREATE_PORT: ("Create a port", 50), GET_A_NETWORK: ("Get me a network", 50)}
OPTIONS = [
    click.Option(["--count"], type=click.IntRange(1, 1000), default=50, help="Requests a step."),
    click.Option(["--bulks"], type=click.IntRange(0, 100), default=10, help="Bulks of 100 ports."),
    click.Option(
        ["--peer"],
        type=click.Path(file_okay=False, path_type=Path),
        default=CACHE / "peer-neutron",
        help="Where Neutron is installed, or will be.",
    ),
]


class ApiRun(NamedTuple):
    steps: Mapping[str, Result]
    memory_mib: float  # At the end, the database's included.


def run(count: int, bulks: int, peer: Path) -> Report:
    runs = {}
    with tempfile.TemporaryDirectory(prefix="quantum-bench-", dir=ON_DISK) as folder:
        contenders = {
            PEER: servers.neutron(Path(folder, "neutron"), peer),
            "Quantum on SQLite": servers.quantum(Path(folder, "sqlite")),
            "Quantum on PostgreSQL": servers.quantum_on_postgresql(Path(folder, "postgresql")),
        }
        for name, start in contenders.items():
            click.echo(f"Timing the API of {name}...", err=True)
            with start as server:
                runs[name] = ApiRun(ApiBench(server).run(count, bulks), memory_mib(server.pids))
    verdicts = [
        Verdict(f"{title}, {name}", f"at least {least}x Neutron", f"{ratio:.1f}x", ratio >= least)
        for step, (title, least) in TARGETS.items()
        for name in _ours(runs)
        for ratio in [_ratio(runs, name, step)]
    ]
    return Report(verdicts, [_latencies(runs), _costs(runs)])


def _latencies(api: Mapping[str, ApiRun]) -> Table:
    rows = []
    for step, peer in api[PEER].steps.items():
        row = [step, str(peer.timing.samples), number(peer.timing.median_ms)]
        for name in _ours(api):
            median = api[name].steps[step].timing.median_ms
            row += [number(median), f"{_ratio(api, name, step):.0f}x"]
        rows.append(row)
    ours = [title for name in _ours(api) for title in (name, "Faster")]
    caption = "Median ms, and how many times faster than Neutron."
    return Table(caption, ["Step", "Requests", PEER, *ours], rows)


def _costs(api: Mapping[str, ApiRun]) -> Table:
    def cell(result: Result) -> str:
        return " / ".join(map(number, (result.timing.p99_ms, result.per_second, result.cpu_ms)))

    rows = [[step, *(cell(run.steps[step]) for run in api.values())] for step in api[PEER].steps]
    rows.append(["memory at the end, MiB", *(number(run.memory_mib) for run in api.values())])
    return Table("p99 ms / requests a second / CPU ms a request.", ["Step", *api], rows)


def _ours(api: Mapping[str, ApiRun]) -> list[str]:
    return [name for name in api if name != PEER]


def _ratio(api: Mapping[str, ApiRun], name: str, step: str) -> float:
    return api[PEER].steps[step].timing.median_ms / api[name].steps[step].timing.median_ms
