"""The results as Markdown, laid out to be read in a terminal too."""

import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.api import CREATE_PORT, GET_A_NETWORK, Result
from benchmarks.failover import Outage
from benchmarks.filters import LARGE, SMALL, FilterCost
from benchmarks.first_packet import FirstPacket
from benchmarks.measuring import BenchError, Timing
from benchmarks.why import Answers

PEER = "Neutron"
API_TARGETS = {CREATE_PORT: ("Create a port", 30), GET_A_NETWORK: ("Get me a network", 50)}
"""For a step: its title, and how many times faster than the peer it must be."""
FIRST_PACKET_MS = 100
FAILOVER_MS = 1000
FILTERED_SHARE = 0.8
JOIN_RATIO = 1.5
WHY_SECONDS = 5
BEGIN, END = "<!-- figures: written by make bench -->", "<!-- end of figures -->"


class ApiRun(NamedTuple):
    steps: Mapping[str, Result]
    memory_mib: float  # At the end, the database's included.


def render(
    machine: str,
    api: Mapping[str, ApiRun],
    taps: Sequence[FirstPacket],
    outages: Sequence[Outage],
    filters: Sequence[FilterCost],
    whys: Sequence[Answers],
) -> str:
    """`api` has a run for `PEER` and for each of Quantum's databases, or none at all."""
    parts = [machine, _targets(api, taps, outages, filters, whys)]
    if api:
        parts += ["API: median ms, and how many times faster than Neutron.", _latencies(api)]
        parts += ["API: p99 ms / requests a second / CPU ms a request.", _costs(api)]
    if taps:
        parts += ["A new tap's first packet, in ms.", _first_packets(taps)]
    if outages:
        parts += ["Failover: how long traffic stops, in ms.", _outages(outages)]
    if filters:
        parts += ["TCP between two guests of a host, in Mbit/s.", _streams(filters)]
        parts += ["A port joins a remote group: what it costs a host, in ms.", _joins(filters)]
    if whys:
        parts += ["`quantum why`: from the command's start to its end, in s.", _whys(whys)]
    return "\n\n".join(parts)


def write_into(page: Path, figures: str) -> None:
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchError(f"{page} needs the lines {BEGIN} and {END} around its figures.")
    page.write_text(f"{before}{BEGIN}\n\n{figures}\n\n{END}{after}")


