"""A real QEMU guest under a real libvirtd, from the API to the wire."""

import socket

import pytest

from quantum.vif import load_driver
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire


def traces(lab, host, vif):
    """Where the host still knows the NIC's device."""
    listings = [("ip", "link")] + [("ovs-vsctl", "show")] * (lab.switch == "ovs")
    return [command for command in listings if vif.device in host.run(*command).stdout]


def talks(lab, guest, vif, peer):
    """The port is ACTIVE, and the largest ping and TCP both reach the peer."""
    lab.wait_for_port(vif.port_id, "ACTIVE")
    (address,) = vif.addresses
    name = guest.configure(vif.mac_address, f"{address.ip_address}/{address.prefix_length}")
    assert guest.run(f"cat /sys/class/net/{name}/mtu").stdout.strip() == str(vif.mtu)
    assert guest.ping(peer.address, size=vif.mtu - 28)
    with peer.socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
        listener.settimeout(PATIENCE)
        listener.bind((peer.address, 0))
        listener.listen()
        guest.run(f"(seq 5000 | nc {peer.address} {listener.getsockname()[1]}) >/dev/null 2>&1 &")
        sent = "".join(f"{number}\n" for number in range(1, 5001)).encode()
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.settimeout(PATIENCE)
            assert stream.read(len(sent)) == sent
    return True


@pytest.mark.timeout(900)  # Under user-mode Linux, QEMU is an emulator in an emulator.
def test_a_qemu_guests_nics_reach_another_host(lab, libvirtd_on):
    """One story, as each boot takes seconds."""
    host, other = lab.hosts
    libvirtd, driver = libvirtd_on(host), load_driver("libvirt", timeout=PATIENCE)
    red, blue = lab.network("10.0.0.0/24", mtu=1400), lab.network("10.0.1.0/24")
    red_peer, blue_peer = lab.guest(red, other), lab.guest(blue, other)
    hot, cold = (lab.api.vif(lab.port(network, host)["id"]) for network in (red, blue))

    guest = libvirtd.define("vm")
    assert host.call(driver.plug, cold, "vm") is False
    assert not traces(lab, host, cold)
    guest.start()
    assert talks(lab, guest, cold, blue_peer)
    assert host.call(driver.plug, hot, "vm") is True
    assert talks(lab, guest, hot, red_peer)

    host.call(driver.unplug, cold, "vm")
    assert set(guest.nics()) == {hot.mac_address}
    wait_for(lambda: not traces(lab, host, cold), "the device to go")
    lab.wait_for_port(cold.port_id, "DOWN")

    guest.stop()
    lab.wait_for_port(hot.port_id, "DOWN")
    guest.start()
    assert talks(lab, guest, hot, red_peer)
    assert set(guest.nics()) == {hot.mac_address}

    # The NIC is on red's VLAN, whatever address the guest gives it.
    guest.configure(hot.mac_address, f"{cold.addresses[0].ip_address}/24")
    assert not guest.ping(blue_peer.address, seconds=1)

    host.call(driver.unplug, hot, "vm")
    assert guest.nics() == {}
    wait_for(lambda: not traces(lab, host, hot), "the device to go")
