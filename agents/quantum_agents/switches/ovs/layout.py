"""Keeps the bridge's flows as its parts change. Nothing here does I/O."""

from collections import Counter
from collections.abc import Collection, Mapping

from quantum.model.filters import Group, Member, MemberKey
from quantum_agents.switch import Wiring
from quantum_agents.switches.ovs import pipeline, rules
from quantum_agents.switches.ovs.tables import Flows


class Layout:
    """The bridge's networks and ports, the flows that follow from them, and their changes."""

    def __init__(self, *, userspace: bool) -> None:
        self.flows = pipeline.fixed(userspace=userspace)
        self.trunks: dict[int, tuple[int, int] | None] = {}
        self.guests: dict[int, Wiring] = {}
        self._userspace = userspace
        self._members: dict[MemberKey, Member] = {}
        self._holders: Counter[tuple[str, str]] = Counter()
        """How many members of a group have each prefix."""
        self._parts: dict[int, dict[int, set[int]]] = {}
        self._owned: dict[tuple[int | str, ...], Flows] = {}
        self._before: dict[str, str | None] = {}

    def set_networks(self, trunks: dict[int, tuple[int, int] | None]) -> None:
        old, self.trunks = self.trunks, trunks
        for key in old.keys() - trunks.keys():
            for port in set().union(*self._parts.get(key, {}).values()):
                self.set_guest(port, None)
        changed = {key for key, _ in old.items() ^ trunks.items()}
        for key in changed:  # All go before any comes, as a VLAN may pass from one to another.
            self._own(("network", key), {})
        for key in changed:
            self._render(key)

    def set_metadata(self, addresses: Collection[str]) -> None:
        self._own(("metadata",), pipeline.metadata(addresses))

    def set_groups(self, groups: Mapping[str, Group | None]) -> None:
        for id, group in groups.items():
            self._own(("group", id), rules.group(group) if group else {})

    def set_members(self, members: Mapping[MemberKey, Member | None]) -> None:
        for key, member in members.items():
            if old := self._members.pop(key, None):
                self._count(old, by=-1)
            if member:
                self._members[key] = member
                self._count(member, by=1)

    def set_guest(self, port: int, wiring: Wiring | None) -> None:
        before = self.guests.pop(port, None)
        old, new = (pipeline.key(each.segment) if each else None for each in (before, wiring))
        if wiring:
            self.guests[port] = wiring
        self._own(("guest", port), self._flows_of(port, wiring) if wiring else {})
        if new == old:
            return
        part = port // pipeline.PORTS_IN_PART
        for changed in (old, new):
            if changed is not None:
                parts = self._parts.setdefault(changed, {})
                ports = parts[part] = parts.get(part, set()) ^ {port}
                self._own(("part", changed, part), pipeline.flood_part(changed, part, ports))
                if not ports:
                    del parts[part]
                if not parts:
                    del self._parts[changed]
                self._render(changed)

    def take_changes(self) -> dict[str, str | None]:
        """The flows that differ from those at the last call. None is one to delete."""
        before, self._before = self._before, {}
        flows = self.flows
        return {match: flows.get(match) for match, was in before.items() if flows.get(match) != was}

    def _flows_of(self, port: int, wiring: Wiring) -> Flows:
        if wiring.leg:
            return pipeline.leg(port, wiring)
        return pipeline.guest(port, wiring, userspace=self._userspace)

    def _count(self, member: Member, by: int) -> None:
        for prefix in member.prefixes:
            held = member.group_id, prefix
            self._holders[held] += by
            self._own(("member", *held), rules.member(*held) if self._holders[held] else {})
            if not self._holders[held]:
                del self._holders[held]

    def _render(self, key: int) -> None:
        if key in self.trunks:
            flows = pipeline.network(key, self.trunks[key], self._parts.get(key, {}))
            self._own(("network", key), flows)

    def _own(self, owner: tuple[int | str, ...], flows: Flows) -> None:
        for match in self._owned.pop(owner, {}):
            self._before.setdefault(match, self.flows.pop(match, None))
        for match in flows:
            self._before.setdefault(match, self.flows.get(match))
        self.flows.update(flows)
        if flows:
            self._owned[owner] = flows