def describe_machine(folder: Path) -> str:
    """The machine as it is before a run. `folder` is on the disk that the databases will use."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB; {system}, Linux {platform.release()}, "
        f"Python {platform.python_version()}.\n"
        f"A 4 KiB write reaches the disk in {_number(_disk_sync(folder).median_ms)} ms. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _disk_sync(folder: Path) -> Timing:
    seconds = []
    with (folder / "sync-probe").open("wb", buffering=0) as file:
        for _ in range(50):
            began = time.perf_counter()
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fdatasync(file.fileno())
            seconds.append(time.perf_counter() - began)
    return Timing.of(seconds)


def _targets(
    api: Mapping[str, ApiRun],
    taps: Sequence[FirstPacket],
    outages: Sequence[Outage],
    filters: Sequence[FilterCost],
    whys: Sequence[Answers],
) -> str:
    rows = []
    for step, (title, least) in API_TARGETS.items():
        for name in _ours(api):
            ratio, target = _ratio(api, name, step), f"at least {least}x Neutron"
            rows.append([f"{title}, {name}", target, f"{ratio:.1f}x", _verdict(ratio >= least)])
    for run in taps:
        median = run.by_agent.median_ms
        target = f"{FIRST_PACKET_MS} ms, median"
        met = median <= FIRST_PACKET_MS
        rows.append([f"First packet, {_label(run)}", target, f"{median:.1f} ms", _verdict(met)])
    for outage in outages:
        worst, target = outage.longest_ms, f"under {FAILOVER_MS:,} ms, longest"
        verdict = _verdict(worst < FAILOVER_MS)
        rows.append([f"Failover, {_label(outage)}", target, f"{_number(worst)} ms", verdict])
    for cost in filters:
        share, target = cost.tcp.one_filter / cost.tcp.bare, f"{FILTERED_SHARE:.0%} of bare"
        verdict = _verdict(share >= FILTERED_SHARE)
        rows.append([f"Filtered TCP, {_label(cost)}", target, f"{share:.0%}", verdict])
    for cost in filters:
        ratio = cost.large.cpu_ms / cost.small.cpu_ms
        what, target = f"Join a group of {LARGE:,}", f"at most {JOIN_RATIO}x one of {SMALL}"
        verdict = _verdict(ratio <= JOIN_RATIO)
        rows.append([f"{what}, {_label(cost)}", target, f"{ratio:.2f}x", verdict])
    for answers in whys:
        worst, target = max(answers.seconds.values()), f"within {WHY_SECONDS} s, longest"
        verdict = _verdict(worst <= WHY_SECONDS)
        rows.append([f"quantum why, {_label(answers)}", target, f"{worst:.2f} s", verdict])
    return _table(["What", "Target", "Measured", "Verdict"], rows)


def _latencies(api: Mapping[str, ApiRun]) -> str:
    rows = []
    for step, peer in api[PEER].steps.items():
        row = [step, str(peer.timing.samples), _number(peer.timing.median_ms)]
        for name in _ours(api):
            median = api[name].steps[step].timing.median_ms
            row += [_number(median), f"{_ratio(api, name, step):.0f}x"]
        rows.append(row)
    ours = [title for name in _ours(api) for title in (name, "Faster")]
    return _table(["Step", "Requests", PEER, *ours], rows)


def _costs(api: Mapping[str, ApiRun]) -> str:
    def cell(result: Result) -> str:
        return " / ".join(map(_number, (result.timing.p99_ms, result.per_second, result.cpu_ms)))

    rows = [[step, *(cell(run.steps[step]) for run in api.values())] for step in api[PEER].steps]
    rows.append(["memory at the end, MiB", *(_number(run.memory_mib) for run in api.values())])
    return _table(["Step", *api], rows)


def _first_packets(taps: Sequence[FirstPacket]) -> str:
    rows = []
    for run in taps:
        agent, hand = run.by_agent, run.by_hand
        figures = (agent.median_ms, agent.p99_ms, hand.median_ms, hand.p99_ms)
        rows.append([_label(run), str(agent.samples), *map(_number, figures)])
    return _table(["Switch", "Taps", "Agent: median", "p99", "By hand: median", "p99"], rows)


def _outages(outages: Sequence[Outage]) -> str:
    rows = []
    for run in outages:
        figures = (run.on_death.median_ms, run.longest_ms, run.on_return_ms)
        rows.append([_label(run), str(run.on_death.samples), *map(_number, figures)])
    return _table(["Switch", "Kills", "Host dies: median", "longest", "Returns: longest"], rows)


def _streams(filters: Sequence[FilterCost]) -> str:
    linux = next(run.tcp.bare for run in filters if run.switch == "linuxbridge")
    rows = []
    for run in filters:
        tcp = run.tcp
        figures = (tcp.bare, tcp.one_filter, tcp.two_filters)
        rows.append([_label(run), *map(_number, figures), f"{tcp.one_filter / linux:.0%}"])
    header = ["Switch", "Bare", "One filtered", "Both filtered", "One, of a bare Linux bridge"]
    return _table(header, rows)


def _joins(filters: Sequence[FilterCost]) -> str:
    rows = []
    for run in filters:
        both = (run.small, run.large)
        figures = (*(join.cpu_ms for join in both), *(join.until_heard.median_ms for join in both))
        rows.append([_label(run), *map(_number, figures)])
    sizes = (f"{what}: {size:,}" for what in ("CPU", "Until let in") for size in (SMALL, LARGE))
    return _table(["Switch", *sizes], rows)


def _whys(whys: Sequence[Answers]) -> str:
    rows = [[fault, *(_number(run.seconds[fault]) for run in whys)] for fault in whys[0].seconds]
    return _table(["What is broken", *map(_label, whys)], rows)


def _ours(api: Mapping[str, ApiRun]) -> list[str]:
    return [name for name in api if name != PEER]


def _ratio(api: Mapping[str, ApiRun], name: str, step: str) -> float:
    return api[PEER].steps[step].timing.median_ms / api[name].steps[step].timing.median_ms


def _label(run: FirstPacket | Outage | FilterCost | Answers) -> str:
    datapath = {"netdev": ", userspace datapath", "system": ", kernel datapath", None: ""}
    guest = "" if run.kernel == platform.release() else f", in user-mode Linux {run.kernel}"
    return f"{run.switch}{datapath[run.datapath]}{guest}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |"
        for name, *cells in (header, rule, *rows)
    )
