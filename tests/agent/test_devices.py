"""Which devices are wired, and what becomes of the rest."""

import signal
import socket
import struct

import pytest

from quantum.lab.probes import Stream, ping
from quantum.model.resources import tap_name
from tests.agent.devices import (
    BROADCAST,
    apart,
    configurations,
    frame,
    joined,
    links,
    misses,
    parted,
    reaches,
    udp,
    wait_for_reason,
    wait_for_stray,
)
from tests.lab import gateways
from tests.support.dhcp import message, reply
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire


@pytest.mark.parametrize("first_byte", ["fe", "fa"])
def test_a_device_on_the_bridge_is_known_by_mac(lab, host, red, near, far, vnet, nic, first_byte):
    port = lab.port(red, host, mac_address="fa:16:3e:00:00:01")
    guest = vnet(host, "vnet0", near.vif.bridge, first_byte + port["mac_address"][2:])
    lab.wait_for_port(port["id"], "ACTIVE")
    assert reaches(guest, peer := nic(far), source=port["mac_address"])
    assert reaches(peer, guest, to=port["mac_address"])

    # Neither a second port with its MAC nor a second device for its port cuts it off.
    twin = lab.port(lab.network(), host, mac_address="02" + port["mac_address"][2:])
    wait_for_reason(lab, twin["id"], "No device")
    rival = vnet(host, "vnet1", near.vif.bridge, "fe" + port["mac_address"][2:])
    wait_for_stray(lab, host, "vnet1", "several ports")
    lab.api.delete("port", twin["id"])
    wait_for_stray(lab, host, "vnet1", "so does vnet0")
    assert apart(rival, guest, peer)
    assert joined(guest, peer)

    guest.close()
    assert joined(rival, peer)
    wait_for(lambda: not configurations(lab, host)["strays"], "no stray")


@pytest.mark.vlans
def test_a_stray_reaches_nothing_even_while_the_agent_is_stopped(
    lab, host, red, near, far, vnet, nic
):
    port = lab.port(red, host)
    earlier = vnet(host, "vnet0", near.vif.bridge, "fe" + port["mac_address"][2:])
    lab.wait_for_port(port["id"], "ACTIVE")
    host.agent.stop()
    earlier.close()
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "del-port", "vnet0")
    stray, other = (vnet(host, name, near.vif.bridge) for name in ("vnet0", "vnet1"))
    rest = nic(near), nic(far), nic(lab.trunk, host.name)
    assert joined(*rest[:2])
    assert apart(stray, other, *rest)
    for tag in (1, red["provider:segmentation_id"]):
        assert misses(stray, other, *rest, tags=[(0x8100, tag)])

    host.agent.start()
    wait_for_stray(lab, host, "vnet0", "matches no port")
    wait_for_reason(lab, port["id"], "No device")
    assert apart(stray, other, *rest)


@pytest.mark.ovs
def test_a_namesake_that_inherited_a_port_number_is_cut_off(lab, host, red, near, vnet, nic):
    port = lab.port(red, host)
    crashed = vnet(host, "vnet0", near.vif.bridge, iface_id=port["id"])
    assert joined(crashed, peer := nic(near))
    host.agent.stop()
    crashed.close()
    namesake = vnet(host, "vnet0", near.vif.bridge)
    host.agent.start()
    wait_for_stray(lab, host, "vnet0")
    assert parted(namesake, peer)


@pytest.mark.vlans
def test_a_device_on_the_wrong_bridge_is_a_stray(lab, host, red, near, tap, nic):
    blue = lab.guest(lab.network(), host)
    port = lab.port(red, host)
    guest = tap(host, tap_name(port["id"]))
    lab.wait_for_port(port["id"], "ACTIVE")
    if lab.switch == "ovs":  # It has one bridge, so the mistake to make there is the iface-id.
        naming = f"external_ids:iface-id={blue.port_id}"
        host.run("ovs-vsctl", "set", "interface", guest.name, naming)
    else:
        host.ip(f"link set {guest.name} master {blue.vif.bridge}")
    wait_for_stray(lab, host, guest.name, port["id"])
    wait_for_reason(lab, port["id"], guest.name)
    assert parted(guest, nic(near), nic(blue))
    assert lab.api.get("port", blue.port_id)["status"] == "ACTIVE"


def test_a_tap_whose_port_is_deleted_is_cut_off_and_cleaned_up_after(
    lab, host, red, near, tap, nic
):
    port = lab.port(red, host)
    guest = tap(host, tap_name(port["id"]))
    assert joined(guest, peer := nic(near))
    lab.api.delete("port", port["id"])
    wait_for_stray(lab, host, guest.name)
    assert parted(guest, peer)
    guest.close()
    wait_for(lambda: not configurations(lab, host)["strays"], "no stray")
    if lab.switch == "ovs":
        wait_for(lambda: guest.name not in host.run("ovs-vsctl", "show").stdout, "its row to go")


