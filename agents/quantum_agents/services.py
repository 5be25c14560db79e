"""Runs a host's services as one, and keeps the account of their legs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from quantum.model.hoststate import HostPort, HostState
from quantum_agents.placement import closed
from quantum_agents.service import Delta, Leg, Service
from quantum_agents.switch import Outcome, Wiring


class Services:
    def __init__(self) -> None:
        self.members: Sequence[Service] = ()
        self.dirty_legs: set[str] = set()
        self._legs: dict[str, Leg] = {}
        self._present: set[str] = set()
        self._faults: dict[str, str] = {}

    def leg_fault(self, name: str) -> str | None:
        return self._faults.get(name)

    def start(self) -> None:
        for service in self.members:
            service.start()

    def want(self, state: HostState, delta: Delta) -> None:
        for service in self.members:
            service.want(state, delta)
        self._gather_legs()
        self.mark_legs_on(delta.networks)

    def _gather_legs(self) -> None:
        legs = {name: leg for service in self.members for name, leg in service.legs.items()}
        self.dirty_legs.update(name for name, _ in legs.items() ^ self._legs.items())
        self._legs = legs

    def step(self) -> bool:
        worked = [service.step() for service in self.members]
        return any(worked)

    def audit(self) -> None:
        for service in self.members:
            service.audit()
        self._gather_legs()
        self.dirty_legs.update(name for name in self._legs if self._faults.get(name) != "")

    def verdict(self, port: HostPort) -> str | None:
        verdicts = [service.verdict(port) for service in self.members]
        return " ".join(filter(None, verdicts)) or (None if None in verdicts else "")

    def take_reconsidered(self) -> set[str]:
        ids = {id for service in self.members for id in service.reconsidered}
        for service in self.members:
            service.reconsidered.clear()
        return ids

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(problem for service in self.members for problem in service.problems)

    def see_leg(self, name: str, present: bool) -> None:
        (self._present.add if present else self._present.discard)(name)
        self.dirty_legs.add(name)

    def mark_legs_on(self, segment_ids: Collection[str]) -> None:
        if segment_ids:
            legs = self._legs.items()
            self.dirty_legs.update(name for name, leg in legs if leg.segment_id in segment_ids)

    def wirings(
        self, names: Iterable[str], state: HostState, unusable: Mapping[str, str]
    ) -> dict[str, Wiring | None]:
        wirings: dict[str, Wiring | None] = dict.fromkeys(names)
        for name in wirings.keys() & self._present & self._legs.keys():
            leg = self._legs[name]
            if not closed(leg.segment_id, state.networks, unusable):
                network = state.networks[leg.segment_id]
                wirings[name] = Wiring(
                    port_id=name,
                    mac_address=leg.pinned_mac,
                    segment=network.segment,
                    mtu=network.mtu,
                    leg=True,
                )
        return wirings

    def note_legs(
        self,
        names: Iterable[str],
        outcome: Outcome,
        state: HostState,
        faults: Mapping[str, str],
        unusable: Mapping[str, str],
    ) -> None:
        changed = set()
        for name in names:
            before, fault = self._faults.pop(name, None), None
            if leg := self._legs.get(name):
                shut = closed(leg.segment_id, state.networks, unusable)
                fault = shut or faults.get(leg.segment_id) or outcome.failures.get(name)
                if fault or name in outcome.wired:
                    fault = self._faults[name] = fault or ""
            if fault != before:
                changed.add(name)
        for service in self.members if changed else ():
            service.legs_changed(changed)
