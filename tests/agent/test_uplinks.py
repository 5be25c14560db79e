"""Uplinks that are missing, oddly named, or shared with the host."""

import signal

import pytest

from quantum.lab.probes import ping, tcp
from quantum.model.resources import tap_name
from tests.agent.devices import (
    apart,
    configurations,
    joined,
    links,
    misses,
    reaches,
    wait_for_problem,
    wait_for_reason,
)
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.wire, pytest.mark.vlans]

LONG = "enx0011223344aa"


def vlan(lab, physical_network, tag):
    provider = {
        "network_type": "vlan",
        "physical_network": physical_network,
        "segmentation_id": tag,
    }
    fields = {f"provider:{key}": value for key, value in provider.items()}
    return lab.network(port_security_enabled=False, **fields)


def test_two_physical_networks_with_one_vlan_id_stay_apart(new_lab, tap, nic):
    lab = new_lab(
        hosts=1,
        server_config={"basic_vlan": {"vlan_ranges": "physnet1:100:199, physnet2:100:1999"}},
        agent_config={"agent": {"uplinks": f"physnet1:eth1, physnet2:{LONG}"}},
    )
    (host,) = lab.hosts
    wanted = [("physnet1", 140), ("physnet2", 140), ("physnet2", 1409)]
    ports = [lab.port(vlan(lab, *segment), host) for segment in wanted]
    first, second, third = (tap(host, tap_name(port["id"])) for port in ports)
    wait_for_problem(lab, host, f"{LONG} for physnet2 does not exist")
    wait_for_reason(lab, ports[1]["id"], "does not exist")
    lab.wait_for_port(ports[0]["id"], "ACTIVE")

    for _ in range(2):  # The second time, as a NIC that was unplugged and plugged in again.
        host.run("ip", "link", "del", LONG, check=False)
        host.ip(f"link add {LONG} type veth peer name cable", "link set cable up")
        trunk1, trunk2 = nic(lab.trunk, host.name), nic(host, "cable")
        for guest, trunk, tag in [
            (first, trunk1, 140),
            (second, trunk2, 140),
            (third, trunk2, 1409),
        ]:
            assert reaches(guest, trunk)
            assert tag in {frame.vlan for frame in trunk.frames()}
            assert reaches(trunk, guest, tags=[(0x8100, tag)], source="02:00:00:00:99:98")
    assert apart(first, second, third)
    assert misses(first, trunk2)
    assert misses(trunk1, second, third, tags=[(0x8100, 140)])
    assert misses(trunk2, first, third, tags=[(0x8100, 140)])
    assert misses(trunk2, first, second, third)
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")


@pytest.mark.smoke
def test_an_uplink_with_the_hosts_address_leaves_the_host_reachable(lab, host, near, far, undo):
    for place, device, number in [(host, "eth1", 1), (lab.trunk, "trunk", 2)]:
        place.ip(f"address add 10.9.0.{number}/24 dev {device}")
        undo.callback(place.ip, f"address del 10.9.0.{number}/24 dev {device}")
    if lab.datapath == "system":
        wait_for_reason(lab, near.port_id, "has an address of the host's")
    else:
        assert ping(near, far.address)
    assert ping(lab.trunk, "10.9.0.1")
    assert tcp(lab.trunk, host, "10.9.0.1")
    undo.close()
    lab.wait_for_port(near.port_id, "ACTIVE")
    assert ping(near, far.address)


@pytest.mark.smoke
@pytest.mark.stock_kernel
def test_the_hosts_own_vlan_is_neither_taken_nor_removed(lab, host, near, far, tap, nic, undo):
    for number, each in enumerate(lab.hosts, 1):
        each.ip(
            "link add eth1.150 link eth1 up type vlan id 150",
            f"address add 10.9.0.{number}/24 dev eth1.150",
        )
        undo.callback(each.ip, "link del eth1.150")
    clash = vlan(lab, "physnet1", 150)
    port = lab.port(clash, host)
    guest = tap(host, tap_name(port["id"]))
    wait_for_reason(lab, port["id"], "VLAN 150 on eth1 is the host's own")
    assert apart(guest, nic(lab.hosts[1], "eth1.150"), nic(host, "eth1.150"))
    assert ping(near, far.address)

    lab.api.delete("port", port["id"])
    lab.api.delete("network", clash["id"])
    wait_for(lambda: len([n for n in links(host) if n.startswith("qb")]) <= 1, "its bridge to go")
    assert ping(host, "10.9.0.2")


def test_an_uplink_that_is_in_the_operators_bridge_is_refused_and_left_there(lab, host, near, undo):
    host.agent.signal(signal.SIGSTOP)
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "del-port", "eth1")
    host.ip("link add br0 up type bridge", "link set eth1 master br0")
    undo.callback(host.ip, "link del br0")
    host.agent.signal(signal.SIGCONT)
    wait_for_reason(lab, near.port_id, "name br0 in [agent] uplinks")
    assert links(host)["eth1"]["master"] == "br0"
    undo.close()
    lab.wait_for_port(near.port_id, "ACTIVE")


@pytest.mark.stock_kernel
def test_an_uplink_may_be_a_bond(lab, host, near, far, undo):
    host.agent.signal(signal.SIGSTOP)  # Or it would raise the device before that is renamed.
    host.ip(
        "link set eth1 down",
        "link set eth1 name cable",
        "link add eth1 type bond mode active-backup",
        "link set cable master eth1",
    )
    undo.callback(host.ip, "link del eth1", "link set cable down", "link set cable name eth1")
    host.agent.signal(signal.SIGCONT)
    assert ping(near, far.address)
    lab.wait_for_port(near.port_id, "ACTIVE")


def test_a_flat_network_and_vlans_share_an_uplink_and_stay_apart(lab, host, red, near, far, nic):
    flat = lab.network(**{"provider:network_type": "flat", "provider:physical_network": "physnet1"})
    one, other = (nic(lab.guest(flat, each)) for each in lab.hosts)
    tagged = nic(near), nic(far)
    assert joined(one, other)
    assert joined(*tagged)
    assert apart(one, *tagged)
    for outer in ([], [(0x8100, 0)], [(0x88A8, 1)]):
        assert misses(one, *tagged, tags=[*outer, (0x8100, red["provider:segmentation_id"])])
    assert misses(nic(lab.trunk, host.name), one, tags=[(0x8100, 4000)])
