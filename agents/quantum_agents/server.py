"""The agent's two conversations with the server. Each has a thread, so neither delays a tap."""

import logging
import random
import threading
import time
from collections.abc import Callable, Container, Mapping
from functools import partial
from itertools import islice
from typing import NoReturn, TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from quantum.client import Client
from quantum.errors import AgentNotFound, Forbidden, HTTPUnauthorized, QuantumError, Unreachable
from quantum.hints import lead
from quantum.model import Host
from quantum.model.hostrouter import RouterReport, Surrender
from quantum.model.hoststate import (
    MAX_REPORT_ITEMS,
    MAX_WAIT_SECONDS,
    PROTOCOL,
    PROTOCOL_HEADER,
    HostState,
    HostUpdate,
    Lease,
    Order,
    Outcome,
    PortReport,
    Receipt,
    Report,
    Stray,
)
from quantum.model.questions import Answer
from quantum_agents.lag import Lag
from quantum_agents.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

SILENCE_SECONDS = MAX_WAIT_SECONDS + 10  # The longest watch, and time for a busy server to answer.
REFUSALS = HTTPUnauthorized, Forbidden  # Of the agent's token.
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 3.0  # Well inside the time after which the server calls an agent dead.
# A quick plug's news (port ready, order done, port wired) comes within this, and takes one report.
_HOLD_SECONDS = 0.1
_MAX_OUTCOMES = 20  # In one report. Each may hold a long description.
_IDS_IN_A_LINE = 20
_HEADERS = {PROTOCOL_HEADER: str(PROTOCOL)}
# A new agent starts this far on, past any report of the last one's that a frozen server still has.
_NUMBER_GAP = 2**24


def _path(host: str) -> str:
    return f"/hosts/{quote(host, safe='')}"


def get_state(client: Client, host: str, query: Mapping[str, object] | None = None) -> HostUpdate:
    path = f"{_path(host)}/state"
    return client.request("GET", path, reply=HostUpdate, query=query, headers=_HEADERS)


class Pace:
    """Keeps an agent's periodic requests at moments of its own.

    Were each a whole period after the last, agents that came back together would stay together.
    """

    def __init__(self) -> None:
        self._phase = random.random()

    def seconds(self, period: float) -> float:
        """Until its next moment. That is at most `period`, and never nothing."""
        left = (self._phase * period - time.monotonic()) % period
        return min(round(left + 0.001, 3), period)


