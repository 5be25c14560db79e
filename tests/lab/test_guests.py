"""The kinds of guest that the lab can boot, and the world outside."""

from quantum.lab.probes import Capture, ping, tcp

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
