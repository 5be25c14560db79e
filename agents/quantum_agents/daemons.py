"""Daemons that run in a network namespace, and outlive the agent that started them."""

import grp
import os
import pwd
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import NamedTuple

from quantum.errors import QuantumError

_NAMESPACES = Path("/run/netns")
_START_SECONDS = 20  # It takes milliseconds, but an emulated host can be 100 times slower.
_STOP_SECONDS = 2


class DaemonFailed(QuantumError):
    """It did not start. The message ends with the daemon's own words."""


class Account(NamedTuple):
    user: str
    group: str = ""
    group_id: int = -1

    @property
    def arguments(self) -> tuple[str, str]:
        """For dnsmasq."""
        return f"--user={self.user}", f"--group={self.group}"


@cache
def account() -> Account:
    """Whom a daemon runs as. A user namespace that was made without privilege has only root."""
    with suppress(FileNotFoundError):
        if Path("/proc/self/setgroups").read_text().strip() == "deny":
            return Account("root")
    with suppress(KeyError):
        group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid)
        return Account("nobody", group.gr_name, group.gr_gid)
    return Account("nobody")  # The daemon will say that there is no such user.


class Daemon:
    """A program that is told on its command line where to write its process id.

    The file is only a hint. A process counts if it runs that program with that file among its
    arguments, which neither a stranger that was given the same id nor a zombie does.
    """

    def __init__(self, program: str, pid_file: Path) -> None:
        self.program = program
        self.pid_file = pid_file.absolute()
        self.output = self.pid_file.with_suffix(".out")
        self._child: subprocess.Popen[bytes] | None = None
        self._seen = False

    @property
    def pid(self) -> int | None:
        """None unless it is running."""
        if self._child:
            self._child.poll()  # One that stayed in the foreground is ours to reap.
        with suppress(OSError, ValueError):
            if self._is(pid := int(self.pid_file.read_bytes())):
                self._seen = True
                return pid
        return None

    @property
    def running(self) -> bool:
        return self.pid is not None

    def start(self, namespace: str, *arguments: str) -> None:
        """Start it afresh. It may detach itself, or stay in the foreground.

        One argument must be `pid_file`, or end with `=` and it.
        """
        self.stop()
        path = f"{os.getenv('PATH', os.defpath)}:/usr/sbin:/sbin"
        if not (program := shutil.which(self.program, path=path)):
            raise DaemonFailed(f"The agent needs the program `{self.program}`. Install it.")
        try:
            with self.output.open("wb") as output:
                self._child = child = subprocess.Popen(
                    ["nsenter", f"--net={_NAMESPACES / namespace}", program, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env={"PATH": path},
                    start_new_session=True,
                )
        except OSError as error:
            raise DaemonFailed(f"{self.program} did not start: {error}.") from None

        def settled() -> bool:
            status = child.poll()
            return self.pid == child.pid if status is None else bool(status or self.running)

        in_time = _wait(settled, _START_SECONDS)
        if child.returncode or not in_time:
            words = self.last_words or f"it said nothing in {_START_SECONDS} s"
            self.stop()
            raise DaemonFailed(f"{self.program} did not start: {words.rstrip('.')}.")

    @property
    def last_words(self) -> str:
        """The end of what it has printed, on one line."""
        with suppress(OSError):
            return " ".join(self.output.read_text(errors="replace").split())[-500:]
        return ""

    def signal(self, number: int) -> bool:
        """False if it is not running."""
        pid = self.pid
        return pid is not None and self._send(pid, number)

    def stop(self) -> None:
        """End it and its children, whatever has become of the pid file, and wait for that."""
        if self._seen or self.output.exists() or self.pid_file.exists():
            pids = [int(p.name) for p in Path("/proc").iterdir() if p.name.isdecimal()]
            pids = list(filter(self._is, pids))
            for numbers in ([SIGTERM, SIGCONT], [SIGKILL]):
                for number in numbers:
                    for pid in pids:
                        self._send(pid, number)
                if _wait(lambda: all(map(_has_ended, pids)), _STOP_SECONDS):
                    break
        if self._child:
            self._child.poll()
        self.pid_file.unlink(missing_ok=True)

    def _is(self, pid: int) -> bool:
        try:
            program, *arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except OSError:
            return False
        file = os.fsencode(self.pid_file)
        return program.rpartition(b"/")[2] == self.program.encode() and any(
            file in (argument, argument.partition(b"=")[2]) for argument in arguments
        )

    def _send(self, pid: int, number: int) -> bool:
        with suppress(ProcessLookupError):
            if self._is(pid):
                os.kill(pid, number)
                return True
        return False


def _has_ended(pid: int) -> bool:
    """A dying process loses its command line before its sockets, so that would say so too soon."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"ZX"
    except OSError:
        return True


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(0.001 + waited / 20)
    return True
