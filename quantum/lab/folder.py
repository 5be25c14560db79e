"""The folder that a lab lives in. The lab owns two entries of it, and touches no others."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from quantum.files import write_atomically
from quantum.lab.errors import LabError
from quantum.lab.places import INSIDE

DEFAULT = Path("/run/quantum-lab")  # The same with and without sudo, and gone after a reboot.


class Record(msgspec.Struct, frozen=True, kw_only=True, tag="quantum-lab"):
    """What `up` chose, for later commands."""

    hosts: int
    switch: str
    datapath: str | None
    vlans: bool
    """Whether the hosts' switch can have any."""
    filters: bool
    """Whether it can enforce security groups."""
    plugin: str
    network_hosts: tuple[str, ...]
    url: str
    boot_id: str
    """Process ids and start times mean nothing after a reboot."""
    folders_made: int
    """How many levels of the path `up` had to make."""


def chosen() -> Path:
    if INSIDE.is_mount():  # From here its processes cannot be seen, and it would look dead.
        raise LabError("This is a place inside a lab. Leave it, and run the command outside.")
    return Path(os.getenv("QUANTUM_LAB") or DEFAULT).expanduser()


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.places = self.path / "places"
        self._record = self.path / "lab.json"

    def make(self) -> int:
        """Make the folder if need be, and say how many levels that took."""
        missing = sum(not level.exists() for level in (self.path, *self.path.parents))
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error.strerror) from None
        return missing

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take turns with any other `up` or `down` here."""
        handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)

    def read(self) -> Record | None:
        """The record of the lab that is or was here. Another user's file is not trusted as one."""
        try:
            if self._record.lstat().st_uid != os.geteuid():
                return None
            return msgspec.json.decode(self._record.read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError):
            return None

    def claim(self, record: Record) -> None:
        for entry in (self._record, self.places):
            if os.path.lexists(entry):
                raise self._unusable(f"it holds a {entry.name} that is not a lab's")
        try:
            write_atomically(self._record, msgspec.json.encode(record))
            self.places.mkdir(mode=0o700)
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def clear(self) -> None:
        """Remove the lab's files, the record last so that an interrupted clearing can go on."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.places)
        self._record.unlink(missing_ok=True)

    def unmake(self, levels: int) -> None:
        """Remove the folders that `make` made, unless somebody has put something in them."""
        with suppress(OSError):
            for level in (self.path, *self.path.parents)[:levels]:
                level.rmdir()

    def _unusable(self, reason: str | None) -> LabError:
        return LabError(f"Cannot use {self.path}: {reason}. Set QUANTUM_LAB to another folder.")
