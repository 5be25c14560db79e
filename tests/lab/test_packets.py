"""From the API to the wire: what must get through, and what must not."""

import fcntl
import os
import select
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from quantum.errors import NoNetworkAvailable, VlanIdInUse
from quantum.lab.probes import Capture, Stream, broadcast, ping, tcp
from quantum.model.resources import tap_name
from tests.agent.devices import links
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire

CIDRS = ("10.0.0.0/24", "fd10::/64")


def guest_at(lab, network, host, number):
    """A guest whose IPv4 and IPv6 addresses end in `number`."""
    ips = [{"ip_address": f"10.0.0.{number}"}, {"ip_address": f"fd10::{number}"}]
    return lab.guest(lab.port(network, host, fixed_ips=ips), host)


def silent(source, address):
    return not ping(source, address, seconds=1)


@pytest.mark.smoke
@pytest.mark.vlans
def test_guests_talk_across_hosts_in_their_networks_vlan(lab):
    host1, host2 = lab.hosts
    red = lab.network(*CIDRS)
    near, far = guest_at(lab, red, host1, 11), guest_at(lab, red, host2, 12)

    with Capture(lab.trunk, "host2") as frames:
        for address, headers in (("10.0.0.12", 28), ("fd10::12", 48)):
            assert ping(near, address)
            assert ping(near, address, size=1500 - headers)
            assert tcp(near, far, address)

    for guest in (near, far):
        tags = {frame.vlan for frame in frames if frame.source == guest.mac}
        assert tags == {red["provider:segmentation_id"]}


@pytest.mark.smoke
def test_networks_sharing_a_cidr_stay_apart(lab):
    host1, host2 = lab.hosts
    red, blue = lab.network(*CIDRS), lab.network(*CIDRS)
    sender = guest_at(lab, red, host1, 11)
    peers = [guest_at(lab, red, host1, 12), guest_at(lab, red, host2, 13)]
    twin, far_stranger = guest_at(lab, blue, host1, 11), guest_at(lab, blue, host2, 14)

    with Capture(twin, "eth0") as near_frames, Capture(far_stranger, "eth0") as far_frames:
        for address in far_stranger.addresses:
            assert ping(twin, address), "the address must be alive in its own network"
            assert silent(sender, address)
        for peer in peers:
            assert all(ping(sender, address) for address in peer.addresses)
        heard = broadcast(sender, among=[*peers, twin, far_stranger], expect=peers)
        assert heard == set(peers)

    guests = {guest.mac for guest in lab.guests}
    sources = {frame.source for frame in near_frames + far_frames}
    assert sources & guests == {twin.mac, far_stranger.mac}


def test_a_frame_aimed_at_a_mac_in_another_network_does_not_arrive(lab):
    host1, host2 = lab.hosts
    red, blue = lab.network(*CIDRS), lab.network(*CIDRS)
    sender, peer = guest_at(lab, red, host1, 11), guest_at(lab, red, host2, 12)
    strangers = [guest_at(lab, blue, host1, 13), guest_at(lab, blue, host2, 14)]
    assert ping(strangers[0], strangers[1].address)

    for target in (peer, *strangers):
        sender.ip(f"neighbour replace {target.address} lladdr {target.mac} dev eth0")
        with Capture(target, "eth0") as frames:
            ping(sender, target.address, seconds=10 if target == peer else 1)
        assert any(frame.source == sender.mac for frame in frames) == (target == peer)


