import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from quantum.model.resources import tap_name
from quantum_agents.placement import Index, concerned, device_clues, place, port_clues, unusable
from quantum_agents.switch import Device
from tests.agent.samples import network, port, uuid

A, B = port(1), port(2, network_id="net2")
A_TAP, B_TAP = tap_name(A.id), tap_name(B.id)
NETWORKS = {"net1": network(1), "net2": network(2, vlan=101)}


def device(name="vnet0", attached=True, **fields):
    return Device(name=name, attached=attached, **fields)


def placed(ports, devices, networks=NETWORKS):
    return place(ports, devices, networks, unusable(networks, {"vlan"}))


def owners(placement):
    return {name: wiring.port_id for name, wiring in placement.wirings.items()}


@pytest.mark.parametrize(
    "known",
    [
        device(iface_id=A.id),
        device(A_TAP, attached=False),
        device(mac_address=A.mac_address),
        device(mac_address="fe" + A.mac_address[2:]),
        device(iface_id=uuid(99), mac_address=A.mac_address),
        device(iface_id=A.id, mac_address=B.mac_address),
        device(A_TAP, mac_address=B.mac_address),
        device(last_port=A.id, attached=False),
        device(last_port=B.id, iface_id=A.id),
        device(A_TAP, segment_bridge=NETWORKS["net1"].segment.bridge),
    ],
)
def test_a_device_is_known(known):
    placement = placed([A, B], [known])
    assert owners(placement) == {known.name: A.id}
    assert placement.wirings[known.name].segment == NETWORKS["net1"].segment
    assert placement.wirings[known.name].mtu == 1400
    assert list(placement.refusals) == [B.id]
    assert B_TAP in placement.refusals[B.id]
    assert not placement.strays


@pytest.mark.parametrize(
    ("seen", "owner"),
    [
        (device(iface_id=uuid(99)), B.id),
        (device(tap_name(uuid(99))), B.id),
        (device(iface_id=uuid(99), mac_address=A.mac_address, last_port=A.id), A.id),
        (device(last_port=uuid(99)), None),
        (device(), None),
    ],
)
def test_an_attachment_names_a_device_that_is_no_other_ports(seen, owner):
    placement = placed([A, replace(B, interface_id=uuid(99))], [seen])
    assert owners(placement).get(seen.name) == owner


@pytest.mark.parametrize(
    ("stray", "why"),
    [
        (device(mac_address="02:00:00:00:00:01"), "matches no port"),
        (device(mac_address="02" + A.mac_address[2:]), "matches no port"),
        (device(tap_name(uuid(99)), mac_address=A.mac_address), "matches no port"),
        (device(iface_id=uuid(99), last_port=A.id), "matches no port"),
        (device(last_port=uuid(99), mac_address=A.mac_address), "matches no port"),
        (device(last_port=uuid(99), iface_id=uuid(99), mac_address=A.mac_address), "matches no"),
        (device(A_TAP, iface_id=B.id), "several ports"),
        (device(A_TAP, segment_bridge=NETWORKS["net2"].segment.bridge), "another network's"),
        (device(A_TAP, barred="is an uplink"), "is an uplink"),
    ],
)
def test_a_doubtful_device_gets_no_port(stray, why):
    placement = placed([A, B], [stray])
    assert not placement.wirings
    assert why in placement.strays[stray.name].reason


@pytest.mark.parametrize(
    ("twin", "doubtful"),
    [
        (port(3, id=A.id[:-1] + "f"), device(A_TAP)),
        (port(3, mac=A.mac_address), device(mac_address=A.mac_address)),
        (port(3, mac="02" + A.mac_address[2:]), device(mac_address="fe" + A.mac_address[2:])),
    ],
)
def test_an_ambiguous_device_waits_for_an_iface_id_unless_it_was_wired_already(twin, doubtful):
    placement = placed([A, twin], [doubtful])
    assert not placement.wirings
    assert A.id in placement.refusals[twin.id]
    assert twin.id in placement.strays[doubtful.name].reason
    for clue in ("iface_id", "last_port"):
        settled = device(doubtful.name, mac_address=doubtful.mac_address, **{clue: A.id})
        assert owners(placed([A, twin], [settled])) == {doubtful.name: A.id}


def test_of_two_devices_that_claim_a_port_only_one_that_already_had_it_is_wired():
    newcomer = device("vnet0", iface_id=A.id)
    both_new = placed([A], [newcomer, device(A_TAP)])
    assert not both_new.wirings
    assert both_new.strays.keys() == {"vnet0", A_TAP}
    assert "Remove all but one" in both_new.refusals[A.id]

    one_running = placed([A], [newcomer, device(A_TAP, last_port=A.id)])
    assert owners(one_running) == {A_TAP: A.id}
    assert list(one_running.strays) == ["vnet0"]


