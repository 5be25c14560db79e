"""What must stay cut off, on networks that need no VLAN support of the kernel."""

import pytest

from quantum.model.resources import tap_name
from tests.agent.devices import apart, attach, joined, parted, wait_for_reason, wait_for_stray


@pytest.fixture
def lab(each_lab):
    return each_lab


def test_unplaced_moved_and_remade_devices_pass_nothing(lab, host, tap, vnet):
    start = host.agent.log.stat().st_size
    red, blue = (lab.network(**{"provider:network_type": "vxlan"}) for _ in range(2))

    def guest(network, where=host):
        port = lab.port(network, where)
        made = tap(where, tap_name(port["id"]))
        lab.wait_for_port(port["id"], "ACTIVE")
        made.port_id, made.bridge = port["id"], lab.api.vif(port["id"]).bridge
        return made

    near, far, other = guest(red), guest(red, lab.hosts[1]), guest(blue)
    moved, remade, disabled = (guest(red) for _ in range(3))
    assert all(joined(near, each) for each in (far, moved, remade, disabled))
    lab.api.update("port", disabled.port_id, admin_state_up=False)
    wait_for_reason(lab, disabled.port_id, "admin_state_up")
    assert parted(disabled, near, far)

    host.agent.stop()
    stray = vnet(host, "vnet0", near.bridge)
    assert apart(stray, near, far, other)
    if lab.switch == "linuxbridge":  # Open vSwitch has one bridge, and knows ports by name.
        remade.close()
        namesake = vnet(host, remade.name, near.bridge)
        attach(lab, host, moved.name, other.bridge)
        assert apart(namesake, near, far)
        assert apart(moved, near, far, other)
    assert joined(near, far)

    host.agent.start()
    wait_for_stray(lab, host, stray.name)
    if lab.switch == "linuxbridge":
        odd = vnet(host, 'tap"*', near.bridge, "fe" + lab.port(red, host)["mac_address"][2:])
        wait_for_stray(lab, host, odd.name, "nftables cannot match")
        wait_for_stray(lab, host, moved.name, "another network's bridge")
        assert joined(namesake, far)
        assert apart(stray, odd, near)
        assert apart(moved, other)
    assert b"Restoring" not in host.agent.log.read_bytes()[start:]