class Retry:
    """Waits longer after each failure, and logs each cause once."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._cause = ""
        self._seconds = _FIRST_RETRY_SECONDS

    def failed(self, error: QuantumError, at_most: float | None = None) -> None:
        if str(error) != self._cause:
            self._cause = str(error)
            mend = " Check [agent] token." if isinstance(error, HTTPUnauthorized) else ""
            log.warning("Cannot %s, and will keep trying. %s%s", self._task, error, mend)
        # The spread keeps a cloud's agents from all coming back in the same instant.
        time.sleep(min(self._seconds, at_most or self._seconds) * random.uniform(0.5, 1))
        self._seconds = min(self._seconds * 2, _LAST_RETRY_SECONDS)

    def succeeded(self) -> None:
        if self._cause:
            log.info("Can %s again.", self._task)
        self._cause, self._seconds = "", _FIRST_RETRY_SECONDS


class Reporter:
    """Registers the host, and sends the latest news of each port, or failing that a heartbeat."""

    def __init__(self, client: Client, host: Host, store: Store) -> None:
        self._client = client
        self._host = host
        self._path = _path(host.name)
        self._store = store
        self._wakeup = threading.Condition()
        self._heartbeat_seconds: float | None = None
        self._pace = Pace()
        self._due = False
        self._holding = False
        """There is news which is worth a short wait for what will follow it."""
        self._ports: dict[str, PortReport] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._routers: dict[str, RouterReport] = {}
        self._surrenders: dict[str, Surrender] = {}
        self._answers: dict[str, Answer] = {}
        self._released: tuple[str, ...] = ()
        self._strays: tuple[Stray, ...] | None = None
        self._problems: tuple[str, ...] = ()
        self._told_routers: dict[str, RouterReport] = {}
        self._number = 0
        self._taken = 0
        self.lag = Lag()
        self.forgotten = threading.Event()
        """The server has lost a report that it took, so its database has been restored."""

    def register(self) -> None:
        receipt = self._client.request(
            "PUT", self._path, self._host, reply=Receipt, headers=_HEADERS
        )
        with self._wakeup:
            self._number = max(self._number, receipt.last_report + _NUMBER_GAP)
            self._keep_pace(receipt)
            self._wakeup.notify()

    def follow(self, state: HostState, update: HostUpdate) -> None:
        """A server that gives everything afresh may have forgotten how the routers stand."""
        with self._wakeup:
            if update.complete or update.removed_routers:
                told = self._told_routers.items()
                self._told_routers = {id: each for id, each in told if id in state.routers}
            if update.complete and self._told_routers:
                self._routers = {id: replace(each) for id, each in self._told_routers.items()}
                self._due = True
                self._wakeup.notify()

    def tell(self, news: Report, plugging: Container[str] = ()) -> None:
        """`plugging` holds the ports whose devices the agent is about to plug."""
        with self._wakeup:
            self._ports.update((port.port_id, port) for port in news.ports)
            strays = self._strays if news.strays is None else news.strays
            rest = (news.released, strays, news.problems or ())
            if rest != (self._released, self._strays, self._problems):
                self._released, self._strays, self._problems = rest
                self._due = True
            for port in news.ports:
                if port.ready and not port.wired and port.port_id in plugging:
                    self._holding = True
                else:
                    self._due = True
            if self._due or (news.ports and self._holding):
                self._wakeup.notify()

    def tell_outcome(self, order: Order, outcome: Outcome) -> None:
        """It is kept until the server has it."""
        with self._wakeup:
            self._outcomes[order.id] = outcome
            self._due |= not (self._holding and outcome.live)
            self._wakeup.notify()

    def tell_news(self, news: Lease | RouterReport | Surrender | Answer) -> None:
        """The latest of each port, or router, is kept until the server has it."""
        with self._wakeup:
            if isinstance(news, Lease):
                self._leases[news.port_id] = news, time.monotonic()
            elif isinstance(news, Surrender):
                self._surrenders[news.floating_ip_id] = news
            elif isinstance(news, Answer):
                self._answers[news.question_id] = news
            else:
                self._routers[news.router_id] = self._told_routers[news.router_id] = news
            self._due = True
            self._wakeup.notify()

    def run(self) -> NoReturn:
        retry = Retry("report to the server")
        with self._wakeup:
            self._wakeup.wait_for(lambda: self._heartbeat_seconds is not None)
        while True:
            try:
                self._send_one()
            except QuantumError as error:
                self._due = True
                retry.failed(error, at_most=(self._heartbeat_seconds or 0) / 3)
            else:
                retry.succeeded()

    def _send_one(self) -> None:
        with self._wakeup:
            if not (self._due or self._holding):
                self._wakeup.wait(self._pace.seconds(self._heartbeat_seconds or 1))
            if self._holding:
                self._wakeup.wait_for(lambda: self._due, _HOLD_SECONDS)
            self._due = self._holding = False
            number = self._number = self._number + 1
            outcomes = dict(islice(self._outcomes.items(), _MAX_OUTCOMES))
            ports = dict(islice(self._ports.items(), MAX_REPORT_ITEMS))
            leases = dict(islice(self._leases.items(), MAX_REPORT_ITEMS))
            routers = dict(islice(self._routers.items(), MAX_REPORT_ITEMS))
            surrenders = dict(islice(self._surrenders.items(), MAX_REPORT_ITEMS))
            answers = dict(islice(self._answers.items(), _MAX_OUTCOMES))
            released, strays, problems = self._released, self._strays, self._problems
        # A VLAN is given up only once no reboot could bring it back from the saved state.
        saved = self._store.flush()
        report = Report(
            number=number,
            ports=tuple(ports.values()),
            outcomes=tuple(outcomes.values()),
            leases=tuple(
                replace(lease, seconds_ago=lease.seconds_ago + time.monotonic() - told)
                for lease, told in leases.values()
            ),
            routers=tuple(routers.values()),
            surrenders=tuple(surrenders.values()),
            answers=tuple(answers.values()),
            released=released[:MAX_REPORT_ITEMS] if saved else (),
            strays=strays and strays[:MAX_REPORT_ITEMS],
            problems=problems[:MAX_REPORT_ITEMS],
            lag=self.lag.seconds,
        )
        try:
            receipt = self._client.request(
                "POST", f"{self._path}/reports", report, reply=Receipt, headers=_HEADERS
            )
        except AgentNotFound:
            self.register()  # The watch may sleep on for a while before it learns of an eviction.
            raise
        with self._wakeup:
            self._keep_pace(receipt)
            if receipt.last_report > number:
                self._number, self._due = receipt.last_report + _NUMBER_GAP, True
                return
            if receipt.last_report < self._taken:
                self.forgotten.set()
            self._taken = number
            self._drop_sent(self._ports, ports)
            self._drop_sent(self._outcomes, outcomes)
            self._drop_sent(self._leases, leases)
            self._drop_sent(self._routers, routers)
            self._drop_sent(self._surrenders, surrenders)
            self._drop_sent(self._answers, answers)

    def _keep_pace(self, receipt: Receipt) -> None:
        self._heartbeat_seconds = receipt.heartbeat_seconds
        # Leaving a frozen server takes twice this, and must not make the host look dead.
        self._client.patience = min(max(receipt.heartbeat_seconds / 5, 0.25), 2)

    def _drop_sent(self, waiting: dict[str, T], sent: Mapping[str, T]) -> None:
        for key, item in sent.items():
            if waiting.get(key) is item:
                del waiting[key]
        self._due |= bool(waiting)


class Watcher:
    """Hands on each state that the server gives, once it is saved, and each change of orders."""

    def __init__(
        self,
        client: Client,
        host: str,
        store: Store,
        *,
        reporter: Reporter,
        heard: Callable[[HostState, HostUpdate], None],
        failed: Callable[[], None],
    ) -> None:
        self._client = client
        self._host = host
        self._store = store
        self._reporter = reporter
        self._heard = heard
        self._failed = failed
        self._state: HostState | None = None
        self._orders: tuple[Order, ...] = ()
        self._pace = Pace()
        self.in_touch = False
        self.refused = False
        """Whether the last try ended with the server turning the token down."""

    def run(self) -> NoReturn:
        retry = Retry("get this host's state")
        while True:
            try:
                self._watch_once()
            except QuantumError as error:
                if isinstance(error, AgentNotFound):
                    self._state = None
                self.in_touch = False
                self.refused = isinstance(error, REFUSALS)
                self._reporter.lag.watched(well=False)
                self._failed()
                retry.failed(error)
            else:
                self.in_touch = True
                self._reporter.lag.watched(well=True)
                retry.succeeded()

    def _watch_once(self) -> None:
        if self._state is None:
            self._reporter.register()
        if self._reporter.forgotten.is_set():
            self._reporter.forgotten.clear()
            self._state = None
        query: dict[str, object]
        if before := self._state:
            # After a failure, only an answer shows that the host is in step again.
            wait = self._pace.seconds(MAX_WAIT_SECONDS) if self.in_touch else 0
            query = {"cursor": before.cursor, "wait": wait}
        else:  # A server queues requests for whole states, so a long silence is no sign of a fault.
            query = {"wait": MAX_WAIT_SECONDS}
        update = get_state(self._client, self._host, query)
        if before is None and not update.complete:
            raise Unreachable("The server gave a part of the state when asked for all of it.")
        self.refused = False
        state = self._state = (before or HostState()).updated(update)
        self._reporter.follow(state, update)
        named = update.names_anything
        if before is None or update.complete or named or state.releases != before.releases:
            # An order is not saved: by the next start it may have been withdrawn.
            self._store.record(state, replace(update, orders=(), questions=(), request_ids=()))
        elif update.orders == self._orders and not update.questions:
            return
        self._orders = update.orders
        for start in range(0, len(update.request_ids), _IDS_IN_A_LINE):
            ids = lead(*update.request_ids[start : start + _IDS_IN_A_LINE])
            log.info("%sHost %s has news%s.", ids, self._host, _summary(update))
        self._reporter.lag.heard()
        self._heard(state, update)


def start_threads(
    watcher: Watcher, reporter: Reporter, post: Callable[[Callable[[], None]], None]
) -> None:
    """`post` leaves a call for the agent's main loop.

    An agent that lost a thread would look healthy and do nothing, so that loop raises its error.
    """

    def supervise(task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            post(partial(_raise, error))

    for task in (watcher.run, reporter.run):
        threading.Thread(target=supervise, args=[task], daemon=True).start()


def _raise(error: Exception) -> None:
    raise error


def _summary(update: HostUpdate) -> str:
    counts = {
        "network": len(update.renewed),
        "port": len(update.ports) + len(update.removed_ports),
        "peer": len(update.peers) + len(update.removed_peers),
        "router": len(update.routers) + len(update.removed_routers),
        "security group": len(update.groups) + len(update.removed_groups),
        "group member": len(update.members) + len(update.removed_members),
        "order": len(update.orders),
        "question": len(update.questions),
    }
    told = ", ".join(f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)
    return told and f" of {told}"
