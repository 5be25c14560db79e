"""The plain reading of a port's filter, and the members that it is given."""

import tracemalloc
from ipaddress import ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from quantum.model import AddressPair, FixedIp
from quantum.model.filters import (
    ICMP,
    ICMPV6,
    TCP,
    UDP,
    Group,
    Members,
    Rule,
    link_local,
    locked_to,
    member,
)
from quantum.model.hoststate import DhcpService, HostState
from quantum.model.resources import tap_name
from quantum.model.verdicts import Packet, judge
from quantum_agents.filters import filter_of
from quantum_agents.reconciler import Reconciler
from quantum_agents.service import delta
from quantum_agents.switch import Changes, Device, Fabric, Outcome, Plan, SwitchUnavailable
from tests.agent import samples

MAC, VIRTUAL_MAC, OTHER_MAC = "fa:16:3e:00:00:01", "00:00:5e:00:01:07", "fa:16:3e:00:00:99"
OWN = {4: "10.0.0.5", 6: "fd00::5"}
REMOTES = {4: ["10.0.0.7", "10.0.1.7", "192.0.2.1"], 6: ["fd00::7", "fd00:1::7", "2001:db8::1"]}
METADATA, DNS = "198.19.255.254", "10.0.0.2"
PORT = replace(
    samples.port(1),
    port_security_enabled=True,
    security_groups=("a", "b", "unknown"),
    fixed_ips=tuple(FixedIp(subnet_id="", ip_address=address) for address in OWN.values()),
    allowed_address_pairs=(
        AddressPair(ip_address="10.0.0.200", mac_address=VIRTUAL_MAC),
        AddressPair(ip_address="10.9.0.0/16", mac_address=MAC),
    ),
)
DHCP = DhcpService(mac_address=OTHER_MAC, fixed_ips=(FixedIp(subnet_id="", ip_address=DNS),))
FILTER = filter_of(PORT, replace(samples.network(), dhcp=DHCP, metadata_address=METADATA))
MEMBERS = [member("r", "p", [REMOTES[4][0], REMOTES[6][0], "0.0.0.0/0", "::/0"])]
EVERYTHING = [Rule(id="all", direction=d, ip_version=v) for d in ("ingress", "egress") for v in OWN]
OPPOSITE = {"ingress": "egress", "egress": "ingress"}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def passes(rules, direction, packet, more=(), members=MEMBERS):
    groups = {"a": Group(id="a", rules=tuple(rules)), "b": Group(id="b", rules=tuple(more))}
    groups["not the port's"] = Group(id="not the port's", rules=tuple(EVERYTHING))
    return judge(FILTER, groups, members, direction, packet).passes


@st.composite
def openers(draw):
    """A guest's everyday traffic, of few enough kinds that rules often match."""
    direction, version = draw(st.sampled_from([*OPPOSITE])), draw(st.sampled_from([4, 6]))
    ends = OWN[version], draw(st.sampled_from(REMOTES[version]))
    source, destination = ends if direction == "egress" else ends[::-1]
    protocol = draw(st.sampled_from([TCP, UDP, ICMP if version == 4 else ICMPV6]))
    if protocol in (TCP, UDP):
        rest = {"source_port": 1000, "destination_port": draw(st.integers(21, 23))}
    else:
        rest = {"icmp_type": draw(st.sampled_from([0, 8])), "icmp_code": draw(st.integers(0, 1))}
    addresses = {"source_mac": MAC, "source": source, "destination": destination}
    return direction, Packet(protocol=protocol, **addresses, **rest)


def exactly(direction, packet):
    remote = packet.source if direction == "ingress" else packet.destination
    return Rule(
        id="exact",
        direction=direction,
        ip_version=packet.ip_version,
        protocol=packet.protocol,
        ports=packet.destination_port and (packet.destination_port,) * 2,
        icmp_type=packet.icmp_type,
        icmp_code=packet.icmp_code,
        remote_prefix=str(ip_network(remote)),
    )


@st.composite
def rules(draw):
    rule = exactly(*draw(openers()))
    anything = {"protocol": None, "ports": None, "icmp_type": None, "icmp_code": None}
    what = draw(st.sampled_from([{}, {"ports": None, "icmp_code": None}, anything]))
    anyone = {"remote_prefix": None}
    who = draw(st.sampled_from([{}, anyone, {**anyone, "remote_group": "r"}]))
    return replace(rule, **what, **who)


rule_sets = st.lists(rules(), max_size=6)


@seeded
@given(openers(), openers())
def test_a_rule_for_one_kind_of_packet_allows_it_and_no_other(one, other):
    assert passes([exactly(*one)], *one)
    assert passes([exactly(*one)], *other) == (one == other)


@seeded
@given(rule_sets, rule_sets, openers())
def test_rules_only_add_up(some, more, opener):
    each = any(passes([rule], *opener) for rule in some + more)
    assert passes(some, *opener, more) == passes((some + more)[::-1], *opener) == each


@seeded
@given(rule_sets, openers())
def test_a_reply_passes_for_as_long_as_its_opener_would(some, opener):
    direction, first = opener
    reply = replace(first, source=first.destination, destination=first.source, opener=opener)
    assert passes(some, OPPOSITE[direction], reply) == passes(some, *opener)


@seeded
@given(openers())
def test_a_remote_group_is_its_members_addresses_and_never_everyone(opener):
    named = [replace(rule, remote_group="r") for rule in EVERYTHING]
    ends = {opener[1].source, opener[1].destination}
    assert passes(named, *opener) == bool(ends & {REMOTES[4][0], REMOTES[6][0]})
    assert not passes(named, *opener, members=[member("other", "p", ends)])


def sent(source=OWN[4], mac=MAC, **fields):
    return Packet(source_mac=mac, source=source, **{"destination": "192.0.2.1", **fields})


