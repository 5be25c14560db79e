from hypothesis import given, settings
from hypothesis import strategies as st

from quantum.model import Segment
from quantum.model.filters import TCP, Group, Member, PortFilter, Rule, Source
from quantum_agents.switch import Wiring
from quantum_agents.switches.ovs.layout import Layout
from quantum_agents.switches.ovs.pipeline import PORTS_IN_PART
from quantum_agents.switches.ovs.rules import masks

keys = st.sampled_from([1, 2, 3])
trunks = st.permutations([(9, 100), (9, 0), None]).flatmap(
    lambda order: st.sets(keys).map(lambda chosen: {key: order[key - 1] for key in chosen})
)
guests = st.tuples(
    st.sampled_from([10, 11, 10 + PORTS_IN_PART]),
    st.none() | keys,
    st.booleans(),
    st.sampled_from([None, (), ("web",)]),
)


def wiring(port, key, leg=False, groups=None):
    segment = Segment(id=f"{key or 0:012x}", network_type="vlan")
    mac = "fa:16:3e:00:" + port.to_bytes(2).hex(":")
    sources = (Source(mac, f"10.0.{port >> 8}.{port & 255}/32"),)
    filter = None if groups is None else PortFilter(mac_address=mac, sources=sources, groups=groups)
    fields = {"segment": segment, "mtu": 1500, "leg": leg, "filter": filter}
    return key and Wiring(port_id="", mac_address=mac, **fields)


def group(id, *ports):
    rule = {"direction": "ingress", "ip_version": 4, "protocol": TCP, "remote_group": "web"}
    return Group(id=id, rules=tuple(Rule(id=str(n), ports=(n, n), **rule) for n in ports))


def joining(port_id, *prefixes):
    return {("web", port_id): Member(group_id="web", port_id=port_id, prefixes=prefixes)}


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.lists(trunks | guests, max_size=4), max_size=8))
def test_changes_add_up_to_the_flows_of_a_fresh_start(batches):
    layout = Layout(userspace=True)
    switch, wirings = dict(layout.flows), {}
    for batch in batches:
        for change in batch:
            if isinstance(change, dict):
                layout.set_networks(change)
            elif change[1] is None or change[1] in layout.trunks:
                wirings[change[0]] = wiring(*change)
                layout.set_guest(change[0], wirings[change[0]])
        switch = {match: it for match, it in (switch | layout.take_changes()).items() if it}
        fresh = Layout(userspace=True)
        fresh.set_networks(layout.trunks)
        for port in layout.guests:
            fresh.set_guest(port, wirings[port])
        assert switch == fresh.flows


def test_the_thousandth_port_changes_no_more_than_the_tenth():
    layout = Layout(userspace=True)
    layout.set_networks({1: (9, 100)})
    counts = []
    for port in range(1024, 2024):
        layout.set_guest(port, wiring(port, 1))
        changes = layout.take_changes()
        counts.append(len(changes))
        assert max(actions.count("resubmit") for actions in changes.values()) <= PORTS_IN_PART
    assert counts[999] == counts[9] == 6


def test_a_member_is_one_flow_and_a_rule_another_however_many_ports_use_them():
    layout = Layout(userspace=False)
    layout.set_networks({1: (9, 100)})
    layout.set_groups({id: group(id, *range(50)) for id in ("web", "db")})
    for port in range(1024, 1124):
        layout.set_guest(port, wiring(port, 1, groups=("db", "web")))
        layout.set_members(joining(str(port), f"10.1.0.{port - 1024}/32"))
    layout.take_changes()
    layout.set_members(joining("new", "10.2.0.1/32"))
    assert len(layout.take_changes()) == 1
    layout.set_groups({"db": group("db", *range(51))})
    assert len(layout.take_changes()) == 1


def test_an_address_that_two_members_share_goes_with_the_last():
    layout = Layout(userspace=False)
    layout.set_members(joining("a", "10.0.0.9/32") | joining("b", "10.0.0.9/32"))
    (flow,) = layout.take_changes()
    layout.set_members({("web", "a"): None} | joining("b", "10.0.0.9/32"))
    assert layout.take_changes() == {}
    layout.set_members({("web", "b"): None})
    assert layout.take_changes() == {flow: None}


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.integers(0, 65535) | st.sampled_from([0, 1, 65535]), min_size=2, max_size=2))
def test_masks_cover_a_range_of_ports_and_no_more(ends):
    first, last = sorted(ends)
    found = list(masks(first, last))
    assert len(found) <= 30
    for value, mask in found:
        assert value == first == value & mask
        first = (value | ~mask & 0xFFFF) + 1
    assert first == last + 1
