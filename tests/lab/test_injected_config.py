"""A guest on flat networks with no DHCP is set up by real ifupdown, from injected config."""

from quantum.lab.probes import Capture, ping, tcp
from tests.support.guest_tools import GuestTools


def test_a_guest_with_two_nics_prefers_one_and_can_use_the_other(each_lab, tmp_path):
    lab, host = each_lab, each_lab.hosts[0]
    flat = {"provider:network_type": "flat", "provider:physical_network": "physnet1"}
    inner = lab.network("10.0.0.0/24", "fd10::/64", subnet={"enable_dhcp": False}, mtu=1400, **flat)
    gateway = lab.hardware_gateway(inner)
    ports = [
        lab.port(inner, device_id="web"),
        lab.port(lab.public(), device_id="web", preferred_gateway=True),
    ]
    guest, beyond = lab.guest(ports, host, static=True), lab.outside.beyond
    for name in ("eth0", "eth1"):
        guest.ip(f"address flush dev {name}", f"link set {name} down mtu 1500")
    assert not ping(guest, gateway.address, seconds=1)

    answer = lab.api.request("GET", "/network-config", query={"instance": "web"}, reply=dict)
    GuestTools(tmp_path, guest).ifup(answer["network_config"]["content"])

    assert all(ping(gateway, address) for address in guest.interfaces[0].addresses)
    assert "mtu 1400" in guest.run("ip", "link", "show", "eth0").stdout
    with Capture(guest, "eth0") as frames:
        assert tcp(guest, lab.outside, beyond)
        assert tcp(guest, lab.outside, lab.outside.beyond6)
    assert not any(len(frame.payload) > 500 for frame in frames)
    guest.run("ping", "-nq", "-c", "1", "-w", "10", "-I", "eth0", beyond)
    guest.ip("link set eth1 down")
    assert tcp(guest, lab.outside, beyond)
