"""Runs one listener: feeds it the change log in order, on one server at a time, until it copes."""

import logging
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import msgspec

from quantum.core import listeners
from quantum.core.context import Context
from quantum.core.listeners import LISTENERS, Progress
from quantum.core.service import Service
from quantum.db import changelog
from quantum.db.exclusive import Check, try_exclusive
from quantum.db.feed import ANY
from quantum.errors import ListenerNotFound, ServiceUnavailable
from quantum.model import Event, PortArrived
from quantum.plugin import Listener, Resync

log = logging.getLogger(__name__)

_BATCH = 100
_STANDBY_SECONDS = 0.5
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0  # Ports wait on it, so it must not sleep long past an outage's end.
_decode: Callable[[str], Event] = msgspec.json.Decoder(Event).decode

Work = Callable[[Context], object]


class _ListenerFailed(Exception):
    """The listener's own fault, told apart from ours and the database's."""


class _Holds:
    def __init__(self, write: Callable[[Work], None], name: str) -> None:
        self._write = write
        self._name = name

    def hold(self, port_id: str, reason: str) -> None:
        self._write(lambda ctx: listeners.set_hold(ctx, self._name, port_id, reason))

    def release(self, port_id: str) -> None:
        self._write(lambda ctx: listeners.set_hold(ctx, self._name, port_id, None))


class Reader(ABC):
    """A thread that reads the change log on whichever server holds its lock."""

    def __init__(self, service: Service, title: str, lock: str) -> None:
        self._service = service
        self._lock = lock
        self._stop = threading.Event()
        self._over = threading.Event()
        """This time with the lock must end: it is lost, or the server is stopping."""
        self._thread = threading.Thread(target=self._run, name=title, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """One that is stuck is left behind: it will hear that event again."""
        self._stop.set()
        self._end_term()
        self._thread.join(timeout=2)

    @abstractmethod
    def _serve(self, held: Check) -> None:
        """Work until `_over`. After an exception, the lock is given up and tried for again."""

    @abstractmethod
    def _interrupt(self) -> None:
        """End any wait in `_serve`."""

    def _end_term(self) -> None:
        self._over.set()
        self._interrupt()

    def _run(self) -> None:
        while not self._stop.is_set():
            self._over.clear()
            try:
                with try_exclusive(self._service.database, self._lock, self._end_term) as held:
                    if held and not self._stop.is_set():
                        self._serve(held)
            except (ServiceUnavailable, ListenerNotFound) as error:
                log.debug("The %s must start over: %s", self._thread.name, error)
            except Exception:
                log.exception("Cannot run the %s", self._thread.name)
                self._stop.wait(_LONGEST_PAUSE_SECONDS)
            self._stop.wait(_STANDBY_SECONDS)


class Delivery(Reader):
    def __init__(self, service: Service, name: str, listener: Listener) -> None:
        super().__init__(service, f"listener {name}", lock=f"listener:{name}")
        self._name = name
        self._listener = listener
        self._holds = _Holds(self._write, name)
        self._runner = ""
        self._wake = threading.Event()
        self._check_at = 0.0

    def _interrupt(self) -> None:
        self._wake.set()

    def _serve(self, held: Check) -> None:
        self._runner = str(uuid.uuid4())
        self._service.write(lambda ctx: listeners.take_over(ctx, self._name, self._runner))
        self._check_at = 0.0
        pause = _FIRST_PAUSE_SECONDS
        while not self._over.is_set():
            progress = self._service.read(partial(LISTENERS.find, id=self._name))
            try:
                self._step(progress, held)
                pause = _FIRST_PAUSE_SECONDS
            except _ListenerFailed as failure:
                self._note(failure.__cause__, progress)
                self._over.wait(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    def _step(self, progress: Progress, held: Check) -> None:
        if progress.resyncing:
            snapshot, seq, unheard = self._service.read(
                partial(listeners.everything, name=self._name)
            )
            self._call(held, partial(self._listener.resync, snapshot, self._holds))
            self._advance(seq, unheard, progress.resyncs_asked)
            self._check_at = time.monotonic() + self._listener.check_seconds
        elif time.monotonic() >= self._check_at:
            self._call(held, partial(self._listener.check, self._holds))
            self._check_at = time.monotonic() + self._listener.check_seconds
            if progress.error and not progress.behind:
                self._advance(progress.seq, [], progress.resyncs_done)
        elif progress.behind:
            self._deliver(progress, held)
        else:
            self._wake.clear()
            with self._service.feed.waiting(frozenset({ANY}), progress.seq, self._wake.set):
                if not self._over.is_set():
                    self._wake.wait(self._check_at - time.monotonic())

    def _deliver(self, progress: Progress, held: Check) -> None:
        seq, heard = progress.seq, []
        rows = self._service.read(lambda ctx: changelog.after(ctx.tx, progress.seq, _BATCH))
        try:
            for row in rows:
                if row.event:
                    event = _decode(row.event)
                    self._call(held, partial(self._listener.handle, event, self._holds))
                    if isinstance(event, PortArrived):
                        heard.append(row.binding_id)
                seq = row.seq
                if self._over.is_set():
                    break
        except _ListenerFailed:
            if seq > progress.seq:
                self._advance(seq, heard, progress.resyncs_done)
            raise
        self._advance(seq, heard, progress.resyncs_done)

    def _call(self, held: Check, method: Callable[[], None]) -> None:
        held()
        try:
            method()
        except Exception as error:
            raise _ListenerFailed from error

    def _write(self, work: Work) -> None:
        def as_the_runner(ctx: Context) -> None:
            listeners.check_runner(ctx, self._name, self._runner)
            work(ctx)

        self._service.write(as_the_runner)

    def _advance(self, seq: int, heard: list[str], resyncs_done: int) -> None:
        self._write(lambda ctx: listeners.advance(ctx, self._name, seq, heard, resyncs_done))

    def _note(self, error: BaseException | None, progress: Progress) -> None:
        if isinstance(error, Resync):
            self._write(partial(listeners.ask_resync, name=self._name))
            return
        text = str(error) or type(error).__name__
        if not progress.error:  # Once for each outage.
            log.error("Listener %s failed, and will be tried again", self._name, exc_info=error)
        self._write(lambda ctx: listeners.record_failure(ctx, self._name, text))
