"""Security groups as flows. Nothing here does I/O.

A port names its groups, a group its remote groups, and a remote group its members, each in a table
of its own. So nothing is repeated: a rule is a flow for each mask of its ports, and a member is a
flow for each address. Flows that overlap have the same actions, so their order does not matter.
"""

from collections.abc import Collection, Iterator
from ipaddress import ip_network

from quantum.model.filters import Group, PortFilter, Rule
from quantum_agents.switches.ovs.tables import (
    ALLOWED,
    GROUP,
    GROUP_REMOTES,
    INGRESS_BIT,
    IPV6_BIT,
    MEMBERS,
    PORT,
    PORT_GROUPS,
    PROTOCOL_BIT,
    REMOTE,
    REMOTE_GROUP,
    RULES,
    SERVICE,
    VERDICT,
    Flows,
    digest,
    flag,
    flagged,
    go,
)


def port(number: int, filter: PortFilter) -> Flows:
    """Its granted rules are a group whose key is its number."""
    steps = [f"set_field:{number:#x}->{GROUP}", go(RULES)]
    for id in filter.groups:
        steps += [f"set_field:{_key(id):#x}->{GROUP}", go(GROUP_REMOTES)]
    return {
        f"table={PORT_GROUPS},priority=10,{PORT}={number}": ",".join([*steps, go(VERDICT)]),
        **_rules(number, filter.granted),
    }


def group(group: Group) -> Flows:
    key, steps = _key(group.id), [go(RULES)]
    for id in sorted({rule.remote_group for rule in group.rules if rule.remote_group}):
        steps += [f"set_field:{_key(id):#x}->{REMOTE_GROUP}", go(RULES)]
    steps.append(f"set_field:0->{REMOTE_GROUP}")
    match = f"table={GROUP_REMOTES},priority=10,{flagged(off=ALLOWED)},{GROUP}={key:#x}"
    return {match: ",".join(steps), **_rules(key, group.rules)}


def member(group_id: str, prefix: str) -> Flows:
    version = f"{SERVICE}={(':' in prefix) << IPV6_BIT:#x}/{1 << IPV6_BIT:#x}"
    match = f"{REMOTE_GROUP}={_key(group_id):#x},{version},{_remote(prefix)}"
    return {f"table={MEMBERS},priority=10,{match}": flag(ALLOWED)}


def masks(first: int, last: int) -> Iterator[tuple[int, int]]:
    """The fewest values and masks that match just these ports."""
    while first <= last:
        size = min(first & -first or 1 << 16, 1 << (last - first + 1).bit_length() - 1)
        yield first, -size & 0xFFFF
        first += size


def _rules(key: int, rules: Collection[Rule]) -> Flows:
    flows = {}
    for rule in rules:
        remote = _key(rule.remote_group) if rule.remote_group else 0
        match = f"table={RULES},priority=10,{GROUP}={key:#x},{REMOTE_GROUP}={remote:#x}"
        if rule.remote_prefix:
            match += f",{_remote(rule.remote_prefix)}"
        for service in _services(rule):
            flows[f"{match},{service}"] = go(MEMBERS) if remote else flag(ALLOWED)
    return flows


def _services(rule: Rule) -> Iterator[str]:
    value = (rule.direction == "ingress") << INGRESS_BIT | (rule.ip_version == 6) << IPV6_BIT
    mask = 1 << INGRESS_BIT | 1 << IPV6_BIT
    for field, shift in ((rule.protocol, PROTOCOL_BIT), (rule.icmp_type, 8), (rule.icmp_code, 0)):
        if field is not None:
            value, mask = value | field << shift, mask | 0xFF << shift
    for ports, ports_mask in masks(*rule.ports or (0, 0xFFFF)):
        yield f"{SERVICE}={value | ports:#x}/{mask | ports_mask:#x}"


def _remote(prefix: str) -> str:
    network = ip_network(prefix)
    return f"{REMOTE}={int(network.network_address):#x}/{int(network.netmask):#x}"


def _key(group_id: str) -> int:
    return digest(group_id, 8)
