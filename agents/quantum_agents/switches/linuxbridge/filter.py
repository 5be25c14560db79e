"""The nftables table that judges filtered ports' IP packets. Nothing here does I/O.

br_netfilter shows it what crosses a bridge, reassembled, with a mark that names the port. Every
packet is judged by its connection's first, against the rules of the moment. So a connection ends
with the rule or the membership that allowed it, and no entry of conntrack's has to be found.

Ports with the same groups and grants share a *profile*, whose chains jump to the groups'. A port of
a known profile, like a group's member, is only elements of sets.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import collapse_addresses, ip_network
from itertools import count, product
from typing import Any

from quantum.model.filters import Group, Member, MemberKey, PortFilter, Rule
from quantum_agents.switches.linuxbridge import marks
from quantum_agents.switches.linuxbridge.filter_rules import FIXED, allowing
from quantum_agents.switches.nftables import Element, Table

Profile = tuple[tuple[str, ...], tuple[Rule, ...]]

_DIRECTIONS = ("ingress", "egress")
_FIRST_ZONE = _ZONES = 1 << 15  # Other programs count theirs from 1.


class Filter(Table):
    def __init__(self) -> None:
        super().__init__("inet", "quantum_filter", FIXED)
        self.zones: dict[str, int] = {}
        """By bridge."""
        self._groups: dict[str, Group] = {}
        self._rendered: dict[str, dict[str, list[str]]] = {}
        """Each group's chains."""
        self._members: defaultdict[str, set[str]] = defaultdict(set)
        self._wide: dict[str, dict[str, list[Any]]] = {}
        """By group and port, the members' prefixes that are more than one address."""
        self._ports: dict[str, Profile] = {}
        self._users: Counter[Profile] = Counter()
        self._numbers: dict[Profile, int] = {}
        self._reshaped = False

    def set_bridges(self, bridges: Mapping[str, tuple[int, bool]]) -> None:
        """Each has its index, so that a restart keeps its zone, and whether it is shared."""
        self.zones = {name: zone for name, zone in self.zones.items() if name in bridges}
        taken = set(self.zones.values())
        for name in sorted(bridges.keys() - self.zones.keys(), key=bridges.__getitem__):
            zones = (_FIRST_ZONE + number % _ZONES for number in count(bridges[name][0]))
            self.zones[name] = next(zone for zone in zones if zone not in taken)
            taken.add(self.zones[name])
        own = (name for name, (_, shared) in bridges.items() if not shared)
        whole = (("bridge_zones", f'"{name}" : {self.zones[name]}') for name in own)
        self.put((), [*whole, *(("zones", str(zone)) for zone in taken)])

    def note(
        self, groups: Mapping[str, Group | None], members: Mapping[MemberKey, Member | None]
    ) -> None:
        for id, group in groups.items():
            if group != self._groups.pop(id, None):
                self._rendered.pop(id, None)
                self._reshaped = True
            if group:
                self._groups[id] = group
        widened = {key[0] for key, member in members.items() if self._note_member(key, member)}
        for id in widened:
            self.put(("ranges", id), self._ranges(id))

    def open(self, device: str, mark: int, port: PortFilter, bridge: str) -> None:
        profile = port.groups, port.granted
        if self._ports.get(device) != profile:
            self.close(device)
            self._ports[device] = profile
            self._users[profile] += 1
        if profile not in self._numbers:
            self._numbers[profile] = marks.number_for(repr(profile), self._numbers.values())
            self._reshaped = True
        elements = [*_identity(mark, port)]
        elements.append(("profiles", f"{mark} : {marks.of_profile(self._numbers[profile])}"))
        zone = self.zones[bridge]
        elements.append(("port_zones", f"{mark} : {zone}"))
        elements += (("mac_zones", f'"{bridge}" . {mac} : {zone}') for mac in port.mac_addresses)
        self.put(device, elements)

    def welcome(self, device: str, mark: int | None) -> None:
        """While it has a mark here, the guest's TCP connections may resume from the other end."""
        self.put(("newcomer", device), () if mark is None else [("newcomers", str(mark))])

    def close(self, device: str) -> None:
        self.put(device, ())
        if profile := self._ports.pop(device, None):
            self._users[profile] -= 1
            if not self._users[profile]:
                del self._users[profile]
                self._reshaped = True

    def settle(self) -> None:
        """Bring the chains into line with what was noted, opened and closed."""
        if not self._reshaped:
            return
        self._numbers = {key: n for key, n in self._numbers.items() if key in self._users}
        chains: dict[str, list[str]] = {}
        for id, group in self._groups.items():
            if id not in self._rendered:
                self._rendered[id] = {
                    f"{way}_{id}": self._rules_for(group.rules, way) for way in _DIRECTIONS
                }
            chains |= self._rendered[id]
        entries = []
        for (ids, granted), number in self._numbers.items():
            for way in _DIRECTIONS:
                name = f"{way}_profile{number}"
                jumps = [f"jump {way}_{id}" for id in ids if id in self._groups]
                chains[name] = jumps + self._rules_for(granted, way)
                entries.append((f"{way}_of", f"{marks.of_profile(number)} : jump {name}"))
        self.put(("profiles",), entries)
        named = {rule.remote_group for group in self._groups.values() for rule in group.rules}
        remotes = filter(None, named | self._members.keys())
        sets = {_set(id, v): f"ipv{v}_addr" for id in remotes for v in (4, 6)}
        for id, version in product(self._wide, (4, 6)):
            sets[_set(id, version, "ranges")] = f"ipv{version}_addr; flags interval"
        self.shape(sets, chains)
        self._reshaped = False

    def _note_member(self, key: MemberKey, member: Member | None) -> bool:
        """True if the group's ranges may have changed."""
        group_id, port_id = key
        prefixes = [ip_network(text) for text in member.prefixes] if member else []
        single = (each for each in prefixes if each.num_addresses == 1)
        self.put(key, ((_set(group_id, each.version), str(each[0])) for each in single))
        self._reshaped |= group_id not in self._members
        if member:
            self._members[group_id].add(port_id)
        else:
            self._members[group_id].discard(port_id)
        if not self._members[group_id]:
            del self._members[group_id]
            self._reshaped = True
        by_port = self._wide.pop(group_id, {})
        had_ranges, old = bool(by_port), by_port.pop(port_id, [])
        if wide := [each for each in prefixes if each.num_addresses > 1]:
            by_port[port_id] = wide
        if by_port:
            self._wide[group_id] = by_port
        if had_ranges != bool(by_port):  # Rules look in a set of ranges only while there is one.
            for id, group in self._groups.items():
                if any(rule.remote_group == group_id for rule in group.rules):
                    self._rendered.pop(id, None)
            self._reshaped = True
        return wide != old

    def _ranges(self, group_id: str) -> Iterator[Element]:
        """Those of one set may not overlap."""
        wide = [each for its in self._wide.get(group_id, {}).values() for each in its]
        for version in (4, 6):
            merged = collapse_addresses(each for each in wide if each.version == version)
            yield from ((_set(group_id, version, "ranges"), str(each)) for each in merged)

    def _rules_for(self, rules: Iterable[Rule], direction: str) -> list[str]:
        own = sorted((r for r in rules if r.direction == direction), key=lambda rule: rule.id)
        return allowing([(rule, remote) for rule in own for remote in self._remotes(rule)])

    def _remotes(self, rule: Rule) -> Iterator[str]:
        if not rule.remote_group:
            yield rule.remote_prefix or ""
            return
        yield "@" + _set(rule.remote_group, rule.ip_version)
        if rule.remote_group in self._wide:
            yield "@" + _set(rule.remote_group, rule.ip_version, "ranges")


def _set(group_id: str, version: int, kind: str = "members") -> str:
    return f"{kind}{version}_{group_id}"


def _identity(mark: int, port: PortFilter) -> Iterator[Element]:
    yield "ports", str(mark)
    yield "openers", f"{mark} . {mark ^ marks.OPENER}"
    for source in port.sources:
        sender, prefix = f"{mark} . {source.mac_address}", ip_network(source.prefix)
        yield "senders", f"{sender} . 0x{source.mac_address.replace(':', '')}"
        if prefix.version == 6 and prefix.num_addresses == 1:
            yield "targets", f"{sender} . {int(prefix[0]):#x}"
        elif prefix.version == 6:
            yield "target_ranges", f"{sender} . {int(prefix[0]):#x}-{int(prefix[-1]):#x}"
