"""An agent with no switch: it holds both conversations, and says that all it is given works."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from msgspec.structs import replace

from benchmarks.measuring import BenchError
from benchmarks.scale.wire import Busy, Wire
from quantum.model import Host
from quantum.model.filters import Member
from quantum.model.hostrouter import RouterReport
from quantum.model.hoststate import (
    MAX_REPORT_ITEMS,
    MAX_WAIT_SECONDS,
    HostState,
    HostUpdate,
    Peer,
    PortReport,
    Receipt,
    Report,
)
from quantum_agents.server import SILENCE_SECONDS, Pace

T = TypeVar("T", Member, Peer)

_RETRY_SECONDS = 0.1
PATIENCE_SECONDS = 600
"""How long anything may take before it counts as never."""


class Shared:
    """Keeps one copy of what many hosts are told, or the simulator would need gigabytes."""

    def __init__(self) -> None:
        self._known: dict[object, object] = {}

    def __call__(self, items: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(map(self._known.setdefault, items, items))  # type: ignore[arg-type]


class Agent:
    def __init__(self, host: Host, token: str, shared: Shared) -> None:
        self.host = host
        self.token = token
        self.state: HostState | None = None
        self.heard_at = 0.0
        """When `state` came."""
        self.retries = 0
        self._shared = shared
        self._path = f"/hosts/{host.name}"
        self._pace = Pace()
        self._number = 0
        self._heartbeat_seconds = 0.0
        self._ports: list[PortReport] = []
        self._routers: dict[str, RouterReport] = {}
        self._in_touch = self._reporting = False
        self._due, self._moved = asyncio.Event(), asyncio.Event()

    @property
    def is_settled(self) -> bool:
        """It has had an answer since it connected, and has nothing left to report."""
        return self._in_touch and not self._reporting and not self._due.is_set()

    async def until(self, condition: Callable[[], bool], what: str) -> None:
        if condition():
            return
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not condition():
                    await self._moved.wait()
        except TimeoutError:
            raise BenchError(f"Host {self.host.name} waited in vain for {what}.") from None

    async def register(self, wire: Wire) -> None:
        receipt = await wire.ask("PUT", self._path, self.host, Receipt)
        self._number, self._heartbeat_seconds = receipt.last_report, receipt.heartbeat_seconds

    async def whole_state(self, wire: Wire) -> HostState:
        return HostState().updated(await wire.ask("GET", f"{self._path}/state", None, HostUpdate))

    def report_now(self) -> None:
        self._due.set()

    def connect(self, url: str) -> "asyncio.Task[None]":
        """It goes on until the task is cancelled. With no `state`, it starts as a new process."""
        self._in_touch = False
        return asyncio.create_task(self._run(url))

    async def _run(self, url: str) -> None:
        with closing(Wire(url, self.token)) as watch, closing(Wire(url, self.token)) as report:
            if self.state is None:
                await self.register(watch)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch(watch))
                tasks.create_task(self._report(report))

    async def _watch(self, wire: Wire) -> None:
        while True:
            query = f"wait={MAX_WAIT_SECONDS}"
            if self.state:
                wait = self._pace.seconds(MAX_WAIT_SECONDS) if self._in_touch else 0
                query = f"cursor={self.state.cursor}&wait={wait}"
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    update = await wire.ask("GET", f"{self._path}/state?{query}", None, HostUpdate)
            except (TimeoutError, Busy):
                self.retries += 1
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._take(update)

    def _take(self, update: HostUpdate) -> None:
        if update.complete != (self.state is None):
            raise BenchError(f"Host {self.host.name} was given the wrong kind of update.")
        update = replace(
            update, members=self._shared(update.members), peers=self._shared(update.peers)
        )
        self.state = (self.state or HostState()).updated(update)
        self.heard_at, self._in_touch = time.perf_counter(), True
        self._ports += (
            PortReport(port_id=port.id, binding_id=port.binding_id, wired=True)
            for port in update.ports
        )
        for router in update.routers:
            said = RouterReport(router_id=router.id, state="active", serial=router.serial)
            self._routers[router.id] = said
        if update.ports or update.routers or update.releases:
            self._due.set()
        self._tell_waiters()

    async def _report(self, wire: Wire) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pace.seconds(self._heartbeat_seconds)):
                    await self._due.wait()
            self._due.clear()
            self._reporting = True
            self._number += 1
            ports, routers = self._ports[:MAX_REPORT_ITEMS], dict(self._routers)
            report = Report(
                number=self._number,
                ports=tuple(ports),
                routers=tuple(routers.values()),
                released=tuple(each.id for each in self.state.releases) if self.state else (),
            )
            try:
                await wire.ask("POST", f"{self._path}/reports", report, Receipt)
            except asyncio.CancelledError:
                self._due.set()
                raise
            del self._ports[: len(ports)]
            self._routers = {id: r for id, r in self._routers.items() if r != routers.get(id)}
            if self._ports:
                self._due.set()
            self._reporting = False
            self._tell_waiters()

    def _tell_waiters(self) -> None:
        self._moved.set()
        self._moved.clear()