@contextmanager
def tap(host, name):
    """A real tap, opened as QEMU would open it."""
    tunsetiff, tap_without_prefix = 0x400454CA, 0x1002
    device = host.call(os.open, "/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(device, tunsetiff, struct.pack("16sH22x", name.encode(), tap_without_prefix))
        yield device
    finally:
        os.close(device)


def answers_arp(device, port, guest):
    """Ask for the guest's address from behind the tap, and look for its reply."""
    mac, guest_mac = (bytes.fromhex(m.replace(":", "")) for m in (port["mac_address"], guest.mac))
    own, wanted = map(socket.inet_aton, (port["fixed_ips"][0]["ip_address"], guest.address))
    arp = bytes.fromhex("0806 0001 0800 06 04")
    os.write(device, b"\xff" * 6 + mac + arp + b"\0\1" + mac + own + bytes(6) + wanted)
    while select.select([device], [], [], 0.1)[0]:
        if os.read(device, 2048).startswith(mac + guest_mac + arp + b"\0\2"):
            return True
    return False


@pytest.mark.smoke
def test_a_tap_made_after_its_port_is_wired_with_no_further_call(lab):
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    peer = lab.guest(red, host2)
    port = lab.port(red, host1)
    assert port["status"] == "DOWN"

    with tap(host1, tap_name(port["id"])) as device:
        lab.wait_for_port(port["id"], "ACTIVE")
        wait_for(lambda: answers_arp(device, port, peer), "a reply through the tap")
    lab.wait_for_port(port["id"], "DOWN")


def test_a_tap_made_before_its_port_is_bound_is_wired_with_no_further_call(lab):
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    peer = lab.guest(red, host2)
    port = lab.api.create("port", network_id=red["id"])

    with tap(host1, tap_name(port["id"])) as device:
        lab.api.update("port", port["id"], {"binding:host_id": "host1"})
        lab.wait_for_port(port["id"], "ACTIVE")
        wait_for(lambda: answers_arp(device, port, peer), "a reply through the tap")


def test_a_tap_made_before_its_port_exists_is_known_by_its_mac(lab):
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    peer = lab.guest(red, host2)

    with tap(host1, "tap0") as device:
        host1.ip("link set tap0 address fe:54:00:12:34:56")
        port = lab.port(red, host1, mac_address="52:54:00:12:34:56")
        lab.wait_for_port(port["id"], "ACTIVE")
        wait_for(lambda: answers_arp(device, port, peer), "a reply through the tap")


def test_a_port_that_is_administratively_down_is_cut_off_alone(lab):
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    cut, near, far = lab.guest(red, host1), lab.guest(red, host1), lab.guest(red, host2)
    assert broadcast(cut, among=[near, far], expect=[near, far]) == {near, far}

    lab.api.update("port", cut.port_id, admin_state_up=False)
    lab.wait_for_port(cut.port_id, "DOWN")
    # Open vSwitch takes a moment to drop the paths that it has cached.
    wait_for(lambda: not broadcast(cut, among=[near, far]), "the port to be cut off")
    assert broadcast(far, among=[cut, near], expect=[near]) == {near}
    assert silent(near, cut.address)

    lab.api.update("port", cut.port_id, admin_state_up=True)
    lab.wait_for_port(cut.port_id, "ACTIVE")
    assert ping(far, cut.address)


def test_a_network_that_is_administratively_down_is_cut_off_alone(lab):
    host1, host2 = lab.hosts
    red, blue = lab.network("10.0.0.0/24"), lab.network("10.0.0.0/24")
    sender, near, far = lab.guest(red, host1), lab.guest(red, host1), lab.guest(red, host2)
    bystander, its_peer = lab.guest(blue, host1), lab.guest(blue, host2)
    assert ping(sender, far.address)

    with Stream(bystander, its_peer.address) as stream:
        lab.api.update("network", red["id"], admin_state_up=False)
        for guest in (sender, near, far):
            lab.wait_for_port(guest.port_id, "DOWN")
        wait_for(lambda: not broadcast(sender, among=[near, far]), "the network to be cut off")
        assert silent(sender, far.address)

        lab.api.update("network", red["id"], admin_state_up=True)
        for guest in (sender, near, far):
            lab.wait_for_port(guest.port_id, "ACTIVE")
        assert ping(sender, far.address)
        assert ping(sender, near.address)
    assert stream.lost == 0


@contextmanager
def no_loss(lab):
    """A ping across the hosts, which must lose nothing until host1 is back at work."""
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    near, far = lab.guest(red, host1), lab.guest(red, host2)
    ours = (near.device, near.vif.bridge)
    before = [links(host1)[name]["ifindex"] for name in ours]
    with Stream(near, far.address) as stream:
        yield stream
        newcomer = lab.guest(red, host1)  # Only an agent that has the full state wires this one.
        assert ping(newcomer, far.address)
    assert stream.lost == 0
    assert lab.api.get("port", near.port_id)["status"] == "ACTIVE"
    assert [links(host1)[name]["ifindex"] for name in ours] == before


@pytest.mark.smoke
def test_killing_the_agent_loses_no_packet(lab):
    agent = lab.hosts[0].agent
    with no_loss(lab) as stream:
        agent.stop(signal.SIGKILL)
        stream.wait()
        agent.start()


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
def test_an_agent_that_restarts_while_the_server_is_slow_loses_no_packet(lab, how):
    server, agent = lab.server.daemon, lab.hosts[0].agent
    with no_loss(lab) as stream, ThreadPoolExecutor() as pool:
        agent.stop(signal.Signals[how])
        stream.wait()
        server.signal(signal.SIGSTOP)
        earlier, starting = agent.log.stat().st_size, pool.submit(agent.start)
        wait_for(lambda: b"wired." in agent.log.read_bytes()[earlier:], "its first look", PATIENCE)
        stream.wait()
        server.signal(signal.SIGCONT)
        starting.result()


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
def test_killing_the_server_and_then_an_agent_too_loses_no_packet(lab, how):
    """host2's agent lives through the server's absence. host1's starts during it."""
    server, agent = lab.server.daemon, lab.hosts[0].agent
    with no_loss(lab) as stream:
        for part in (server, agent):
            part.stop(signal.Signals[how])
            stream.wait()
        for part in (agent, server):
            part.start()
            stream.wait()


@pytest.mark.vlans
def test_a_stream_counts_what_an_outage_loses(lab):
    red = lab.network("10.0.0.0/24")
    near, far = (lab.guest(red, host) for host in lab.hosts)
    with Stream(near, far.address) as stream:
        lab.trunk.ip("link set host2 nomaster")
        try:
            assert silent(near, far.address)
        finally:
            lab.trunk.ip("link set host2 master trunk")
    assert stream.lost > 0


@pytest.mark.vlans
def test_a_vlan_is_not_reused_until_a_stopped_agent_has_confirmed(new_lab):
    lab = new_lab(hosts=1, server_config={"basic_vlan": {"vlan_ranges": "physnet1:100:100"}})
    (host,) = lab.hosts
    old = lab.network("10.0.0.0/24")
    ghost = lab.guest(old, host)

    def heard_on_the_trunk():
        with Capture(lab.trunk, "host1") as frames:
            ping(ghost, "10.0.0.99", seconds=1)
        return {frame.vlan for frame in frames if frame.source == ghost.mac}

    def new_network():
        try:
            return lab.network("10.0.0.0/24")
        except NoNetworkAvailable:
            return None

    host.agent.stop()
    lab.api.delete("port", ghost.port_id)
    lab.api.delete("network", old["id"])
    assert heard_on_the_trunk() == {100}, "this is why the id must wait"
    assert new_network() is None
    with pytest.raises(VlanIdInUse):
        lab.network(**{key: value for key, value in old.items() if key.startswith("provider:")})

    host.agent.start()
    new = wait_for(new_network, "the VLAN to be free")
    assert new["provider:segmentation_id"] == 100
    wait_for(lambda: not heard_on_the_trunk(), "the switch to drop the paths that it has cached")
    first, second = lab.guest(new, host), lab.guest(new, host)
    assert broadcast(first, among=[second, ghost], expect=[second]) == {second}


def test_a_rebooted_host_loses_its_guests_and_takes_them_back(lab):
    host1, host2 = lab.hosts
    red = lab.network("10.0.0.0/24")
    near, far = lab.guest(red, host1), lab.guest(red, host2)
    lost = lab.guest(red, host1, static=True)
    assert ping(far, near.address)

    host1.reboot()
    assert not near.running
    assert near.device not in host1.run("ip", "link").stdout
    lab.wait_for_port(near.port_id, "DOWN")

    near.start()
    assert tcp(far, near, near.address)

    lab.api.delete("port", lost.port_id)  # Its device and its rules went in the reboot.
    heir = lab.guest(lab.port(red, fixed_ips=[{"ip_address": lost.address}]), host1)
    assert ping(far, heir.address)
