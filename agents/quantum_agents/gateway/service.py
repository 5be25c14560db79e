"""Keeps a namespace for each router and each edge, and says how they are doing."""

import logging
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from quantum.model.hostrouter import HostRouter, RouterReport, Surrender
from quantum.model.hoststate import HostPort, HostState
from quantum_agents import repairs, spaces
from quantum_agents.gateway import plans
from quantum_agents.gateway.attachments import (
    Attachment,
    attachments,
    leg_of,
    legs_of,
    own_attachments,
)
from quantum_agents.gateway.audience import Audience
from quantum_agents.gateway.installation import FAILURES, Installation
from quantum_agents.gateway.plans import EDGE, ROUTER, Transit
from quantum_agents.service import Delta, Service, Surroundings

log = logging.getLogger(__name__)

# These files last as long as the namespaces do, and a full disk must not stop a router.
FOLDER = Path("/run/quantum-gateways")

_ROUTER_DOWN = "The router is administratively down. Set its admin_state_up to true."
_PORT_DOWN = "The port is administratively down. Set its admin_state_up to true."
_PATIENCE_AUDITS = 2  # For so long, a guest's status waits for its router's legs and edge.


class Gateways(Service):
    """Routers and edges are known here by the names of their namespaces."""

    def __init__(self, around: Surroundings) -> None:
        super().__init__(around)
        self._state = HostState()
        self._audience = Audience(around.host)
        self._installations: dict[str, Installation] = {}
        self._ends: dict[str, list[Attachment]] = {}
        """The ports of each that should exist."""
        self._owners: dict[str, str] = {}
        """By port id and by leg name."""
        self._dirty: dict[str, None] = {}
        """In the order of their turns."""
        self._remembered: set[str] | None = None
        """Those that may be no more than the saved state's, and have moved since."""
        self._doubted: set[str] = set()
        """Those that wait for the server's word, or else for the first audit."""
        self._elected: set[str] = set()
        self._waiting: dict[str, set[str]] = {}
        """The guests that each router has yet to be told of."""
        self._starting: dict[str, int] = {}
        """The distributed routers of which it is too soon to say, and their age in audits."""
        self._surrendered: set[str] = set()
        """The floating IPs that have been taken away, and may still be set up."""
        self._reports: dict[str, RouterReport] = {}

    def start(self) -> None:
        spaces.require()
        folders = [path.name for path in FOLDER.glob("quantum-*")]
        for name in {*spaces.names(ROUTER), *spaces.names(EDGE), *folders}:
            self._installation(name)

    def want(self, state: HostState, delta: Delta) -> None:
        self._state = state
        places = self._audience.update(state, delta)
        for id in delta.routers:
            self._reports.pop(id, None)
            if old := delta.before.routers.get(id):
                self._note_floating_ips(old, state.routers.get(id))
        changed = self._changed(delta)
        if self._remembered is None:
            self._remembered = changed | self._installations.keys()
            changed = set(self._remembered)
            self._doubted = set(filter(self._may_have_moved, changed))
        else:
            self._remembered -= changed
            changed |= self._doubted
            self._doubted = set()
        for name in changed:
            self._take_note(name)
        # Routers before their edges. What goes comes first, as its addresses may be wanted again.
        self._mark(sorted(changed, key=lambda name: (name.startswith(EDGE), name in self._ends)))
        self._mark(
            ROUTER + router.id
            for router in (state.routers.values() if places else ())
            if router.mode == "distributed"
            for end in self._ends.get(ROUTER + router.id, ())
            if end.network.id in places or (end.port.central and end.port.network_id in places)
        )

    def legs_changed(self, names: Collection[str]) -> None:
        owners = {self._owners[name] for name in names if name in self._owners}
        self._mark(owners)
        for owner in owners & self._installations.keys() - (self._remembered or set()):
            self._installations[owner].claim_afresh(lambda claim: claim.leg in names)

    def step(self) -> bool:
        for name in self._elected:
            if (failover := self._installations[name].failover).changed:
                failover.changed = False
                self._mark([name])
        if not self._dirty:
            return False
        name = next(iter(self._dirty))
        del self._dirty[name]
        self._work_on(name)
        while self._surrendered and not self._dirty:
            self.around.tell(Surrender(self._surrendered.pop()))
        return True

    def audit(self) -> None:
        if self._remembered is None:
            return
        self._remembered.clear()
        self._doubted.clear()
        for name in self._starting:
            self._starting[name] += 1
            self._release_guests(name)
        for name, installation in self._installations.items():
            # Out of touch, it may be claiming what has moved. An election settles that by itself.
            if name in self._elected or self.around.in_touch():
                installation.repeat_claims()
            if installation.fault != "" or installation.damage():
                self._mark([name])

    def verdict(self, port: HostPort) -> str | None:
        if port.role == "guest":
            starting = (name for name, age in self._starting.items() if age < _PATIENCE_AUDITS)
            for name in (*self._dirty, *starting):
                if any(end.network.id == port.segment_id for end in self._ends.get(name, ())):
                    self._waiting.setdefault(name, set()).add(port.id)
                    return None
            return ""
        if port.role not in ("router", "gateway", "edge"):
            return ""
        if not port.admin_state_up:
            return _PORT_DOWN
        if port.id not in self._owners:
            routers = self._state.routers.values()
            named = any(port.id in (router.gateway, *router.interfaces) for router in routers)
            return _ROUTER_DOWN if named else None
        if (fault := self._fault(self._owners[port.id])) != "":
            return fault
        return self.around.leg_fault(leg_of(port))

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(filter(None, (each.fault for each in self._installations.values())))

    def standing(self, router: HostRouter) -> RouterReport | None:
        """What it would report now. None if it is too soon to say."""
        return self._judge(router)

    def _changed(self, delta: Delta) -> set[str]:
        """The routers and edges that a change concerns, but for their guests."""
        states = (delta.before, self._state)
        ports = {
            port.id: port
            for state in states
            for port in (
                state.ports.values() if delta.networks else map(state.ports.get, delta.ports)
            )
            if port and port.role in ("router", "gateway", "edge")
            if port.id in delta.ports or port.segment_id in delta.networks
        }
        self.reconsidered.update(ports)
        changed = {EDGE + port.id for port in ports.values() if port.role == "edge"}
        for state in states:
            for router in (
                state.routers.values() if ports else map(state.routers.get, delta.routers)
            ):
                if router is None:
                    continue
                named = {router.gateway, *router.interfaces}
                if router.id in delta.routers or not named.isdisjoint(ports):
                    self.reconsidered |= named
                    changed.add(ROUTER + router.id)
                    if router.mode == "distributed" and router.gateway:
                        changed.add(EDGE + router.gateway)
        return changed

    def _note_floating_ips(self, old: HostRouter, new: HostRouter | None) -> None:
        """Their last host may have drawn their traffic until just now, when it surrendered them."""
        kept = new.floating_ips if new else ()
        self._surrendered |= {each.id for each in old.floating_ips} - {each.id for each in kept}
        if new and kept and new == replace(old, serial=new.serial):
            log.info("Announcing the floating IPs of router %s again.", new.id)
            addresses = {each.address for each in kept}
            for name in self._installations.keys() & {ROUTER + new.id, self._edge_of(new)}:
                self._installations[name].claim_afresh(lambda claim: claim.address in addresses)

    def _may_have_moved(self, name: str) -> bool:
        """After a reboot. To bring such a router back would take its MACs from its new host."""
        router, known = self._router(name), self._installations.get(name)
        return bool(router and router.mode == "single" and known and known.space.identity is None)

    def _take_note(self, name: str) -> None:
        for end in self._ends.pop(name, ()):
            if self._owners.get(end.leg_name) == name:
                del self._owners[end.port.id], self._owners[end.leg_name], self.legs[end.leg_name]
        router = self._router(name)
        if router and router.admin_state_up:
            ends = own_attachments(router, self._state)
        elif router or not (ends := attachments([name.removeprefix(EDGE)], self._state)):
            return
        self._ends[name] = ends
        self.legs.update(legs_of(ends, shared=bool(router and router.mode == "distributed")))
        self._owners.update((key, name) for end in ends for key in (end.port.id, end.leg_name))

    def _work_on(self, name: str) -> None:
        installation = self._installation(name)
        try:
            if name in self._ends:
                self._build(name, installation)
            else:
                self._elected.discard(name)
                self._starting.pop(name, None)
                self.sites.pop(name, None)
                installation.remove()
                del self._installations[name]
            installation.fault = ""
        except FAILURES as error:
            installation.fault = f"{str(error).rstrip('.')}."
        self._release_guests(name)
        self.reconsidered.update(end.port.id for end in self._ends.get(name, ()))
        router = self._router(name)
        for each in [router] if router else self._routers_behind(name):
            self._report(each)

    def _build(self, name: str, installation: Installation) -> None:
        if damage := installation.damage():
            repairs.log.warning("Repairing the namespace %s: %s.", name, damage)
        quietly = name in (self._remembered or ())
        if router := self._router(name):
            self._build_router(router, installation, quietly)
        else:
            routers = self._routers_behind(name)
            transits = [Transit(router, self._number(router)) for router in routers]
            if installation.apply(plans.edge_plan(self._ends[name][0], transits), quietly=quietly):
                self._mark(ROUTER + router.id for router in routers)
        installation.see_if_active()
        installation.announce()

    def _build_router(self, router: HostRouter, installation: Installation, quietly: bool) -> None:
        name, edge = installation.space.name, self._edge_of(router)
        if edge and self._installation(edge).space.identity is None:
            self._work_on(edge)
        number = self._number(router) if edge else -1
        plan = plans.router_plan(router, self._state, self._audience, self.around.host, number)
        link = edge and installation.link
        (self._elected.add if router.mode == "ha" else self._elected.discard)(name)
        new = installation.apply(plan, elected=router.mode == "ha", quietly=quietly)
        if edge and link != installation.link:
            self._installations[edge].outdated = True
            self._mark([edge])
        ends = self._ends[name]
        if new and name in self.sites:
            del self.sites[name]
            self._mark([name])  # The next step offers it afresh, so that metadata listens again.
        else:
            self.sites[name] = frozenset(e.network.id for e in ends if e.port.role == "router")
        if router.mode == "ha":
            needed = (end for end in ends if end.network.admin_state_up)
            faults = {end.device: self.around.leg_fault(end.leg_name) for end in needed}
            if None not in faults.values():
                installation.failover.stand(faulty=[name for name in faults if faults[name]])

    def _report(self, router: HostRouter) -> None:
        name, report = ROUTER + router.id, self._judge(router)
        if report is None and router.mode == "distributed":
            self._starting.setdefault(name, 0)
        elif self._starting.pop(name, None) is not None:
            self._release_guests(name)
        if report and report != self._reports.get(router.id):
            self._reports[router.id] = report
            self.around.tell(report)

    def _release_guests(self, name: str) -> None:
        self.reconsidered |= self._waiting.pop(name, set())

    def _judge(self, router: HostRouter) -> RouterReport | None:
        """None if it is too soon to say."""
        if not router.admin_state_up:
            return RouterReport(router_id=router.id, state="standby", reason=_ROUTER_DOWN)
        name = ROUTER + router.id
        names = list(filter(None, [name, self._edge_of(router)]))
        faults = list(map(self._fault, names))
        if any(faults):
            reason = " ".join(filter(None, faults))
            return RouterReport(router_id=router.id, state="failed", reason=reason)
        ends = [end for name in names for end in self._ends[name]]
        leg_faults = [self.around.leg_fault(end.leg_name) for end in ends]
        if None in faults or None in leg_faults or not self._dirty.keys().isdisjoint(names):
            return None
        reason = " ".join(dict.fromkeys(filter(None, leg_faults)))
        legs = list(zip(ends, leg_faults, strict=True))
        open_legs = [fault for end, fault in legs if end.network.admin_state_up]
        if open_legs and all(open_legs):
            return RouterReport(router_id=router.id, state="failed", reason=reason)
        if not self._installations[name].active:
            return RouterReport(router_id=router.id, state="standby", reason=reason)
        working = [end for end, fault in legs if not fault]
        return RouterReport(
            router_id=router.id,
            state="active",
            reason=reason,
            floating_ips=plans.served_floating_ips(router, working),
            serial=router.serial,
        )

    def _fault(self, name: str) -> str | None:
        return self._installations[name].fault if name in self._installations else None

    def _installation(self, name: str) -> Installation:
        if name not in self._installations:
            self._installations[name] = Installation(name, FOLDER / name, self.around)
        return self._installations[name]

    def _router(self, name: str) -> HostRouter | None:
        return self._state.routers.get(name.removeprefix(ROUTER))

    def _edge_of(self, router: HostRouter) -> str:
        name = EDGE + router.gateway
        return name if router.mode == "distributed" and name in self._ends else ""

    def _routers_behind(self, edge: str) -> list[HostRouter]:
        routers = self._state.routers.values()
        return [each for each in routers if each.admin_state_up and self._edge_of(each) == edge]

    def _number(self, router: HostRouter) -> int:
        installation = self._installation(ROUTER + router.id)
        if installation.number < 0:
            taken = {each.number for each in self._installations.values()}
            installation.number = next(number for number in count() if number not in taken)
        return installation.number

    def _mark(self, names: Iterable[str]) -> None:
        self._dirty.update(dict.fromkeys(name for name in names if name not in self._doubted))
