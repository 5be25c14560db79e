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
from itertools import count
from typing import Any

from quantum.model import verdicts
from quantum.model.filters import Group, Member, MemberKey, PortFilter, Rule
from quantum_agents.switches.linuxbridge import marks
from quantum_agents.switches.nftables import Element, Table
from quantum_agents.switches.shield import BRIDGE_GROUP

Profile = tuple[tuple[str, ...], tuple[Rule, ...]]

_DIRECTIONS = ("ingress", "egress")
_IP = {4: "ip", 6: "ip6"}
_AH = 51
_FIRST_ZONE = _ZONES = 1 << 15  # Other programs count theirs from 1.
_FROM = "meta mark . ether saddr"
_MULTICAST = "ether daddr & 01:00:00:00:00:00 != 00:00:00:00:00:00"
_TARGET = "@th,64,128"


def _any(numbers: Iterable[int]) -> str:
    return f"{{ {', '.join(map(str, numbers))} }}"


def _dhcp(version: int, source: Mapping[int, int], destination: Mapping[int, int]) -> str:
    ports = f"udp sport {source[version]} udp dport {destination[version]}"
    return f"meta nfproto ipv{version} {ports}"


def _options(offset: int) -> str:
    """Rules cannot walk neighbour discovery's options, so there may be two, each of 8 bytes."""
    rules = [f"@th,{offset + 128},8 >= 0 drop"]
    for at in (offset, offset + 64):
        rules.append(f"@th,{at + 8},8 != 1 drop")
        rules.append(f"@th,{at},8 {{ 1, 2 }} {_FROM} . @th,{at + 16},48 != @senders drop")
    return "\n".join(rules)


_ASKS = {v: _dhcp(v, verdicts.DHCP_CLIENT, verdicts.DHCP_SERVER) for v in _IP}
_ANSWERS = {v: _dhcp(v, verdicts.DHCP_SERVER, verdicts.DHCP_CLIENT) for v in _IP}

# Only what a filtered port sends or may get is tracked, in a zone for each bridge.
# Reassembly has the priority -400 and conntrack -200. The first chain that binds a connection's
# addresses is the last to see it, so binding each to itself keeps other programs' NAT away.
_RULES = f"""
    set ports {{ type mark; }}
    set openers {{ type mark . mark; }}
    map profiles {{ type mark : mark; }}
    map ingress_of {{ type mark : verdict; }}
    map egress_of {{ type mark : verdict; }}
    set senders {{ typeof {_FROM} . @th,80,48; }}
    set targets {{ typeof {_FROM} . {_TARGET}; }}
    set target_ranges {{ typeof {_FROM} . {_TARGET}; flags interval; }}
    set zones {{ typeof ct zone; }}
    map bridge_zones {{ typeof iifname : ct zone; }}
    map port_zones {{ typeof meta mark : ct zone; }}
    map mac_zones {{ typeof iifname . ether daddr : ct zone; }}

    chain zoning {{
        type filter hook prerouting priority -450
        ct zone set meta mark map @port_zones accept
        ct zone set iifname . ether daddr map @mac_zones accept
        {_MULTICAST} ct zone set iifname map @bridge_zones accept
        iifgroup {BRIDGE_GROUP} notrack
    }}
    chain passed {{
        meta mark set 0 accept
    }}
    chain as_ingress {{
        meta mark set meta mark map @profiles meta mark vmap @ingress_of
        drop
    }}
    chain as_egress {{
        meta mark set meta mark map @profiles meta mark vmap @egress_of
        drop
    }}
    chain from_guest {{
        type filter hook prerouting priority -190
        meta mark != @ports accept
        meta l4proto != tcp jump fixed_egress
        ip saddr 0.0.0.0 drop
        ip6 saddr :: drop
        ct direction reply goto as_ingress
        ct state new,established ct mark set meta mark ^ {marks.OPENER}
        goto as_egress
    }}
    chain fixed_egress {{
        icmpv6 type 133 jump router_options
        icmpv6 type {{ 135, 136 }} jump neighbour_options
        {_ASKS[4]} goto passed
        ip6 saddr :: icmpv6 type {_any(verdicts.BEFORE_AN_ADDRESS)} goto passed
        ip6 saddr :: drop
        {_ASKS[6]} goto passed
        meta nfproto ipv4 udp dport {verdicts.DHCP_CLIENT[4]} drop
        meta nfproto ipv6 udp dport {verdicts.DHCP_CLIENT[6]} drop
        icmp type {_any(verdicts.ROUTERS_ONLY[4])} drop
        icmpv6 type {_any(verdicts.ROUTERS_ONLY[6])} drop
        icmpv6 type 136 goto advertisement
        icmpv6 type {_any(verdicts.DISCOVERY_OUT)} goto passed
    }}
    chain router_options {{
        {_options(64)}
    }}
    chain neighbour_options {{
        {_options(192)}
    }}
    chain advertisement {{
        {_FROM} . {_TARGET} @targets goto passed
        {_FROM} . {_TARGET} @target_ranges goto passed
        drop
    }}
    chain to_guest {{
        type filter hook forward priority -450
        meta mark != @ports accept
        {_ANSWERS[4]} goto passed
        {_ANSWERS[6]} goto passed
        icmpv6 type {_any(verdicts.DISCOVERY_IN)} goto passed
        ct direction reply meta mark . ct mark @openers goto as_egress
        ct direction reply drop
        goto as_ingress
    }}
    chain keep_destination {{
        type nat hook prerouting priority -199
        ct zone != @zones accept
        dnat ip to ip daddr
        dnat ip6 to ip6 daddr
    }}
    chain keep_source {{
        type nat hook postrouting priority -199
        ct zone != @zones accept
        snat ip to ip saddr
        snat ip6 to ip6 saddr
    }}
"""


