"""Finding the lab's processes again, from another process, without mistaking a stranger for one."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantum.lab import linux

PATIENCE = 300
"""Seconds to wait for what should take one or two. A busy emulator can be 100 times slower."""

RECORD_SELF = 'read -r stat </proc/self/stat; echo "$stat" >"$0"'
"""Shell that writes a `Process`'s record to the file $0. No process can start unrecorded."""

_GONE = (FileNotFoundError, ProcessLookupError)
_STATE, _THREADS, _STARTED = 0, 17, 19  # Fields of /proc/PID/stat, after the command's name.


def wait_until(condition: Callable[[], object], seconds: float = PATIENCE) -> bool:
    """Whether the condition came true in time. The longer it takes, the less often it is asked."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.002 + waited / 20, 0.25))
    return True


class Process:
    """A process, known by its id and its start time.

    The id is looked up in the /proc of `within`, the first process of a pid namespace, where
    nothing but that namespace's processes can be found. With no `within` it is this machine's.
    """

    def __init__(self, record: Path, within: "Process | None") -> None:
        self.record = record
        self._within = within

    @property
    def running(self) -> bool:
        with self.opened() as folder:
            return folder is not None

    @property
    def proc(self) -> Path:
        """Its folder in /proc, as this machine reaches it."""
        procfs = self._within.proc / "root/proc" if self._within else Path("/proc")
        return procfs / str(self.pid)

    @property
    def pid(self) -> int:
        return int(self.record.read_bytes().split()[0])

    def signal(self, number: int) -> None:
        with self.opened() as folder, suppress(ProcessLookupError):
            if folder is not None:
                linux.send_signal(folder, number)

    @contextmanager
    def opened(self) -> Iterator[int | None]:
        """Its /proc folder, which can never come to mean another process; None if it has ended."""
        with ExitStack() as stack:
            try:
                folder = self._open(stack)
            except _GONE:
                folder = None
            yield folder

    def _open(self, stack: ExitStack) -> int | None:
        recorded = self.record.read_bytes()
        if not recorded.endswith(b"\n"):
            return None
        pid = int(recorded.split()[0])
        if self._within is None:
            folder = os.open(f"/proc/{pid}", os.O_RDONLY)
        elif (outer := stack.enter_context(self._within.opened())) is not None:
            folder = os.open(f"root/proc/{pid}", os.O_RDONLY, dir_fd=outer)
        else:
            return None
        stack.callback(os.close, folder)
        stat = os.open("stat", os.O_RDONLY, dir_fd=folder)
        stack.callback(os.close, stat)
        now = _fields(os.read(stat, 4096))
        ended = now[_STATE] in b"ZX" and int(now[_THREADS]) <= 1
        return None if ended or now[_STARTED] != _fields(recorded)[_STARTED] else folder


def _fields(stat: bytes) -> list[bytes]:
    return stat.rpartition(b")")[2].split()
