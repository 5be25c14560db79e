"""Summaries of timings, and what a server's processes cost."""

import math
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

# Not /tmp, which is often in memory, where a durable commit would cost nothing.
ON_DISK = "/var/tmp"
CHECKOUT = Path(__file__).parent.parent
CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantum"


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


def describe_machine() -> str:
    """The machine as it is before a run."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB; {system}, Linux {platform.release()}, "
        f"Python {platform.python_version()}.\n"
        f"A 4 KiB write reaches the disk in {_disk_sync().median_ms:.2f} ms. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _disk_sync() -> Timing:
    seconds = []
    with tempfile.NamedTemporaryFile(dir=ON_DISK) as file:
        for _ in range(50):
            began = time.perf_counter()
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fdatasync(file.fileno())
            seconds.append(time.perf_counter() - began)
    return Timing.of(seconds)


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
    """Of these processes and their descendants, by PSS: those who share a page each pay a part."""
    kib = 0
    for pid in _family(roots):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            sizes = Path(f"/proc/{pid}/smaps_rollup").read_text()
            kib += sum(map(int, re.findall(r"^Pss: +(\d+)", sizes, re.MULTILINE)))
    return kib / 1024


def running(words: str, under: int) -> list[int]:
    """That process's descendants whose command lines have these words."""
    found = []
    for pid in _family([under]):
        with suppress(OSError):
            if words in Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "):
                found.append(pid)
    return found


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
