"""The API beside real Neutron: the same requests to each server in turn."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import chart, servers, workload
from benchmarks.measuring import CACHE, ON_DISK, memory_mib
from benchmarks.report import Report, Table, Verdict, number

PEER, DATABASES = "Neutron", ("SQLite", "PostgreSQL")
TARGETS = {
    workload.CREATE: 50,
    workload.CONTENDED: 30,
    workload.SHOW: 20,
    workload.LIST: 30,
    workload.BULK: 200,
    workload.GET_A_NETWORK: 50,
}
"""How many times faster than the peer each of these steps must be."""
MEMORY, LESS_MEMORY = "Memory", 4
OPTIONS = [
    click.Option(["--count"], type=click.IntRange(1, 1000), default=50, help="Requests a step."),
    click.Option(["--bulks"], type=click.IntRange(0, 10), default=5, help="Bulks of 100 ports."),
    click.Option(
        ["--peer"],
        type=click.Path(file_okay=False, path_type=Path),
        default=CACHE / "peer-neutron",
        help="Where Neutron is installed, or will be.",
    ),
]


class Run(NamedTuple):
    steps: Mapping[str, workload.Result]
    memory_mib: float  # At the end, the database's included.


Runs = Mapping[str, Run]


def run(count: int, bulks: int, peer: Path) -> Report:
    runs = {}
    with tempfile.TemporaryDirectory(prefix="quantum-bench-", dir=ON_DISK) as folder:
        contenders = (
            servers.neutron(Path(folder, "neutron"), peer),
            servers.quantum(Path(folder, "sqlite")),
            servers.quantum_on_postgresql(Path(folder, "postgresql")),
        )
        for name, start in zip((PEER, *DATABASES), contenders, strict=True):
            click.echo(f"Timing the API: {name}...", err=True)
            with start as server:
                steps = workload.ApiBench(server).run(count, bulks)
                runs[name] = Run(steps, memory_mib(server.pids))
    return compare(runs)


def compare(runs: Runs) -> Report:
    groups = [
        chart.Group(step, least, [_faster(runs, name, step) for name in DATABASES])
        for step, least in TARGETS.items()
        if step in runs[PEER].steps
    ]
    verdicts = [
        Verdict(f"{step}, {name}", f"at least {least}x Neutron", f"{ratio:.1f}x", ratio >= least)
        for step, least, ratios in groups
        for name, ratio in zip(DATABASES, ratios, strict=True)
    ]
    less = [runs[PEER].memory_mib / runs[name].memory_mib for name in DATABASES]
    target = f"at most {1 / LESS_MEMORY:.0%} of Neutron's"
    verdicts += [
        Verdict(f"{MEMORY}, {name}", target, f"{1 / ratio:.1%}", ratio >= LESS_MEMORY)
        for name, ratio in zip(DATABASES, less, strict=True)
    ]
    title = "How many times faster than Neutron, or smaller (logarithmic scale)"
    picture = chart.bars(title, DATABASES, [*groups, chart.Group(MEMORY, LESS_MEMORY, less)])
    return Report(verdicts, [_latencies(runs), _costs(runs)], {"performance.svg": picture})


def _latencies(runs: Runs) -> Table:
    rows = []
    for step, peer in runs[PEER].steps.items():
        row = [step, str(peer.timing.samples), number(peer.timing.median_ms)]
        for name in DATABASES:
            median = runs[name].steps[step].timing.median_ms
            row += [number(median), f"{_faster(runs, name, step):.0f}x"]
        rows.append(row)
    ours = [title for name in DATABASES for title in (f"Quantum on {name}", "Faster")]
    caption = "Median ms, and how many times faster than Neutron."
    return Table(caption, ["Step", "Requests", PEER, *ours], rows)


def _costs(runs: Runs) -> Table:
    def cell(result: workload.Result) -> str:
        return " / ".join(map(number, (result.timing.p99_ms, result.per_second, result.cpu_ms)))

    rows = [[step, *(cell(run.steps[step]) for run in runs.values())] for step in runs[PEER].steps]
    rows.append(["Memory at the end, MiB", *(number(run.memory_mib) for run in runs.values())])
    header = ["Step", PEER, *(f"Quantum on {name}" for name in DATABASES)]
    return Table("p99 ms / requests a second / CPU ms a request.", header, rows)


def _faster(runs: Runs, name: str, step: str) -> float:
    """Several clients are judged by how many requests are served, and one by its wait."""
    ours, theirs = runs[name].steps[step], runs[PEER].steps[step]
    if step == workload.CONTENDED:
        return ours.per_second / theirs.per_second
    return theirs.timing.median_ms / ours.timing.median_ms
