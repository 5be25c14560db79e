"""Decides when to take an interface over, when to give it back, and when to stop trying."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from quantum.files import decoded, write_atomically
from quantum.model import HostBridge
from quantum_agents.takeover import holdings, steps, watchdog
from quantum_agents.takeover.hazards import hazard
from quantum_agents.takeover.holdings import Holdings
from quantum_agents.takeover.steps import Journal, Link

log = logging.getLogger(__name__)

_MOST_TRIES = 3
_PAUSE_SECONDS = 60  # Between tries: time for an operator to get in and look.
_SETTLE_SECONDS = 1  # For the switch to join the bridge, so that the check covers that too.
_ASK_SECONDS = 3


class _Record(msgspec.Struct, frozen=True):
    """It outlasts restarts and reboots."""

    interface: str
    proven: bool = False
    """This takeover has been seen to leave the server in reach."""
    tries: int = 0
    """Those since the last that worked."""
    reason: str = ""


class Keeper:
    def __init__(self, folder: Path, answers: Callable[[], bool], seconds: float = 15) -> None:
        """`answers` asks the server once. After a takeover, it has `seconds` to answer."""
        self._folder = folder
        self._answers = answers
        self._seconds = seconds
        self._not_before: dict[HostBridge, float] = {}
        self._upsets: Counter[HostBridge] = Counter()

    def recover(self) -> None:
        """Undo what an agent left half done, whether or not the bridge is still wanted."""
        try:
            watchdog.recover(self._folder)
        except OSError as error:
            log.error("Cannot undo the takeover in %s: %s", self._folder, error)

    def settle(self, wanted: HostBridge) -> str:
        """Bring the bridge about. It returns why that is not so, and may take a while."""
        try:
            watchdog.recover(self._folder)
            reason = self._settle(wanted)
        except OSError as error:
            reason = f"{error}."
        return reason and f"Cannot make {wanted.name} over {wanted.interface}: {reason}"

    def _settle(self, wanted: HostBridge) -> str:
        bridge, nic = steps.find(wanted.name), steps.find(wanted.interface)
        if nic is None:
            return "this host has no such interface. Name one that every host has."
        joined = bridge and bridge.is_bridge and nic.master == bridge.index
        if bridge and not bridge.ours:
            mend = f"Make it a bridge with the port {nic.name}, or remove it."
            return "" if joined else f"a device of that name is in the way. {mend}"
        record = self._read(wanted)
        if joined and all(each.is_automatic for each in holdings.addresses_of(nic.index)):
            if record.tries:  # The agent ended just after it had confirmed.
                self._write(wanted, _Record(nic.name, proven=True))
            return ""
        # Someone has addressed or freed the interface since, or the plugin's config has changed.
        in_the_way = {bridge, steps.find(nic.master) if nic.master else None}
        if ours := [each for each in in_the_way if each and each.ours]:
            for each in ours:
                self._give_back(each)
            self._upsets[wanted] += 1
            if self._upsets[wanted] >= _MOST_TRIES:
                reason = f"something keeps reconfiguring {nic.name}"
                record = self._write(wanted, _Record(nic.name, tries=_MOST_TRIES, reason=reason))
        resting = record.tries and time.monotonic() < self._not_before.get(wanted, 0)
        if resting or record.tries >= _MOST_TRIES:
            return self._setback(wanted, record)
        return self._take(wanted, record)

    def _setback(self, wanted: HostBridge, record: _Record) -> str:
        if record.tries < _MOST_TRIES:
            return f"{record.reason}. It was undone, and will be tried again."
        mend = f"Mend that, and delete {self._path(wanted)} to have it tried again."
        return f"{record.reason}, so the agent has given up. {mend}"

    def _take(self, wanted: HostBridge, record: _Record) -> str:
        if refusal := _refusal(_plan(wanted)):
            return refusal
        # A server that is away proves nothing about the bridge, either way.
        checkable = self._reachable(_ASK_SECONDS, again=False)
        if not (checkable or record.proven):
            return "the server must be in reach, to show that this does not cut the host off."
        journal = _plan(wanted)
        if refusal := _refusal(journal):  # The asking took time.
            return refusal
        record = replace(record, tries=record.tries + 1, reason="the agent ended half-way")
        self._write(wanted, record)
        try:
            self._try(journal, checkable)
        except OSError as error:
            record = self._write(wanted, replace(record, proven=False, reason=str(error)))
            self._not_before[wanted] = time.monotonic() + _PAUSE_SECONDS
            return self._setback(wanted, record)
        self._write(wanted, _Record(wanted.interface, proven=True))
        log.info("%s now has the addresses and routes of %s.", wanted.name, wanted.interface)
        return ""

    def _try(self, journal: Journal, checkable: bool) -> None:
        with watchdog.guarded(self._folder, journal, _SETTLE_SECONDS + 2 * self._seconds):
            for step in steps.STEPS:
                try:
                    step(journal)
                except OSError as error:
                    doing = step.__name__.replace("_", " ")
                    raise OSError(f"the step '{doing}' failed: {error.strerror or error}") from None
            if checkable:
                time.sleep(_SETTLE_SECONDS)
                if not self._reachable(self._seconds, again=True):
                    raise OSError("the server could not be reached through the bridge")

    def _give_back(self, bridge: Link) -> None:
        nic = steps.find(bridge.over) if bridge.over else None
        if nic is None:
            raise OSError(f"the interface that {bridge.name} was made over has gone")
        log.warning("Giving the addresses and routes of %s back to %s.", bridge.name, nic.name)
        held = Holdings.of(bridge.index)
        journal = Journal(bridge=bridge.name, interface=replace(nic, up=True), holdings=held)
        watchdog.give_back(self._folder, journal)

    def _reachable(self, seconds: float, *, again: bool) -> bool:
        """Each question has a thread, as one may hang for longer than there is."""
        deadline, answered, over = time.monotonic() + seconds, threading.Event(), threading.Event()

        def ask() -> None:
            if self._answers():
                answered.set()
            if answered.is_set() or not again:
                over.set()

        while not over.is_set() and (left := deadline - time.monotonic()) > 0:
            threading.Thread(target=ask, daemon=True).start()
            over.wait(min(left, 1) if again else left)
        return answered.is_set()

    def _path(self, wanted: HostBridge) -> Path:
        return self._folder / f"{quote(wanted.name, safe='')}.record"

    def _read(self, wanted: HostBridge) -> _Record:
        with suppress(FileNotFoundError, ValueError):
            record = decoded(self._path(wanted).read_bytes(), _Record)
            if record.interface == wanted.interface:
                return record
        return _Record(wanted.interface)

    def _write(self, wanted: HostBridge, record: _Record) -> _Record:
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._path(wanted), msgspec.json.encode(record))
        return record


def _plan(wanted: HostBridge) -> Journal:
    nic = steps.find(wanted.interface)
    if nic is None:
        raise OSError("the interface has gone")
    return Journal(bridge=wanted.name, interface=nic, holdings=Holdings.of(nic.index))


def _refusal(journal: Journal) -> str:
    cause = hazard(journal.interface, journal.holdings)
    return cause and (
        f"{cause}. Make {journal.bridge}, with the port {journal.interface.name}, in the host's "
        "own network config, and the agent will use it as it is."
    )
