"""A real QEMU guest under a real libvirtd, from the API to the wire."""

import os
import socket
import subprocess

import pytest

from quantum.errors import VifPlugFailed
from tests.lab.users import QUANTUM
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire


def traces(lab, host, vif):
    """Where the host still knows the NIC's device."""
    listings = [("ip", "link")] + [("ovs-vsctl", "show")] * (lab.switch == "ovs")
    return [command for command in listings if vif.device in host.run(*command).stdout]


def talks(lab, guest, vif, peer):
    """The port is ACTIVE, the guest has a lease, and the largest ping and TCP get through."""
    lab.wait_for_port(vif.port_id, "ACTIVE")
    (address,) = vif.addresses
    name = guest.configure(vif.mac_address)
    assert guest.lease(name) == f"{address.ip_address}/{address.prefix_length}"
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


@pytest.fixture
def host(lab):
    """The first host, with an agent for libvirt."""
    host = lab.hosts[0]
    before = host.config.read_text()
    settings = before.replace("hypervisor = netns", "hypervisor = libvirt")
    host.config.write_text(f"{settings}\n[libvirt]\ntimeout = {PATIENCE}\n")
    host.agent.restart()
    yield host
    host.config.write_text(before)
    host.agent.restart()


@pytest.fixture
def libvirtd(lab, host, libvirtd_on):
    libvirtd = libvirtd_on(host)
    yield libvirtd
    libvirtd.clear()
    for vif in lab.api.list("vif"):
        lab.api.delete("vif", vif["id"])


def plug(lab, host, network, instance="vm"):
    fields = {"instance": instance, "host": host.name, "hypervisor": "libvirt"}
    made = lab.api.create("vif", fields, network_id=network["id"])
    return made, lab.api.vif(made["port_id"])


def port_ids(lab):
    return {port["id"] for port in lab.api.list("port")}


def printed_xml(lab, port):
    env = {**os.environ, "QUANTUM_URL": lab.url, "QUANTUM_TOKEN": lab.token}
    return subprocess.check_output([QUANTUM, "port", "xml", port["id"]], env=env, text=True)


@pytest.mark.timeout(900)  # Under user-mode Linux, QEMU is an emulator in an emulator.
def test_a_qemu_guests_nics_reach_another_host(lab, host, libvirtd):
    """One story, as each boot takes seconds."""
    red, blue = lab.network("10.0.0.0/24", mtu=1400), lab.network("10.0.1.0/24")
    green = lab.network("10.0.2.0/24", adoptable=True)
    red_peer, blue_peer, green_peer = (lab.guest(n, lab.hosts[1]) for n in (red, blue, green))
    lab.api.update("port", red_peer.port_id, dns_name="peer")

    ports = port_ids(lab)
    with pytest.raises(VifPlugFailed, match="'nobody': libvirt has no domain"):
        plug(lab, host, red, "nobody")
    libvirtd.daemon.stop()
    with pytest.raises(VifPlugFailed, match="Failed to connect socket"):
        plug(lab, host, red)
    libvirtd.start()
    assert (port_ids(lab), lab.api.list("vif")) == (ports, [])

    unbound = lab.port(green)
    guest = libvirtd.define("vm", printed_xml(lab, unbound))
    cold_plug, cold = plug(lab, host, blue)
    assert (cold_plug["live"], cold.mac_address in cold_plug["nic_description"]) == (False, True)
    assert not traces(lab, host, cold)
    guest.start()
    assert talks(lab, guest, cold, blue_peer)
    assert lab.wait_for_port(unbound["id"], "ACTIVE")["binding:host_id"] == host.name
    adopted = lab.api.vif(unbound["id"])
    assert talks(lab, guest, adopted, green_peer)

    hot_plug, hot = plug(lab, host, red)
    assert (hot_plug["live"], lab.api.get("port", hot.port_id)["status"]) == (True, "ACTIVE")
    assert talks(lab, guest, hot, red_peer)
    wait_for(lambda: lab.api.get("port", hot.port_id)["dhcp_state"] == "leased", "the lease")
    lab.server.daemon.stop()
    assert guest.lease(guest.nics()[hot.mac_address]) == f"{hot.addresses[0].ip_address}/24"
    assert f"Address: {red_peer.address}" in guest.run("nslookup -type=a peer.internal").stdout
    lab.server.daemon.start()

    lab.api.delete("vif", cold_plug["id"])
    assert set(guest.nics()) == {hot.mac_address, adopted.mac_address}
    wait_for(lambda: not traces(lab, host, cold), "the device to go")

    guest.stop()
    lab.wait_for_port(hot.port_id, "DOWN")
    guest.start()
    assert talks(lab, guest, hot, red_peer)
    assert set(guest.nics()) == {hot.mac_address, adopted.mac_address}

    # The NIC is on red's VLAN, whatever address the guest gives it.
    guest.configure(hot.mac_address, f"{cold.addresses[0].ip_address}/24")
    assert not guest.ping(blue_peer.address, seconds=1)

    lab.api.delete("vif", hot_plug["id"])
    assert set(guest.nics()) == {adopted.mac_address}
    wait_for(lambda: not traces(lab, host, hot), "the device to go")
    assert port_ids(lab) == {unbound["id"], *ports}