class Filter(Table):
    def __init__(self) -> None:
        super().__init__("inet", "quantum_filter", _RULES)
        self.zones: dict[str, int] = {}
        """By bridge."""
        self._groups: dict[str, Group] = {}
        self._rendered: dict[str, dict[str, list[str]]] = {}
        """Each group's chains."""
        self._members: defaultdict[str, set[str]] = defaultdict(set)
        self._wide: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        """By group and port, the members' prefixes that are more than one address."""
        self._ports: dict[str, Profile] = {}
        self._users: Counter[Profile] = Counter()
        self._numbers: dict[Profile, int] = {}
        self._unused = count(1)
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
        for key, member in members.items():
            self._note_member(key, member)

    def open(self, device: str, mark: int, port: PortFilter, bridge: str) -> None:
        profile = port.groups, port.granted
        if self._ports.get(device) != profile:
            self.close(device)
            self._ports[device] = profile
            self._users[profile] += 1
        if profile not in self._numbers:
            self._numbers[profile] = next(self._unused)
            self._reshaped = True
        elements = [*_identity(mark, port)]
        elements.append(("profiles", f"{mark} : {marks.of_profile(self._numbers[profile])}"))
        zone = self.zones[bridge]
        elements.append(("port_zones", f"{mark} : {zone}"))
        elements += (("mac_zones", f'"{bridge}" . {mac} : {zone}') for mac in port.mac_addresses)
        self.put(device, elements)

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
        self.shape({_set(id, v): f"ipv{v}_addr" for id in remotes for v in _IP}, chains)
        self._reshaped = False

    def _note_member(self, key: MemberKey, member: Member | None) -> None:
        group_id, port_id = key
        prefixes = [ip_network(text) for text in member.prefixes] if member else []
        single = (each for each in prefixes if each.num_addresses == 1)
        self.put(key, ((_set(group_id, each.version), str(each[0])) for each in single))
        self._reshaped |= group_id not in self._members
        if member:
            self._members[group_id].add(port_id)
        else:
            self._members[group_id].discard(port_id)
        wide = [str(each) for each in prefixes if each.num_addresses > 1]
        if wide != self._wide[group_id].pop(port_id, []):
            self._rendered.clear()
            self._reshaped = True
        if wide:
            self._wide[group_id][port_id] = wide
        if not self._members[group_id]:
            del self._members[group_id], self._wide[group_id]
            self._reshaped = True

    def _rules_for(self, rules: Iterable[Rule], direction: str) -> list[str]:
        """Those for packets that conntrack cannot place, such as most ICMP, come last."""
        pairs = [
            (rule, remote)
            for rule in sorted(rules, key=lambda rule: rule.id)
            if rule.direction == direction
            for remote in self._remotes(rule)
        ]
        forms = (_by_connection, _by_header)
        return [f"{' '.join(form(*pair))} goto passed" for form in forms for pair in pairs]

    def _remotes(self, rule: Rule) -> Iterator[str]:
        if not rule.remote_group:
            yield rule.remote_prefix or ""
            return
        yield "@" + _set(rule.remote_group, rule.ip_version)
        texts = (text for each in self._wide.get(rule.remote_group, {}).values() for text in each)
        wide: list[Any] = [p for p in map(ip_network, texts) if p.version == rule.ip_version]
        if wide:
            yield f"{{ {', '.join(map(str, collapse_addresses(wide)))} }}"


def _set(group_id: str, version: int) -> str:
    return f"members{version}_{group_id}"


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


def _remote(rule: Rule) -> str:
    return f"{_IP[rule.ip_version]} {'saddr' if rule.direction == 'ingress' else 'daddr'}"


def _by_connection(rule: Rule, remote: str) -> Iterator[str]:
    yield f"ct state new,established,related meta nfproto ipv{rule.ip_version}"
    if (rule.ip_version, rule.protocol) == (6, _AH):  # Conntrack looks past it.
        yield f"meta l4proto {_AH}"
    elif rule.protocol is not None:
        yield f"ct original protocol {rule.protocol}"
    ports = rule.ports
    if rule.icmp_type is not None:  # Conntrack keeps the type and the code where a port would be.
        first = rule.icmp_type << 8 | (rule.icmp_code or 0)
        ports = first, first | (0xFF if rule.icmp_code is None else 0)
    if ports:
        yield f"ct original proto-dst {_range(*ports)}"
    if remote:
        yield f"ct original {_remote(rule)} {remote}"


def _by_header(rule: Rule, remote: str) -> Iterator[str]:
    yield f"ct state invalid,untracked meta nfproto ipv{rule.ip_version}"
    if rule.protocol is not None:
        yield f"meta l4proto {rule.protocol}"
    if rule.ports:
        yield f"th dport {_range(*rule.ports)}"
    if rule.icmp_type is not None:
        yield f"@th,0,8 {rule.icmp_type}"
    if rule.icmp_code is not None:
        yield f"@th,8,8 {rule.icmp_code}"
    if remote:
        yield f"{_remote(rule)} {remote}"


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