def test_someone_elses_device_is_no_stray_and_no_rival_but_explains_a_port():
    foreign = device(A_TAP, attached=False, barred="belongs to br0")
    alone = placed([A], [foreign])
    assert (alone.refusals, alone.strays) == ({A.id: f"{A_TAP} belongs to br0."}, {})
    assert owners(placed([A], [foreign, device(iface_id=A.id)])) == {"vnet0": A.id}


@pytest.mark.parametrize(
    ("closed", "networks", "why"),
    [
        (port(1, up=False), {"net1": network()}, "its admin_state_up"),
        (A, {"net1": network(up=False)}, "network's admin_state_up"),
        (A, {"net1": network(kind="vxlan")}, "type 'vxlan'"),
        (A, {"net1": network(vlan=4095)}, "4095"),
        (A, {"net1": network(vlan=None)}, "1-4094"),
        (A, {"net1": network(segment_id="x,actions=normal")}, "no UUID"),
        (A, {}, "did not describe"),
    ],
)
def test_a_closed_port_says_why_and_holds_up_no_other(closed, networks, why):
    networks = {**networks, "net2": NETWORKS["net2"]}
    placement = placed([closed, B], [device(A_TAP), device(B_TAP)], networks)
    assert owners(placement) == {B_TAP: B.id}
    assert why in placement.refusals[A.id]
    assert not placement.strays


BRIDGE = NETWORKS["net1"].segment.bridge


@pytest.mark.parametrize(
    ("devices", "invited", "expected"),
    [
        ([device(heard_mac=A.mac_address, segment_bridge=BRIDGE)], [], {"vnet0": A.id}),
        ([device(heard_mac=B.mac_address, segment_bridge=BRIDGE)], [B], {}),
        ([device(heard_mac=A.mac_address)], [], {}),
        ([device(heard_mac=A.mac_address)], [A], {"vnet0": A.id}),
        ([device(heard_mac="fe" + A.mac_address[2:])], [A], {}),
        ([device(heard_mac=A.mac_address, iface_id=B.id)], [A], {"vnet0": B.id}),
        ([device(heard_mac=A.mac_address), device(A_TAP)], [A], {A_TAP: A.id}),
        ([device(last_port=A.id, hearsay=True), device(A_TAP)], [A], {A_TAP: A.id}),
        (
            [device(last_port=A.id, hearsay=True), device("vnet1", heard_mac=A.mac_address)],
            [A],
            {"vnet0": A.id},
        ),
    ],
)
def test_a_guests_own_word_is_the_weakest_claim(devices, invited, expected):
    placement = place([A, B], devices, NETWORKS, {}, {port.binding_id for port in invited})
    assert owners(placement) == expected


def test_a_loose_device_is_a_stray_only_if_it_is_named_like_a_ports():
    loose = [device(name, attached=False) for name in (A_TAP, "tap0")]
    assert list(placed([], loose).strays) == [A_TAP]


IDS = [uuid(1), uuid(1)[:-1] + "f", uuid(2), uuid(3)]
MACS = [f"{first}:00:00:00:00:0{last}" for first in ("fa", "fe") for last in (1, 2, 3)]
some = st.sampled_from
ports = st.builds(port, st.just(1), id=some(IDS), mac=some(MACS), up=st.booleans())
devices = st.builds(
    device,
    some(["vnet0", "vnet1", "vnet2", *map(tap_name, IDS)]),
    mac_address=some(MACS),
    iface_id=some(["", "", *IDS]),
    last_port=some(["", "", *IDS]),
    heard_mac=some(["", "", *MACS]),
    hearsay=st.booleans(),
    segment_bridge=some(["", BRIDGE]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.tuples(ports | devices, some([True, True, False])), max_size=15))
def test_placing_what_a_change_concerns_gives_what_placing_everything_does(changes):
    port_index, device_index = Index(port_clues), Index(device_clues)
    wired = {}
    for item, present in changes:
        index, key = (device_index, item.name) if type(item) is Device else (port_index, item.id)
        clues = index.put(key, item if present else None)
        some_ports, some_devices = concerned(clues, port_index, device_index)
        for name in [key, *(device.name for device in some_devices)]:
            wired.pop(name, None)
        wired |= owners(placed(some_ports, some_devices))
        assert wired == owners(placed(port_index.items.values(), device_index.items.values()))
        assert len(set(wired.values())) == len(wired)


def test_one_new_tap_concerns_one_port():
    port_index, device_index = Index(port_clues), Index(device_clues)
    for number in range(1, 200):
        port_index.put(uuid(number), port(number))
        clues = device_index.put(tap_name(uuid(number)), tap := device(tap_name(uuid(number))))
    assert concerned(clues, port_index, device_index) == ([port(199)], [tap])
