from hypothesis import given, settings
from hypothesis import strategies as st

from quantum_agents.switches.ovs.pipeline import PORTS_IN_PART, Layout

keys = st.sampled_from([1, 2, 3])
trunks = st.permutations([(9, 100), (9, 101), None]).flatmap(
    lambda order: st.sets(keys).map(lambda chosen: {key: order[key - 1] for key in chosen})
)
guests = st.tuples(st.sampled_from([10, 11, 10 + PORTS_IN_PART]), st.none() | keys)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.lists(trunks | guests, max_size=4), max_size=8))
def test_changes_add_up_to_the_flows_of_a_fresh_start(batches):
    layout = Layout()
    switch = dict(layout.flows)
    for batch in batches:
        for change in batch:
            if isinstance(change, dict):
                layout.set_networks(change)
            elif change[1] is None or change[1] in layout.trunks:
                layout.set_guest(*change)
        switch = {match: it for match, it in (switch | layout.take_changes()).items() if it}
        fresh = Layout()
        fresh.set_networks(layout.trunks)
        for port, key in layout.guests.items():
            fresh.set_guest(port, key)
        assert switch == fresh.flows


def test_the_thousandth_port_changes_no_more_than_the_tenth():
    layout = Layout()
    layout.set_networks({1: (9, 100)})
    counts = []
    for port in range(1024, 2024):
        layout.set_guest(port, 1)
        changes = layout.take_changes()
        counts.append(len(changes))
        assert max(actions.count("resubmit") for actions in changes.values()) <= PORTS_IN_PART
    assert counts[999] == counts[9] == 4
