"""Places, which are sets of namespaces, and parts, which are the daemons that run in them.

Each place has its own network, mounts, process ids and host name, held by one idle shell. Places
nest: guests in hosts, and everything in the management network. The kernel ends all that is in a
pid namespace with its first process, so killing one shell leaves nothing of a place, or of a lab.
"""

import os
import shlex
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import Any, TypeVar

from quantum.lab import linux
from quantum.lab.errors import LabError
from quantum.lab.processes import PATIENCE, RECORD_SELF, Process, wait_until

T = TypeVar("T")

INSIDE = Path("/run/lab")
"""Where each place sees the folders of all. It is short and plain, whatever the real path is."""

# `setsid` leaves the shell an orphan, for the enclosing place to adopt.
_HOLDER = ["unshare", "--pid", "setsid", "--fork", "sh", "-ec"]
_HOLD = (
    f"{RECORD_SELF}; mount -n -t proc proc /proc; "
    'trap exit TERM; exec 3<&0 >/dev/null 2>&1; "$@" <&3 & wait'
)
_NAMESPACES = ("net", "uts", "ipc", "mnt")
_STOP_SECONDS = 30


def environment() -> dict[str, str]:
    """This process's environment, less what would point a lab's programs outside the lab."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("OVS_")}
    return {**kept, "PATH": f"{kept.get('PATH', os.defpath)}:/usr/sbin:/sbin"}


class Place:
    """Somewhere in a lab to run commands."""

    def __init__(self, folder: Path, within: "Place | None") -> None:
        self.name = folder.name
        self.folder = folder
        self.inside = INSIDE / self.name
        self._within = within
        self.holder: Process = Process(folder / "holder.stat", within.holder if within else None)

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other.folder == self.folder

    def __hash__(self) -> int:
        return hash(self.folder)

    @property
    def running(self) -> bool:
        return self.holder.running

    def open(self, lifeline: int | None = None) -> None:
        """Make the namespaces. Given the reading end of a pipe, they last until it closes."""
        self.folder.mkdir(exist_ok=True)
        idle = ["sleep", "infinity"] if lifeline is None else ["cat"]
        command = [*_HOLDER, _HOLD, str(self.inside / self.holder.record.name), *idle]

        def separate_and_hold() -> "subprocess.Popen[str]":
            if self._within:
                self._within.enter(children=True)
            try:
                _separate(self.name, INSIDE if self._within else self.folder.parent)
            except OSError as error:
                raise LabError(f"Cannot make the namespaces of {self.name}: {error}.") from None
            stdin = subprocess.DEVNULL if lifeline is None else lifeline
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            return _popen(command, stdin=stdin, text=True, **output)

        # The shell is silent unless it fails, and closes its output when it is ready.
        try:
            if complaint := linux.on_own_thread(separate_and_hold).communicate()[0].strip():
                raise LabError(f"Cannot make the namespaces of {self.name}: {complaint}")
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):  # It may have come before the shell has run.
                wait_until(lambda: self.running, 1)
            self.close()
            raise

    def close(self) -> None:
        """End every process here, and so the namespaces."""
        self.holder.signal(SIGKILL)
        # All are dead at once, but the holder lingers while a suspended `exec` has one to reap.
        wait_until(lambda: not self.running, _STOP_SECONDS)

    def enter(self, *, children: bool = False) -> None:
        """Move this thread here for good. With `children` its child processes belong here too."""
        with ExitStack() as stack:
            holder = stack.enter_context(self.holder.opened())
            namespaces = []
            try:
                if holder is None:
                    raise ProcessLookupError
                for kind in (*_NAMESPACES, "pid") if children else _NAMESPACES:
                    namespaces.append(os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=holder))
                    stack.callback(os.close, namespaces[-1])
            except (FileNotFoundError, ProcessLookupError):
                raise LabError(
                    f"{self.name} is off. Run `quantum lab start {self.name}`."
                ) from None
            linux.unshare(linux.CLONE_FS)
            for namespace in namespaces:
                linux.setns(namespace)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function with this place's network and mounts."""

        def enter_and_call() -> T:
            self.enter()
            return function(*arguments)

        return linux.on_own_thread(enter_and_call)

    def socket(self, *arguments: int) -> socket.socket:
        """A socket of this place's network, which any thread may use."""
        return self.call(socket.socket, *arguments)

    def popen(self, *command: str | Path, **options: Any) -> "subprocess.Popen[Any]":
        """Start a command here, as a child of this process."""

        def enter_and_start() -> "subprocess.Popen[Any]":
            self.enter(children=True)
            return _popen(command, **options)

        child = linux.on_own_thread(enter_and_start)
        # A pid namespace cannot end while it holds a process that nobody has waited for.
        threading.Thread(target=child.wait, daemon=True).start()
        return child

    def run(
        self, *command: str | Path, check: bool = True, input: str = ""
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command here to its end, and capture its output."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self.popen(*command, text=True, errors="replace", **pipes) as child:
            try:
                output, errors = child.communicate(input, PATIENCE)
            finally:
                child.kill()
        if check and child.returncode:
            line = shlex.join(map(str, command))
            raise LabError(f"`{line}` failed in {self.name}: {(errors or output).strip()}")
        return subprocess.CompletedProcess(command, child.returncode, output, errors)

    def ip(self, *lines: str) -> None:
        """Run several `ip` commands in one process."""
        self.run("ip", "-batch", "-", input="\n".join([*lines, ""]))


class Part:
    """A daemon. It is a child of its place, so it outlives the process that started it."""

    def __init__(self, place: Place, name: str, command: Sequence[str], ready: str = "") -> None:
        """`ready` is what it logs once it is at work."""
        self.name = name
        self.command = list(command)
        self.log = place.folder / f"{name}.log"
        self._place = place
        self._ready = ready.encode()
        self._process = Process(place.folder / f"{name}.stat", place.holder)

    def __repr__(self) -> str:
        return f"the {self.name}" + ("" if self.name == self._place.name else f" of {self._place}")

    @property
    def running(self) -> bool:
        return self._process.running

    @property
    def proc(self) -> Path:
        return self._process.proc

    def start(self, *, seconds: float = PATIENCE, stdin: int = subprocess.DEVNULL) -> None:
        """Start it unless it is running, and wait until it is ready."""
        if self.running:
            return
        earlier = self.log.stat().st_size if self.log.exists() else 0
        script = f'{RECORD_SELF}; exec "$@" >>{self.log.name} 2>&1'
        command = ["setsid", "--fork", "sh", "-c", script, self._process.record.name, *self.command]
        self._place.popen(
            *command,
            cwd=self._place.inside,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ).communicate()

        def settled() -> bool:
            return not self.running or self._ready in self.log.read_bytes()[earlier:]

        if not wait_until(settled, seconds):
            raise self.failure(f"was not ready in {seconds:.0f} s")
        if not self.running:
            raise self.failure("ended as it started")

    def failure(self, what: str) -> LabError:
        """An error that quotes the log, which a failed `up` is about to remove."""
        lines = self.log.read_text(errors="replace").splitlines()[-20:]
        quoted = "".join(f"\n    {line}" for line in lines) or " nothing."
        return LabError(f"{str(self).capitalize()} {what}. Its log ends with:{quoted}")

    def signal(self, number: int) -> None:
        self._process.signal(number)

    def stop(self, number: int = SIGTERM) -> None:
        """Send a signal, and wait for the end."""
        self.signal(number)
        self.signal(SIGCONT)
        if not wait_until(lambda: not self.running, _STOP_SECONDS):
            raise LabError(f"Signal {number} did not stop {self} in {_STOP_SECONDS} s. Kill it.")

    def restart(self, number: int = SIGTERM) -> None:
        self.stop(number)
        self.start()


def _separate(name: str, folders: Path) -> None:
    """Give this thread the network, mounts and host name of a new place."""
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    os.chdir(folders)  # It may be under /run.
    linux.mount("sysfs", "/sys", "sysfs")
    # A private /run hides this machine's own Open vSwitch, libvirtd and named namespaces.
    linux.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    Path("/run/openvswitch").mkdir()
    INSIDE.mkdir()
    linux.mount(".", str(INSIDE), flags=linux.MS_BIND)
    os.chdir("/")
    socket.sethostname(name)
    linux.raise_loopback()


def _popen(command: Sequence[str | Path], **options: Any) -> "subprocess.Popen[Any]":
    try:
        return subprocess.Popen(command, **{"env": environment(), **options})
    except FileNotFoundError as error:
        raise LabError(f"Cannot run {command[0]}: {error.filename} is not there.") from None
