"""Summaries of timings, and what a server's processes cost."""

import math
import os
import re
import statistics
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

# Not /tmp, which is often in memory, where a durable commit would cost nothing.
ON_DISK = "/var/tmp"


class BenchError(Exception):
    """A run went wrong, so its figures would mean nothing."""


class Timing(NamedTuple):
    samples: int
    median_ms: float
    p99_ms: float  # By nearest rank: the slowest, when there are under 100 samples.

    @classmethod
    def of(cls, seconds: Iterable[float]) -> Self:
        millis = sorted(each * 1000 for each in seconds)
        p99 = millis[math.ceil(len(millis) * 0.99) - 1]
        return cls(len(millis), statistics.median(millis), p99)


def cpu_seconds(roots: Iterable[int]) -> float:
    """CPU time that these processes and their descendants have used, the ended ones included."""
    total = 0.0
    for pid, fields in _family(roots).items():
        total += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
        try:
            # Linux's clock_getcpuclockid(pid), finer than the ticks in /proc.
            total += time.clock_gettime(~pid << 3 | 2)
        except OSError:
            continue  # It has just ended.
    return total


def memory_mib(roots: Iterable[int]) -> float:
    """Resident memory of these processes and their descendants. Shared pages count each time."""
    pages = sum(int(fields[21]) for fields in _family(roots).values())
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def first_process(beside: Path) -> int:
    """Our id for the first process of another's pid namespace, given that one's folder in /proc."""
    namespace = (beside / "ns/pid").readlink()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            inside = (path / "ns/pid").readlink() == namespace
            if inside and re.search(r"^NSpid:.*\t1$", (path / "status").read_text(), re.MULTILINE):
                return int(path.name)
    raise BenchError("The host's processes have ended.")


def _family(roots: Iterable[int]) -> dict[int, list[str]]:
    """For each process and descendant, the fields of /proc/PID/stat that follow the name."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*"):
        try:
            stats[int(path.name)] = (path / "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
    family = list(roots)
    if gone := [pid for pid in family if pid not in stats]:
        raise BenchError(f"The server's process {gone[0]} has ended.")
    for parent in family:  # Grows as children are found.
        family += [pid for pid, fields in stats.items() if int(fields[1]) == parent]
    return {pid: stats[pid] for pid in family}
