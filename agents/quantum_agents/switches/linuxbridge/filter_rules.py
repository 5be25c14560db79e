"""The text of the filter's rules: those that never change, and those for a security group's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from quantum.model import verdicts
from quantum.model.filters import AH, EXTENSION_HEADERS, TCP, UDP, Rule
from quantum_agents.switches.linuxbridge import marks
from quantum_agents.switches.shield import BRIDGE_GROUP

_IP = {4: "ip", 6: "ip6"}
_EXTENSIONS = (0, *EXTENSION_HEADERS)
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
# Rules cannot see past IPv6's AH, as conntrack does. Neither sees past a long row of extension
# headers, and then no test of the protocol is true, not even `!=`.
FIXED = f"""
    set ports {{ type mark; }}
    set newcomers {{ type mark; }}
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
        ip6 nexthdr {_any(_EXTENSIONS)} jump extended
        meta l4proto != tcp jump fixed_egress
        ip saddr 0.0.0.0 drop
        ip6 saddr :: drop
        ct mark {marks.RESUMED} goto resumed_from_guest
        ct direction reply goto as_ingress
        ct state new,established ct mark set meta mark ^ {marks.OPENER}
        goto as_egress
    }}
    chain extended {{
        meta l4proto ah ct state invalid,untracked drop
        meta l4proto ah ct original protocol {UDP} \
            ct original proto-dst {verdicts.DHCP_CLIENT[6]} drop
        meta l4proto != {_any(set(_EXTENSIONS) - {AH})} return
        drop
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
        ct mark {marks.RESUMED} goto resumed_to_guest
        ct direction reply meta mark . ct mark @openers goto as_egress
        ct direction reply tcp flags & syn == 0 meta mark @newcomers goto as_egress
        ct direction reply drop
        ct state new tcp flags & (syn | ack) == ack ct mark 0 meta mark @newcomers goto resuming
        goto as_ingress
    }}
    chain resuming {{
        meta mark set meta mark map @profiles meta mark vmap @ingress_of
        ct mark set {marks.RESUMED} meta mark vmap @egress_of
        drop
    }}
    chain resumed_from_guest {{
        tcp flags & syn == syn drop
        ct direction reply goto as_egress
        goto as_ingress
    }}
    chain resumed_to_guest {{
        tcp flags & syn == syn drop
        ct direction original goto as_egress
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


def allowing(pairs: Sequence[tuple[Rule, str]]) -> list[str]:
    """Each rule comes with its other end as `nft` reads it, which is empty for anywhere."""
    # Most packets end at the first kind. Conntrack cannot place some, such as odd ICMP.
    matches = [_by_connection(*pair, "original") for pair in pairs]
    matches += (_by_header(*pair) for pair in pairs)
    matches += (_by_connection(*p, "reply") for p in pairs if p[0].protocol in (None, TCP))
    return [f"{' '.join(words)} goto passed" for words in matches]


def _remote(rule: Rule) -> str:
    return f"{_IP[rule.ip_version]} {'saddr' if rule.direction == 'ingress' else 'daddr'}"


def _by_connection(rule: Rule, remote: str, side: str) -> Iterator[str]:
    yield f"meta nfproto ipv{rule.ip_version}"
    yield f"ct mark {'!=' if side == 'original' else '=='} {marks.RESUMED}"
    if rule.protocol is not None:
        yield f"ct original protocol {rule.protocol}"
    ports = rule.ports
    if rule.icmp_type is not None:  # Conntrack keeps the type and the code where a port would be.
        first = rule.icmp_type << 8 | (rule.icmp_code or 0)
        ports = first, first | (0xFF if rule.icmp_code is None else 0)
    if ports:
        yield f"ct {side} proto-dst {_range(*ports)}"
    if remote:
        yield f"ct {side} {_remote(rule)} {remote}"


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