def test_a_tap_made_again_between_two_looks_is_wired_again(lab, host, red, near, tap, nic):
    port = lab.port(red, host)
    guest = tap(host, tap_name(port["id"]))
    assert joined(guest, peer := nic(near))
    for part in host.parts:
        part.signal(signal.SIGSTOP)
    guest.close()
    guest = tap(host, guest.name)
    for part in host.parts:
        part.signal(signal.SIGCONT)
    assert joined(guest, peer)
    lab.wait_for_port(port["id"], "ACTIVE")
    assert _offered(guest, port) == port["fixed_ips"][0]["ip_address"]


def _offered(tap, port):
    def offers():
        tap.send(frame(message(port["mac_address"]), source=port["mac_address"], ethertype=0x800))
        packets = [each[14:] for each in tap.frames()]
        return [reply("", each) for each in packets if each[20:24] == b"\0\x43\0\x44"]

    return wait_for(offers, "an offer")[0].address


def test_a_port_that_waits_for_its_tap_fills_no_log_and_holds_up_no_other(lab, host, red, tap):
    port = lab.port(red, host)
    wait_for_reason(lab, port["id"], "No device")
    for _ in range(2):
        lab.guest(red, host, static=True).remove()
    assert lab.api.get("port", port["id"])["status"] == "DOWN"
    logged = host.agent.log.read_text().count(f"Port {port['id']}: No device")
    assert logged in (1, 2), "once, and again when its host becomes ready"
    assert _offered(tap(host, tap_name(port["id"])), port) == port["fixed_ips"][0]["ip_address"]
    lab.wait_for_port(port["id"], "ACTIVE")


def test_devices_of_the_host_and_of_other_bridges_are_left_alone(lab, host, red, near, tap, undo):
    bridged, addressed, like_uplink = (lab.port(red, host) for _ in range(3))
    host.agent.signal(signal.SIGSTOP)
    host.ip("link add br0 type bridge")
    undo.callback(host.ip, "link del br0")
    names = [tap(host, tap_name(port["id"])).name for port in (bridged, addressed)]
    host.ip(f"link set {names[0]} master br0", f"address add 10.9.9.9/24 dev {names[1]}")
    tap(host, "tap\udcff")  # The kernel allows a name that is not UTF-8.
    undo.callback(host.ip, f"link set eth1 address {_link(host, 'eth1').split()[-3]}")
    host.ip(f"link set eth1 address {like_uplink['mac_address']}")
    before = [_link(host, name) for name in (*names, "eth1")]
    host.agent.signal(signal.SIGCONT)
    wait_for_reason(lab, bridged["id"], "belongs to br0")
    wait_for_reason(lab, addressed["id"], "has an address of the host's")
    wait_for_reason(lab, like_uplink["id"], "No device")
    assert [_link(host, name) for name in (*names, "eth1")] == before


def _link(host, name):
    return host.run("ip", "link", "show", name).stdout.partition(" link-netns")[0]


def test_admin_state_cuts_off_a_port_or_a_network_and_nothing_else(lab, host, red, near, far, nic):
    blue = lab.network()
    bystanders = [nic(lab.guest(blue, each)) for each in lab.hosts]
    mine, peer, neighbour = nic(near), nic(far), nic(lab.guest(red, host))
    for kind, id in [("port", near.port_id), ("network", red["id"])]:
        lab.api.update(kind, id, admin_state_up=False)
        wait_for_reason(lab, near.port_id, "network's admin" if kind == "network" else "its admin")
        assert parted(mine, peer, neighbour)
        assert joined(*bystanders)
        assert not configurations(lab, host)["strays"]
        lab.api.update(kind, id, admin_state_up=True)
        lab.wait_for_port(near.port_id, "ACTIVE")
        assert joined(mine, peer)


@pytest.mark.vlans
def test_a_guests_own_tags_never_take_it_into_another_network(lab, host, red, near, nic):
    blue = lab.network()
    others = [nic(lab.guest(blue, each)) for each in lab.hosts]
    mine, trunk = nic(near), nic(lab.trunk, host.name)
    own, theirs = red["provider:segmentation_id"], blue["provider:segmentation_id"]
    assert reaches(mine, trunk)
    for outer in ([], [(0x8100, 0)], [(0x8100, 1)], [(0x8100, own)], [(0x88A8, theirs)]):
        assert misses(mine, *others, tags=[*outer, (0x8100, theirs)])
    assert {f.vlan for f in trunk.frames() if f.source == "02:00:00:00:99:99"} == {own}


