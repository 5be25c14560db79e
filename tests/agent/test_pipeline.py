from hypothesis import given, settings
from hypothesis import strategies as st

from quantum.model import Segment
from quantum_agents.switch import Wiring
from quantum_agents.switches.ovs.pipeline import PORTS_IN_PART, Layout

keys = st.sampled_from([1, 2, 3])
trunks = st.permutations([(9, 100), (9, 0), None]).flatmap(
    lambda order: st.sets(keys).map(lambda chosen: {key: order[key - 1] for key in chosen})
)
guests = st.tuples(st.sampled_from([10, 11, 10 + PORTS_IN_PART]), st.none() | keys, st.booleans())


def wiring(port, key, leg=False):
    segment = Segment(id=f"{key or 0:012x}", network_type="vlan")
    mac = "fa:16:3e:00:" + port.to_bytes(2).hex(":")
    return key and Wiring(port_id="", mac_address=mac, segment=segment, mtu=1500, leg=leg)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.lists(trunks | guests, max_size=4), max_size=8))
def test_changes_add_up_to_the_flows_of_a_fresh_start(batches):
    layout = Layout()
    switch, wirings = dict(layout.flows), {}
    for batch in batches:
        for change in batch:
            if isinstance(change, dict):
                layout.set_networks(change)
            elif change[1] is None or change[1] in layout.trunks:
                wirings[change[0]] = wiring(*change)
                layout.set_guest(change[0], wirings[change[0]])
        switch = {match: it for match, it in (switch | layout.take_changes()).items() if it}
        fresh = Layout()
        fresh.set_networks(layout.trunks)
        for port in layout.guests:
            fresh.set_guest(port, wirings[port])
        assert switch == fresh.flows


def test_the_thousandth_port_changes_no_more_than_the_tenth():
    layout = Layout()
    layout.set_networks({1: (9, 100)})
    counts = []
    for port in range(1024, 2024):
        layout.set_guest(port, wiring(port, 1))
        changes = layout.take_changes()
        counts.append(len(changes))
        assert max(actions.count("resubmit") for actions in changes.values()) <= PORTS_IN_PART
    assert counts[999] == counts[9] == 6
