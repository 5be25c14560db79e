"""The kinds of guest that the lab can boot, and the world outside."""

import json
from pathlib import Path

from quantum.lab.probes import Capture, ping, tcp
from tests.support.waiting import wait_for

CIDRS = ("10.0.0.0/24", "fd10::/64")


def test_a_guest_on_the_trunk_is_in_its_network_alone(each_lab):
    lab, host = each_lab, each_lab.hosts[0]
    red, blue = lab.trunk_network(*CIDRS), lab.network(*CIDRS)
    distant, both = lab.trunk_guest(red), lab.guest([red, lab.network("10.1.0.0/24")], host)
    stranger = lab.guest(blue, host)

    with Capture(lab.trunk, "host1") as frames, Capture(stranger, "eth0") as leaked:
        for address in both.addresses:
            assert tcp(distant, both, address)
    assert {f.vlan for f in frames if f.source == distant.mac} == {red["provider:segmentation_id"]}
    assert distant.mac not in {frame.source for frame in leaked}
    assert ping(both, both.interfaces[1].addresses[0])
    assert lab.api.get("port", distant.port_id)["binding:host_id"] == ""

    distant.stop()
    distant.start()
    assert ping(both, distant.address)


def test_a_hardware_gateway_takes_guests_outside(each_lab):
    lab = each_lab
    red = lab.trunk_network("10.0.0.0/24")
    guest = lab.guest(red, lab.hosts[0])
    gateway = lab.hardware_gateway(red)

    assert gateway.address == "10.0.0.1"
    assert tcp(guest, lab.outside, lab.outside.beyond)
    assert ping(gateway, lab.outside.beyond6)
    gateway.stop()
    assert not ping(guest, lab.outside.beyond, seconds=1)
    gateway.start()
    assert ping(guest, lab.outside.beyond)


def test_a_guest_applies_what_dhcp_says_on_each_nic_and_keeps_it_when_moved(each_lab):
    lab = each_lab
    machines_own = Path("/etc/resolv.conf").read_bytes()
    route = {"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"}
    red = lab.network(
        "10.0.0.0/24", subnet={"host_routes": [route], "dns_nameservers": ["10.0.0.53"]}
    )
    stateful = dict.fromkeys(["ipv6_ra_mode", "ipv6_address_mode"], "dhcpv6-stateful")
    blue = lab.network("10.1.0.0/24", "fd11::/64", subnet=stateful)
    slaac = lab.network("fd12::/64", subnet=dict.fromkeys(stateful, "slaac"))
    guest = lab.guest([red, blue, slaac], lab.hosts[0])
    eth0, eth1, _ = guest.interfaces

    def held():
        shown = json.loads(guest.run("ip", "-j", "address", "show", "scope", "global").stdout)
        return {one["local"] for link in shown for one in link["addr_info"] if one}

    def way_to(address):
        (found,) = json.loads(guest.run("ip", "-j", "route", "get", address).stdout)
        return found["gateway"], found["dev"]

    everything = {address for nic in guest.interfaces for address in nic.addresses}
    assert held() == everything
    assert way_to("10.9.1.1") == ("10.0.0.9", "eth0")
    assert way_to("192.0.2.1") == ("10.0.0.1", "eth0")
    assert "nameserver 10.0.0.53" in guest.run("cat", "/etc/resolv.conf").stdout
    assert Path("/etc/resolv.conf").read_bytes() == machines_own

    eth0.release()
    eth1.release(6)
    assert held() == everything - {guest.address, eth1.addresses[1]}
    assert way_to("192.0.2.1") == ("10.1.0.1", "eth1")

    guest.move(lab.hosts[1])
    assert eth0.renew()
    assert int(eth0.lease()["lease"]) > 0
    assert eth1.renew(6)
    assert held() == everything

    lab.api.update("network", red["id"], mtu=1400)
    wait_for(lambda: eth0.renew() and eth0.lease()["mtu"] == "1400", "the new MTU to be offered")
    assert guest.run("cat", "/sys/class/net/eth0/mtu").stdout == "1400\n"