def test_the_host_and_its_guests_do_not_hear_each_other(lab, host, red, near, far, tap, nic):
    port = lab.port(red, host)
    guest = tap(host, tap_name(port["id"]))
    remote = nic(far)
    assert joined(guest, remote)
    ours = {n: link for n, link in links(host).items() if n.startswith(("tap", "qb", "qv", "br-"))}
    assert not [name for name, link in ours.items() if link["addr_info"]]

    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as service:
        service.bind(("", 5000))
        service.setblocking(False)
        link_local = (f"01:80:c2:00:00:{last:02x}" for last in range(16))
        targets = {BROADCAST, *link_local, *(link["address"] for link in ours.values())}
        asking = _arp_request(host.address)
        for sender in (guest, remote):
            for to in targets:
                sender.send(frame(asking, to=to, ethertype=0x806))
                for source, address in [("10.0.0.9", host.address), ("0.0.0.0", "255.255.255.255")]:
                    sender.send(frame(udp(source, address, 5000), to=to, ethertype=0x800))
        assert joined(guest, remote)
        with pytest.raises(BlockingIOError):
            service.recv(99)
    answer = b"\x00\x02"
    assert not [f for f in remote.frames() if f.ethertype == 0x806 and f.payload[6:8] == answer]
    assert b"\x06\x04" + answer not in guest.heard()
    assert not {f.source for f in remote.frames()} & targets


def _arp_request(address):
    sender = bytes.fromhex("020000009999") + socket.inet_aton("0.0.0.0")
    return struct.pack("!HHBBH", 1, 0x800, 6, 4, 1) + sender + bytes(6) + socket.inet_aton(address)


@pytest.mark.parametrize(
    ("cidr", "gateway"), [("10.0.0.0/24", "10.0.0.1"), ("fd10::/64", "fd10::1")]
)
def test_the_bridges_mac_stays_as_taps_come_and_go(lab, host, tap, cidr, gateway):
    network = lab.network(cidr, subnet={"gateway_ip": gateway, "enable_dhcp": False})
    gateways.attach(lab, lab.api.create("router"), subnet_id=network["subnets"][0])
    near = lab.guest(network, host)
    before = links(host)[near.vif.bridge]["address"]
    with Stream(near, gateway) as stream:
        port = lab.port(network, host)
        low = tap(host, tap_name(port["id"]), "00:00:00:00:00:01")
        lab.wait_for_port(port["id"], "ACTIVE")
        assert links(host)[near.vif.bridge]["address"] == before
        low.close()
        lab.wait_for_port(port["id"], "DOWN")
    assert (stream.lost, links(host)[near.vif.bridge]["address"]) == (0, before)


@pytest.mark.vlans
def test_the_mtu_is_passed_on_and_one_above_the_uplinks_is_reported(lab, host, near, tap, undo):
    jumbo = lab.network("10.1.0.0/24", mtu=9000)
    a, b = (lab.guest(jumbo, each, wait=False) for each in lab.hosts)
    wait_for_reason(lab, a.port_id, "MTU, 9000, is above the 1500")
    assert lab.api.get("port", near.port_id)["status"] == "ACTIVE"
    for each in lab.hosts:
        each.ip("link set eth1 mtu 9000")
        undo.callback(each.ip, "link set eth1 mtu 1500")
    port = lab.port(jumbo, host)
    small = tap(host, tap_name(port["id"]))
    for port_id in (a.port_id, b.port_id, port["id"]):
        lab.wait_for_port(port_id, "ACTIVE")
    for guest in (a, b):
        guest.eth0.wait(30)
    assert ping(a, b.address, size=8972)
    sized = [small.name, a.device, *([a.vif.bridge] if lab.switch == "linuxbridge" else [])]
    assert {links(host)[name]["mtu"] for name in sized} == {9000}

    for mtu in (1000, 1400):  # Under 1280 the kernel forgets that IPv6 was turned off.
        lab.api.update("network", jumbo["id"], mtu=mtu)
        wait_for(lambda mtu=mtu: {links(host)[name]["mtu"] for name in sized} == {mtu}, "the MTU")
    wait_for(lambda: not any(links(host)[name]["addr_info"] for name in sized), "no address")


def test_the_tap_of_a_port_that_is_cut_off_does_not_lead_to_the_host(lab, host, red, tap):
    port = lab.port(red, host, admin_state_up=False)
    guest, hosts_own = tap(host, tap_name(port["id"])), tap(host, "vpn0")
    host.ip(f"link set {guest.name} up", "link set vpn0 up", "address add 10.0.0.1/24 dev vpn0")
    wait_for(lambda: "NOARP" in links(host)[guest.name]["flags"], "the agent to close it")
    assert links(host)[guest.name]["addr_info"] == []
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as service:
        service.bind(("", 5000))
        service.settimeout(30)
        for sender, source in [(guest, "10.0.0.8"), (hosts_own, "10.0.0.9")]:
            to = links(host)[sender.name]["address"]
            sender.send(frame(udp(source, host.address, 5000), to=to, ethertype=0x800))
        assert service.recvfrom(99)[1][0] == "10.0.0.9"
