"""A cloud of a thousand simulated agents, on two real servers and PostgreSQL."""

import asyncio
import gc
import resource
import statistics
import tempfile
from pathlib import Path

import click
from sqlalchemy import make_url

from benchmarks.measuring import ON_DISK, BenchError, Timing
from benchmarks.report import Report, Table, Verdict, number
from benchmarks.scale.blocks import Shape
from benchmarks.scale.cloud import Cloud
from benchmarks.scale.stages import AFRESH, RESTART, Churn, Effort, Figures, Stages, Storm
from quantum.model.hoststate import MAX_WAIT_SECONDS
from tests.support.postgres import Postgres

OPTIONS = [
    click.Option(
        ["--hosts"],
        type=click.IntRange(20, 1020),  # More would need more VLANs than there are.
        default=1000,
        help="Simulated hosts, in tens. Each brings 4 networks and 100 ports.",
    ),
    click.Option(
        ["--changes"],
        type=click.IntRange(2, 10_000),
        default=300,
        help="Changes that are followed to their hosts, at full size.",
    ),
]
ROUNDS = 5
MOST_GROWTH = 1.5
MOST_DELAY_MS = 100
MOST_WAIT_MS = 2000  # A client's patience, after which it asks whether the server is well.
MOST_MEMORY = 1.05
LARGER = 10_000


def run(hosts: int, changes: int) -> Report:
    if hosts % 10:
        raise BenchError(f"--hosts must be in tens, such as {round(hosts, -1)}.")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()  # A pass over a thousand hosts' states would be timed as the servers' delay.
    try:
        with (
            tempfile.TemporaryDirectory(prefix="quantum-bench-", dir=ON_DISK) as folder,
            Postgres(ON_DISK, durable=True) as postgres,
        ):
            work = measure(Path(folder), postgres, Shape(hosts), changes // 2)
            return as_report(asyncio.run(work))
    finally:
        gc.enable()


async def measure(
    folder: Path,
    postgres: Postgres,
    shape: Shape,
    pairs: int,
    rounds: int = ROUNDS,
    idle_seconds: float = MAX_WAIT_SECONDS,
) -> Figures:
    url = postgres.new_database()
    cloud = Cloud(folder, url)
    try:
        await cloud.start_servers()
        with postgres.connect(make_url(url).database) as db:
            return await Stages(cloud, db, postgres.pid).run(shape, pairs, rounds, idle_seconds)
    except asyncio.CancelledError:
        if cloud.failure is None:
            raise
        raise BenchError(f"An agent failed: {cloud.failure!r}") from cloud.failure
    finally:
        await cloud.stop()


def as_report(figures: Figures) -> Report:
    small, large, idle, memory = figures.small, figures.large, figures.idle, figures.memory_mib
    growth = _create_ms(large) / _create_ms(small)
    delay = Timing.of(change.own_host for change in large.changes).p99_ms
    verdicts = [
        Verdict(
            f"Create a bound port among {large.ports:,}",
            f"at most {MOST_GROWTH}x among {small.ports:,}",
            f"{growth:.2f}x",
            growth <= MOST_GROWTH,
        ),
        Verdict(
            f"A change reaches its host, of {figures.agents:,}",
            f"{MOST_DELAY_MS} ms, p99",
            f"{number(delay)} ms",
            delay <= MOST_DELAY_MS,
        ),
        *(
            Verdict(
                f"{name}: the API",
                f"no error, {MOST_WAIT_MS:,} ms at worst",
                f"{storm.errors} errors, {number(storm.worst_ms)} ms",
                not storm.errors and storm.worst_ms <= MOST_WAIT_MS,
            )
            for name, storm in figures.storms.items()
        ),
        Verdict(
            f"Servers' memory, over {len(memory)} rounds",
            f"at most {MOST_MEMORY}x the first",
            f"{memory[-1] / memory[0]:.2f}x",
            memory[-1] / memory[0] <= MOST_MEMORY,
        ),
    ]
    sizes = f"{figures.agents:,} agents and {figures.networks:,} networks"
    shares = (f"{part / idle.elapsed:.1%}" for part in (idle.servers, idle.database))
    tables = [
        Table(
            "Ports made and deleted, one at a time: ms from sending the request, median / p99.",
            ["Among", "Create", "At its host", "At the last host", "Hosts told", "CPU a change"],
            [_churn_row(small), _churn_row(large)],
        ),
        Table(
            f"With {sizes}: seconds until all are in step, and the API's ms meanwhile.",
            ["Event", "In step", "CPU", "Simulator's", "Read", "Write", "Worst", "Agents' retries"],
            [_storm_row(*each) for each in figures.storms.items()],
        ),
        Table(
            "At rest.",
            ["Servers, of a core", "PostgreSQL", "Both servers' MiB, after each round"],
            [[*shares, ", ".join(map(number, memory))]],
        ),
        Table(
            "What one host costs the servers and the database, and so what many would.",
            ["For", "One host", f"{LARGER:,} hosts"],
            _unit_rows(figures),
        ),
    ]
    return Report(verdicts, tables)


def _unit_rows(figures: Figures) -> list[list[str]]:
    resting = figures.idle.cpu / figures.idle.elapsed

    def each_ms(effort: Effort, count: int) -> float:
        return (effort.cpu - resting * effort.elapsed) * 1000 / count

    def crowd(name: str) -> list[str]:
        ms = each_ms(figures.storms[name].effort, figures.agents)
        return [f"{number(ms)} CPU ms", f"{number(ms * LARGER / 1000)} CPU s"]

    rest_ms = resting * 1000 / figures.agents
    told_ms = each_ms(figures.large.effort, sum(each.hosts for each in figures.large.changes))
    mib = (figures.memory_mib[-1] - figures.small_mib) / figures.agents
    return [
        ["A second at rest", f"{number(rest_ms)} CPU ms", f"{rest_ms * LARGER / 1000:.1f} cores"],
        ["A change that it is told of", f"{number(told_ms)} CPU ms", "The same"],
        ["Returning with a cursor", *crowd(RESTART)],
        ["Starting with no state", *crowd(AFRESH)],
        ["Servers' memory", f"{number(mib * 1024)} KiB", f"{number(mib * LARGER)} MiB"],
    ]


def _create_ms(churn: Churn) -> float:
    return Timing.of(change.answered for change in churn.creates).median_ms


def _churn_row(churn: Churn) -> list[str]:
    timings = (
        Timing.of(change.answered for change in churn.creates),
        Timing.of(change.own_host for change in churn.changes),
        Timing.of(change.last_host for change in churn.changes),
    )
    return [
        f"{churn.ports:,} ports",
        *(f"{number(each.median_ms)} / {number(each.p99_ms)}" for each in timings),
        number(statistics.mean(change.hosts for change in churn.changes)),
        number(churn.effort.cpu * 1000 / len(churn.changes)),
    ]


def _storm_row(name: str, storm: Storm) -> list[str]:
    effort, medians = storm.effort, (storm.reads.median_ms, storm.writes.median_ms)
    values = (effort.elapsed, effort.cpu, effort.simulator, *medians, storm.worst_ms)
    return [name, *map(number, values), str(storm.retries)]
