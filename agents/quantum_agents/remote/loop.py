"""The remote agent's threads. The server hears from each host however slow the hypervisor is."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from quantum.client import Client
from quantum.errors import ConfigError, QuantumError
from quantum.model import Host
from quantum.model.hoststate import HostState, HostUpdate, Order, Outcome, Report
from quantum.vif import RemoteDriver, VifDriver
from quantum_agents.greeting import Greeting
from quantum_agents.orders import Runner
from quantum_agents.remote.cables import Cables
from quantum_agents.remote.plan import Link
from quantum_agents.remote.reconciler import POLL_SECONDS, Reconciler
from quantum_agents.server import REFUSALS, Reporter, Retry, Watcher, start_threads
from quantum_agents.store import Store

log = logging.getLogger(__name__)

EVERY_HOST = "*"
_LOGOUT_SECONDS = 2  # A session that is left open lapses by itself.


class _Named(Struct):
    name: str


class _Hosts(Struct):
    hosts: list[_Named]


class RemoteAgent:
    """Only the thread that calls `run` touches the reconciler. The others leave it calls."""

    def __init__(
        self,
        host: Host,
        driver: RemoteDriver,
        drivers: Mapping[str, VifDriver],
        client: Client,
        *,
        folder: Path,
        greeting: Greeting,
    ) -> None:
        """If `host` is named `EVERY_HOST`, it is the pattern for each that the token names."""
        self._pattern = host
        self._driver = driver
        self._drivers = drivers
        self._client = client
        self._folder = folder
        self._greeting = greeting
        self._cables = Cables(folder)
        self._reconciler = Reconciler(driver, self._cables, self._publish)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._reporters: dict[str, tuple[Reporter, Store]] = {}
        self._problems: dict[str, tuple[str, ...]] = {}
        self._tried: set[str] = set()

    def run(self) -> NoReturn:
        Store(self._folder, self._pattern.name).open()  # For its lock, which guards the cables.
        self._cables.open()
        for name in self._names():
            self._serve(replace(self._pattern, name=name))
        try:
            while True:
                if not (busy := self._reconciler.step()):
                    for reporter, _ in self._reporters.values():
                        reporter.lag.applied()
                with suppress(queue.Empty):
                    self._calls.get(timeout=0 if busy else POLL_SECONDS)()
                while not self._calls.empty():
                    self._calls.get()()
        finally:
            logout = threading.Thread(target=self._driver.close, daemon=True)
            logout.start()
            logout.join(_LOGOUT_SECONDS)

    def _names(self) -> Sequence[str]:
        if self._pattern.name != EVERY_HOST:
            return [self._pattern.name]
        retry = Retry("ask the server for the token's hosts")
        while True:
            try:
                hosts = hosts_of(self._client)
            except ConfigError:
                raise
            except QuantumError as error:
                self._greet("no host yet", refused=isinstance(error, REFUSALS))
                retry.failed(error)
                continue
            retry.succeeded()
            return hosts

    def _serve(self, host: Host) -> None:
        # The saved state is not acted on: the hypervisor keeps its own networks across a reboot.
        store = Store(self._folder / f"host-{quote(host.name, safe='')}", host.name)
        store.open()
        reporter = Reporter(self._client, host, store)
        self._reporters[host.name] = reporter, store
        self._reconciler.serve(host.name)
        runner = Runner(self._drivers, partial(self._finish, host.name, reporter))

        def heard(state: HostState, update: HostUpdate) -> None:
            runner.want([_wherever_it_is(order) for order in update.orders])
            want = partial(self._reconciler.want, host.name, state, complete=update.complete)
            self._calls.put(want)
            self._calls.put(reporter.lag.taken)
            tried()

        def tried() -> None:
            if not self._greeting.over:
                self._calls.put(partial(self._note_try, host.name, refused=watcher.refused))

        watcher = Watcher(
            self._client, host.name, store, reporter=reporter, heard=heard, failed=tried
        )
        start_threads(watcher, reporter, self._calls.put)

    def _finish(self, host: str, reporter: Reporter, order: Order, outcome: Outcome) -> None:
        if order.vif.driver == self._pattern.hypervisor:
            if order.action == "unplug" or outcome.error:
                link = Link.of_segment(order.vif.segment)
                self._calls.put(partial(self._reconciler.doubt, link))
            if not outcome.error:
                self._calls.put(partial(self._reconciler.hurry, host))
            if order.action == "plug" and not outcome.error:
                outcome = replace(outcome, device=self._device(host, order))
        reporter.tell_outcome(order, outcome)

    def _device(self, host: str, order: Order) -> str:
        wanted = order.vif.mac_address, Link.of_segment(order.vif.segment)
        try:
            nics = self._driver.nics(host)
        except Exception as error:  # The guest has its NIC all the same.
            log.warning("Cannot find the device of port %s. %s", order.vif.port_id, error)
            return ""
        return next((n.device for n in nics if (n.mac_address, Link.of_nic(n)) == wanted), "")

    def _publish(self, host: str, report: Report) -> None:
        reporter, store = self._reporters[host]
        problems = tuple(filter(None, [*(report.problems or ()), store.problem]))
        before, self._problems[host] = self._problems.get(host, ()), problems
        for problem in problems:
            if problem not in before:
                log.error("Host %s: %s", host, problem)
        if before and not problems:
            log.info("The problems of host %s are over.", host)
        reporter.tell(replace(report, problems=problems))

    def _note_try(self, host: str, *, refused: bool) -> None:
        if not refused:
            self._tried.add(host)
        if refused or self._tried == self._reporters.keys():
            self._greet(", ".join(self._reporters), refused=refused)

    def _greet(self, hosts: str, *, refused: bool) -> None:
        if refused:
            self._greeting.refused(f"this {self._pattern.hypervisor} agent", "changes nothing")
        else:
            self._greeting.ready(hosts)


def hosts_of(client: Client) -> list[str]:
    """Those that its token names."""
    if not (hosts := client.request("GET", "/hosts", reply=_Hosts).hosts):
        raise ConfigError("The token names no host. Give [agent] an agent's token.")
    return [host.name for host in hosts]


def _wherever_it_is(order: Order) -> Order:
    """A port that is being unplugged does not follow its guest, so the unplug must."""
    return replace(order, vif=replace(order.vif, host="")) if order.action == "unplug" else order
