"""The agent's main loop."""

import logging
import os
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from quantum.client import Client
from quantum.model import Host
from quantum.model.hoststate import HostState, HostUpdate, Order
from quantum.vif import VifDriver
from quantum_agents.audits import Audits
from quantum_agents.greeting import Greeting
from quantum_agents.inquiry import Inquirer
from quantum_agents.orders import Runner
from quantum_agents.reconciler import Reconciler
from quantum_agents.server import Reporter, Watcher, start_threads
from quantum_agents.service import Service, Surroundings
from quantum_agents.services import Services
from quantum_agents.store import Store
from quantum_agents.switch import Switch, SwitchUnavailable

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.02, 0.5
_STEPS_BETWEEN_REPORTS = 5  # More than one change takes, so only a storm is reported half-way.


class Agent:
    """Only the thread that calls `run` touches the switch. The others leave it calls to make."""

    def __init__(
        self,
        host: Host,
        switch: Switch,
        drivers: Mapping[str, VifDriver],
        client: Client,
        store: Store,
        services: Callable[[Surroundings], Sequence[Service]],
        greeting: Greeting,
    ) -> None:
        self._switch = switch
        self._store = store
        self._host = host.name
        self._greeting = greeting
        self._reporter = Reporter(client, host, store)
        self._watcher = Watcher(
            client,
            host.name,
            store,
            reporter=self._reporter,
            heard=lambda state, update: self._post(partial(self._hear, state, update)),
            failed=lambda: self._post(self._note_try),
        )
        self._services = Services()
        around = Surroundings(
            host=host.name,
            folder=store.path.parent,
            client=client,
            leg_fault=self._services.leg_fault,
            tell=self._reporter.tell_news,
            in_touch=lambda: self._watcher.in_touch,
            wake=partial(self._post, lambda: None),
        )
        self._reconciler = Reconciler(switch, self._services)
        serving = services(around)
        self._inquirer = Inquirer(around, host, self._reconciler, serving)
        self._services.members = [*serving, self._inquirer]
        self._audits = Audits(0)
        self._runner = Runner(drivers, self._reporter.tell_outcome)
        self._orders: tuple[Order, ...] | None = None
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._doorbell = -1
        self._server_tried = False
        self._problems: tuple[str, ...] = ()

    def run(self) -> NoReturn:
        saved = self._store.open()
        self._doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._switch.start()
        self._services.start()
        if saved is not None:
            self._reconciler.want(saved)
        self._publish()
        start_threads(self._watcher, self._reporter, self._post)
        self._audits = Audits(time.monotonic())
        pause = _FIRST_RETRY_SECONDS
        while True:
            self._take_calls()
            try:
                self._audit_if_due()
                busy = all(self._reconciler.step() for _ in range(_STEPS_BETWEEN_REPORTS))
                self._reporter.lag.applied()
                pause = _FIRST_RETRY_SECONDS
                self._publish()
                if busy:
                    continue
                if self._server_tried:
                    self._greet()
                self._switch.wait(self._doorbell, max(0, self._audits.due - time.monotonic()))
            except SwitchUnavailable as error:
                self._publish(str(error))
                time.sleep(pause)
                pause = min(pause * 2, _LAST_RETRY_SECONDS)

    def _greet(self) -> None:
        if self._watcher.refused:
            self._greeting.refused(self._host, "keeps to its saved state")
        else:
            self._greeting.ready(self._host)

    def _audit_if_due(self) -> None:
        if (began := time.monotonic()) >= self._audits.due:
            try:
                self._reconciler.audit()
            finally:
                self._audits.ran(began, time.monotonic())

    def _publish(self, outage: str = "") -> None:
        problems = tuple(filter(None, [outage, self._store.problem, *self._reconciler.problems]))
        for problem in problems:
            if problem not in self._problems:
                log.error("%s", problem)
        if self._problems and not problems:
            log.info("The host's problems are over.")
        self._problems = problems
        plugging = {order.vif.port_id for order in self._orders or () if order.action == "plug"}
        self._reporter.tell(replace(self._reconciler.report(), problems=problems), plugging)
        self._inquirer.look(outage)
        if self._orders is not None:
            self._runner.want(self._orders, {} if outage else self._reconciler.statuses)

    def _hear(self, state: HostState, update: HostUpdate) -> None:
        if self._inquirer.ask(state, update.questions):
            self._audits.hasten()
        self._reconciler.want(state, update)
        self._reporter.lag.taken()
        self._orders = update.orders
        self._note_try()

    def _note_try(self) -> None:
        self._server_tried = True

    def _post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        os.eventfd_write(self._doorbell, 1)

    def _take_calls(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._doorbell)
        while not self._calls.empty():
            self._calls.get()()
