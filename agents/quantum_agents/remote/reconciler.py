"""Brings a hypervisor's hosts to the state that the server wants, and says how they stand."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from quantum.errors import PlugError
from quantum.model.hoststate import HostNetwork, HostState, PortReport, Release, Report
from quantum.vif import Nic, RemoteDriver
from quantum_agents.remote.attempts import Attempts, Task
from quantum_agents.remote.cables import Cables
from quantum_agents.remote.plan import Cable, Link, Plan, plan

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
_AUDIT_SECONDS = 30.0  # Anyone may remove a network that no guest is on.
_FORGET_SECONDS = 60.0  # A guest that moves between two hosts' reads is briefly on neither.
_READ: Task = ("read",)


@dataclass
class _Prepared:
    link: Link
    mtu: int
    audit_at: float


@dataclass
class _Host:
    name: str
    state: HostState
    attempts: Attempts = field(default_factory=Attempts)
    prepared: dict[str, _Prepared] = field(default_factory=dict)
    released: set[str] = field(default_factory=set)
    told: dict[str, PortReport] = field(default_factory=dict)

    def has(self, network: HostNetwork) -> bool:
        made = self.prepared.get(network.id)
        wanted = Link.of_segment(network.segment), network.mtu
        return made is not None and (made.link, made.mtu) == wanted


class _Chore(NamedTuple):
    due: float
    host: _Host
    task: Task
    call: Callable[[], None]


class Reconciler:
    """For one thread. The hosts go together, as they share networks and pass guests around."""

    def __init__(
        self, driver: RemoteDriver, cables: Cables, tell: Callable[[str, Report], None]
    ) -> None:
        self._driver = driver
        self._cables = cables
        self._tell = tell
        self._served: set[str] = set()
        self._hosts: dict[str, _Host] = {}
        self._nics: dict[str, Sequence[Nic]] = {}
        self._first_seen: dict[Cable, float] = {}
        self._missing_since: dict[Cable, float] = {}

    def serve(self, name: str) -> None:
        """A pulled cable may be on this host, even while the server says nothing of it."""
        self._served.add(name)

    def want(self, name: str, state: HostState, *, complete: bool) -> None:
        host = self._hosts.setdefault(name, _Host(name, state))
        host.state = state
        host.prepared = {id: made for id, made in host.prepared.items() if id in state.networks}
        host.released &= {release.id for release in state.releases}
        if complete:
            host.told = {}

    def doubt(self, link: Link) -> None:
        """A network may have been removed, from every host of the pool or cluster."""
        for host in self._hosts.values():
            host.prepared = {id: made for id, made in host.prepared.items() if made.link != link}

    def hurry(self, name: str) -> None:
        """The hypervisor has just answered, so an earlier failure is no reason to wait."""
        if name in self._hosts:
            self._hosts[name].attempts.hurry(_READ)

    def step(self) -> bool:
        """Read every host, and act on it. True if work is left that could be done at once."""
        self._read()
        plans = self._plan()
        for name, each in plans.items():
            self._keep_nics(self._hosts[name], each)
        self._publish(self._plan() if any(each.lock for each in plans.values()) else plans)

        # Networks come last and for a limited time, as hundreds of them must not hold up a poll.
        started = time.monotonic()
        chores = [c for name in plans for c in self._chores(self._hosts[name]) if c.due <= started]
        chores.sort(key=lambda chore: chore.due)
        if not chores:
            return False
        while chores and time.monotonic() - started < POLL_SECONDS:
            chore = chores.pop(0)
            chore.host.attempts.run(chore.task, chore.call)
            if chore.task[0] == "release":
                self._publish(self._plan())
        self._publish(self._plan())
        return bool(chores) or any(
            chore.due == 0 for name in plans for chore in self._chores(self._hosts[name])
        )

    def _read(self) -> None:
        self._nics = {}
        for host in self._hosts.values():
            if not host.attempts.run(_READ, partial(self._read_one, host)):
                self._publish_one(host, None)
        now = time.monotonic()
        seen = {Cable.of(nic) for nics in self._nics.values() for nic in nics}
        all_read = self._nics.keys() >= self._served
        kept = {} if all_read else self._first_seen
        self._first_seen = kept | {cable: self._first_seen.get(cable, now) for cable in seen}
        missing = self._cables.pulled - seen if all_read else ()
        self._missing_since = {cable: self._missing_since.get(cable, now) for cable in missing}
        gone = {cable for cable, at in self._missing_since.items() if now - at > _FORGET_SECONDS}
        with suppress(PlugError):  # A stale entry does no harm.
            self._cables.save(self._cables.pulled - gone)

    def _read_one(self, host: _Host) -> None:
        self._nics[host.name] = self._driver.nics(host.name)

    def _plan(self) -> dict[str, Plan]:
        unready = {
            (host.name, network.id): host.attempts.reason(("prepare", network.id))
            or f"The agent is making the network on host {host.name}."
            for host in self._hosts.values()
            for network in host.state.networks.values()
            if not host.has(network)
        }
        return plan(
            {name: host.state for name, host in self._hosts.items()},
            self._nics,
            unready=unready,
            pulled=self._cables.pulled,
            first_seen=self._first_seen,
            can_lock=self._driver.can_lock,
        )

    def _keep_nics(self, host: _Host, todo: Plan) -> None:
        calls = {("pull", *Cable.of(nic)): partial(self._pull, nic) for nic in todo.pull}
        for nic, addresses in todo.lock.items():
            calls["lock", *Cable.of(nic)] = partial(self._lock, host, nic, addresses)
        calls |= {("put", *Cable.of(nic)): partial(self._put_back, nic) for nic in todo.put_back}
        host.attempts.keep_only({*calls, *(chore.task for chore in self._chores(host))})
        for task, call in calls.items():
            host.attempts.run(task, call)

    def _pull(self, nic: Nic) -> None:
        try:
            # First, or a crash would leave it out for good.
            self._cables.save(self._cables.pulled | {Cable.of(nic)})
        finally:
            self._driver.connect(nic, False)  # A full disk must not keep a guest connected.
        log.info("Disconnected the NIC %s of guest %s.", nic.mac_address, nic.instance)

    def _lock(self, host: _Host, nic: Nic, addresses: tuple[str, ...] | None) -> None:
        self._driver.lock(nic, addresses)
        now = replace(nic, locked_to=addresses)
        self._nics[host.name] = [now if each == nic else each for each in self._nics[host.name]]

    def _put_back(self, nic: Nic) -> None:
        self._driver.connect(nic, True)
        self._cables.save(self._cables.pulled - {Cable.of(nic)})
        log.info("Connected the NIC %s of guest %s.", nic.mac_address, nic.instance)

    def _chores(self, host: _Host) -> list[_Chore]:
        occupied = {Link.of_nic(nic) for nic in self._nics[host.name]}
        chores = []
        for release in host.state.releases:
            if release.id not in host.released:
                task, call = ("release", release.id), partial(self._release, host, release)
                chores.append(_Chore(host.attempts.due(task), host, task, call))
        for network in host.state.networks.values():
            task, call = ("prepare", network.id), partial(self._prepare, host, network)
            if not host.has(network):
                chores.append(_Chore(host.attempts.due(task), host, task, call))
            elif (made := host.prepared[network.id]).link in occupied:
                made.audit_at = time.monotonic()  # Whoever takes the last NIC may take it too.
            else:
                chores.append(_Chore(made.audit_at, host, task, call))
        return chores

    def _prepare(self, host: _Host, network: HostNetwork) -> None:
        host.prepared.pop(network.id, None)
        self._driver.prepare(host.name, network.segment, network.mtu)
        host.prepared[network.id] = _Prepared(
            Link.of_segment(network.segment), network.mtu, time.monotonic() + _AUDIT_SECONDS
        )

    def _release(self, host: _Host, release: Release) -> None:
        link = Link.of_segment(release.segment)
        # Even a failed release may remove it, though not so likely that ports should go unready.
        for each in self._hosts.values():
            for made in each.prepared.values():
                if made.link == link:
                    made.audit_at = time.monotonic()
        self._driver.release(host.name, release.segment)
        self.doubt(link)
        host.released.add(release.id)

    def _publish(self, plans: Mapping[str, Plan]) -> None:
        for name, each in plans.items():
            self._publish_one(self._hosts[name], each)

    def _publish_one(self, host: _Host, found: Plan | None) -> None:
        """With nothing found, the host's ports and strays stay as they were."""
        news: tuple[PortReport, ...] = ()
        if found:
            news = tuple(port for port in found.ports if host.told.get(port.port_id) != port)
            host.told = {port.port_id: port for port in found.ports}
        report = Report(
            ports=news,
            released=tuple(sorted(host.released)),
            strays=tuple(found.strays) if found else None,
            problems=tuple(dict.fromkeys(host.attempts.reasons())),
        )
        self._tell(host.name, report)