def udp(source, *ports, **fields):
    return sent(source, protocol=UDP, source_port=ports[0], destination_port=ports[1], **fields)


def icmp6(source, icmp_type, **fields):
    return sent(source, protocol=ICMPV6, icmp_type=icmp_type, destination="ff02::1", **fields)


@pytest.mark.parametrize(
    ("direction", "packet"),
    [
        ("egress", sent(kind="arp", named_mac=MAC)),
        ("egress", sent("0.0.0.0", kind="arp", named_mac=MAC)),
        ("egress", sent("10.0.0.200", VIRTUAL_MAC, kind="arp", named_mac=VIRTUAL_MAC)),
        ("egress", udp("0.0.0.0", 68, 67)),
        ("egress", udp(link_local(MAC), 546, 547)),
        ("egress", udp("10.9.3.4", 1000, 53, destination=DNS)),
        ("egress", sent(protocol=TCP, destination=METADATA, destination_port=80)),
        ("egress", icmp6("::", 135)),
        ("egress", icmp6("::", 143)),
        ("egress", icmp6(link_local(MAC), 136, target=OWN[6], named_mac=MAC)),
        ("ingress", sent(DNS, OTHER_MAC, kind="arp")),
        ("ingress", udp(DNS, 67, 68)),
        ("ingress", icmp6("fe80::1", 134)),
    ],
)
def test_what_needs_no_rule(direction, packet):
    assert passes([], direction, packet)


@pytest.mark.parametrize(
    "packet",
    [
        sent(kind="other"),
        sent(mac=OTHER_MAC),
        sent("10.0.0.6"),
        sent("10.0.0.200"),
        sent("0.0.0.0", protocol=TCP),
        sent("10.0.0.6", kind="arp", named_mac=MAC),
        sent(kind="arp", named_mac=OTHER_MAC),
        udp("10.0.0.6", 68, 67),
        udp(OWN[4], 1000, 68),
        udp(link_local(MAC), 547, 546),
        sent(protocol=ICMP, icmp_type=5),
        icmp6(link_local(MAC), 134),
        icmp6(link_local(MAC), 137),
        icmp6("::", 136, target=OWN[6]),
        icmp6("fe80::1", 135),
        icmp6(OWN[6], 135, named_mac=OTHER_MAC),
        icmp6(OWN[6], 136, target="fd00::7"),
    ],
)
def test_what_no_rule_lets_a_guest_send(packet):
    assert not passes(EVERYTHING, "egress", packet)
    assert not passes(EVERYTHING, "egress", replace(packet, opener=("ingress", sent())))
    assert judge(None, {}, [], "egress", packet).passes


def test_a_lock_lists_every_address_or_is_not_made():
    def with_pairs(*pairs):
        return locked_to(replace(PORT, allowed_address_pairs=pairs))

    own = (*OWN.values(), link_local(MAC))
    assert with_pairs(AddressPair(ip_address="10.0.0.2/31", mac_address=MAC)) == (
        "10.0.0.2",
        "10.0.0.3",
        *own,
    )
    assert with_pairs(AddressPair(ip_address="::/0", mac_address=MAC)) is None
    assert with_pairs(AddressPair(ip_address="10.0.0.200", mac_address=VIRTUAL_MAC)) is None


def test_one_more_member_copies_little_of_a_large_group():
    many = [member("r", samples.uuid(n), ["10.0.0.1"]) for n in range(20_001)]
    before = HostState(members=Members().changed({each.key: each for each in many[1:]}))
    update = replace(samples.update(), members=(many[0],), removed_members=(many[1].key,))
    tracemalloc.start()
    try:
        after = before.updated(update)
        changed = delta(before, after).members
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert changed == {many[0].key, many[1].key}
    assert (many[0].key in after.members, many[1].key in after.members) == (True, False)
    assert (many[0].key in before.members, many[1].key in before.members) == (False, True)
    assert peak < 100_000  # A copy of the whole takes 600,000.


class Recorder:
    """A switch with one tap, that fails when it is told to."""

    network_types = frozenset({"vlan"})

    def __init__(self):
        self.plans, self.fails = [], False

    def observe(self):
        tap = Device(name=tap_name(PORT.id))
        return Changes(devices={} if self.plans else {tap.name: tap})

    def apply(self, plan):
        self.plans.append(plan)
        if self.fails:
            raise SwitchUnavailable("It is away.")
        return Outcome(wired=set(plan.devices), failures={}, fabric=Fabric())


def test_a_switch_gets_a_ports_groups_with_it_and_then_only_changes():
    switch, state = Recorder(), HostState()
    reconciler = Reconciler(switch)

    def plan_after(update):
        nonlocal state
        state = state.updated(update)
        reconciler.want(state, update)
        reconciler.step()
        return switch.plans[-1]

    group = Group(id="a", rules=(replace(EVERYTHING[0], remote_group="r"),))
    first, second = (member("r", samples.uuid(n), ["10.0.0.1"]) for n in (1, 2))
    whole = samples.update(complete=True, networks=[samples.network()], ports=[PORT])
    plan = plan_after(replace(whole, groups=(group,), members=(first,)))
    assert plan.devices[tap_name(PORT.id)].filter.sources == FILTER.sources
    assert (plan.groups, plan.members) == ({"a": group}, {first.key: first})
    plan = plan_after(replace(samples.update(), members=(second,)))
    assert plan == Plan(networks=None, devices={}, members={second.key: second})

    switch.fails = True
    with pytest.raises(SwitchUnavailable):
        plan_after(replace(samples.update(), removed_members=(first.key,)))
    switch.fails = False
    plan = plan_after(samples.update())
    assert (plan.groups, plan.members) == ({"a": group}, {first.key: None, second.key: second})
