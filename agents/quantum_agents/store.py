"""The agent's state folder, which holds the last state that the server gave.

The file is JSON lines: a snapshot, then each update since. An update is appended before it is
acted on, so a killed agent never restarts from a state older than its switch. That costs no fsync;
`flush` comes later, before the server is told anything.
"""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from quantum.errors import ConfigError
from quantum.files import decoded, discard_drafts, write_atomically
from quantum.model.hoststate import HostState, HostUpdate

FORMAT = 1
"""Of the whole folder. An agent reads every earlier one, and leaves a later one untouched."""
_SLACK_BYTES = 64 * 1024  # So that a small snapshot is not rewritten after every few updates.


class _Version(msgspec.Struct):
    format: int


class _Snapshot(_Version):
    host: str
    switch: str
    state: HostUpdate
    """Unlike a `HostState`, it has no field whose loss would read as "none"."""


class Store:
    """Never raises once open: `problem` says what is wrong with the file, until it is mended."""

    def __init__(self, folder: Path, host: str, switch: str = "") -> None:
        """`switch` tells apart the set-ups that would not see each other's devices."""
        self.path = folder / "state.jsonl"
        self.problem = ""
        self.saved: HostState | None = None
        """What `check` found."""
        self._host = host
        self._switch = switch
        self._mutex = threading.Lock()
        self._state: HostState | None = None
        self._room = 0
        self._unflushed = False

    def open(self) -> HostState | None:
        """Take the folder until this process ends. Returns the saved state, if that is known."""
        folder = self.path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise ConfigError(
                f"Another agent is using {folder}. Stop it, or give each its own state_dir."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot use {folder} as state_dir: {error.strerror}. Give it room and let it be "
                "written to, or name another."
            ) from None
        found, state = self._format(), self.read()
        with suppress(OSError):  # A bad disk shows as soon as there is a state to save.
            for path in (self.path, folder / "format"):
                discard_drafts(path)
            if found != FORMAT:
                write_atomically(folder / "format", f"{FORMAT}\n")
        return state

    def check(self) -> None:
        """Refuse what `open` would, but take nothing and write nothing."""
        folder = self.path.parent
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ConfigError(
                f"Cannot use {folder} as state_dir: {nearest} is not a folder that can be written "
                "to. Name another."
            )
        self._format()
        self.saved = self.read()

    def read(self) -> HostState | None:
        try:
            raw = self.path.read_bytes()
            # What follows the last line break is an append that a crash cut short.
            first, *rest = raw.split(b"\n")[:-1] or [raw]
            self._refuse_newer(decoded(first, _Version).format)
            snapshot = decoded(first, _Snapshot)
            state = HostState().updated(snapshot.state)
            for line in rest:
                state = state.updated(decoded(line, HostUpdate))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.problem = (
                f"The saved state {self.path} cannot be read: {error}. "
                "The host stays as it is until the server answers."
            )
            return None
        if snapshot.host != self._host and state.ports:
            raise ConfigError(
                f"This agent is called '{self._host}', but {self.path} holds the ports of "
                f"'{snapshot.host}'. Set `host = {snapshot.host}` under [agent] to keep them, "
                "or delete that file to cut them off."
            )
        if snapshot.switch != self._switch and (state.networks or state.releases):
            raise ConfigError(
                f"This host carries networks on {snapshot.switch}, which {self._switch} could not "
                f"remove. Change that back and move the ports away, or delete {self.path} and "
                "reboot the host."
            )
        return state

    def record(self, state: HostState, update: HostUpdate) -> None:
        """Save `state`, which `update` led to."""
        with self._mutex:
            self._state = state
            if update.complete or self.problem:
                self._rewrite()
                return
            line = msgspec.json.encode(update) + b"\n"
            try:
                with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                    file.write(line)
            except OSError:
                self._rewrite()
            else:
                self._room -= len(line)
                self._unflushed = True

    def flush(self) -> bool:
        """Make all that was recorded outlast a power cut. False if that cannot be done."""
        with self._mutex:
            if self.problem or self._room < 0:
                self._rewrite()
            unflushed, self._unflushed = self._unflushed, False
        if unflushed:
            try:
                with self.path.open("rb") as file:
                    os.fsync(file.fileno())
            except OSError:
                with self._mutex:
                    self._rewrite()
        return not self.problem

    def _format(self) -> int:
        found = 0
        with suppress(OSError, ValueError):
            found = int((self.path.parent / "format").read_bytes())
        self._refuse_newer(found)
        return found

    def _refuse_newer(self, found: int) -> None:
        if found > FORMAT:
            raise ConfigError(
                f"A newer agent has used {self.path.parent}: it has format {found}, and this agent "
                f"knows up to {FORMAT}. Install that release again, or delete the folder and "
                "reboot the host."
            )

    def _rewrite(self) -> None:
        if self._state is None:
            return
        whole = self._state.as_update()
        line = msgspec.json.encode(_Snapshot(FORMAT, self._host, self._switch, whole)) + b"\n"
        try:
            write_atomically(self.path, line)
        except OSError as error:
            with suppress(OSError):  # A restart from the older state would cut off newer guests.
                self.path.unlink()
            self.problem = (
                f"Cannot save the state in {self.path}: {error.strerror}. "
                "After a reboot, this host would wait for the server. Free some space there, or "
                "mend the disk."
            )
        else:
            self.problem, self._room, self._unflushed = "", len(line) + _SLACK_BYTES, False
