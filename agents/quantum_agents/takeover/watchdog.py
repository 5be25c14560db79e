"""Undoes a takeover that is not confirmed, even if the agent dies or freezes half-way.

The journal is on disk before anything is touched. To confirm is to delete it, and to undo begins
by renaming it, so only one of the two can happen.
"""

import fcntl
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from quantum.files import decoded, write_atomically
from quantum_agents.takeover import steps
from quantum_agents.takeover.steps import Journal

_PENDING, _UNDOING = "pending.json", "undoing.json"
_START_SECONDS = 60
_MAIN = f"import sys; from {__name__} import watch; watch(*sys.argv[1:])"


@contextmanager
def guarded(folder: Path, journal: Journal, seconds: float) -> Iterator[None]:
    """What is done inside stands only if it ends well, and within this time."""
    with _locked(folder) as lock, _watched(folder, lock, seconds):
        write_atomically(folder / _PENDING, msgspec.json.encode(journal))
        try:
            yield
            try:
                (folder / _PENDING).unlink()
            except FileNotFoundError:
                raise OSError("the watchdog has undone it") from None
        except BaseException:
            _begin_undoing(folder)  # The copy in memory will do, whatever is on the disk.
            _undo(folder, journal)
            raise


def give_back(folder: Path, journal: Journal) -> None:
    with _locked(folder) as lock, _watched(folder, lock, _START_SECONDS):
        write_atomically(folder / _UNDOING, msgspec.json.encode(journal))
        _undo(folder, journal)


def recover(folder: Path) -> None:
    """Finish for a watchdog that died too. After a reboot there is no bridge, and nothing to do."""
    if (folder / _PENDING).exists() or (folder / _UNDOING).exists():
        with _locked(folder):
            if (
                (journal := _claim(folder))
                and (bridge := steps.find(journal.bridge))
                and bridge.ours
            ):
                _undo(folder, journal)
            (folder / _UNDOING).unlink(missing_ok=True)


def watch(folder: str, seconds: str) -> None:
    """The watchdog's process. Its input ends when the agent is done, or dead."""
    # systemd sends SIGTERM to all that a dead service leaves, and waits for it to end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.write(1, b".")
    select.select([0], [], [], float(seconds))
    if journal := _claim(Path(folder)):
        _undo(Path(folder), journal)


def _begin_undoing(folder: Path) -> None:
    with suppress(FileNotFoundError):
        (folder / _PENDING).rename(folder / _UNDOING)


def _claim(folder: Path) -> Journal | None:
    """The journal of what is to be undone. From now on it cannot be confirmed."""
    _begin_undoing(folder)
    try:
        journal = decoded((folder / _UNDOING).read_bytes(), Journal)
        journal.holdings.check()
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise OSError(
            f"{folder / _UNDOING} is damaged: {error}. See that the host has its addresses and "
            "routes, and delete that file"
        ) from None
    return journal


def _undo(folder: Path, journal: Journal) -> None:
    steps.undo(journal)
    (folder / _UNDOING).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """The watchdog shares the lock, so a restarted agent waits for it to finish."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


@contextmanager
def _watched(folder: Path, lock: int, seconds: float) -> Iterator[None]:
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, str(folder), str(seconds)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[lock],
        start_new_session=True,
    ) as process:
        assert process.stdout
        answered = select.poll()
        answered.register(process.stdout, select.POLLIN)
        if not (answered.poll(_START_SECONDS * 1000) and process.stdout.read(1)):
            process.kill()
            raise OSError("its watchdog did not start")
        yield
