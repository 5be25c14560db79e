"""One network, and the same call, for guests of libvirt, Xen and ESX."""

import socket
import struct

from quantum.lab.probes import Capture
from tests.lab.users import guest_ports
from tests.support.esx import Vsphere
from tests.support.labs import PATIENCE
from tests.support.libvirt import Libvirtd
from tests.support.remote import RemoteAgent
from tests.support.waiting import wait_for

ARP = 0x0806  # Which a port's filter lets in.
SENDER = b"\x02\0\0\0\0\x01"


def vlans_that_reach(lab, host, tap):
    """Broadcasts from the trunk on many VLANs, and says which of them the tap was given."""
    capture = Capture(host, tap)
    with lab.trunk.socket(socket.AF_PACKET, socket.SOCK_RAW) as trunk, capture as frames:
        trunk.bind((host.name, 0))

        def heard():
            for vlan in range(95, 110):
                request = struct.pack(
                    "!HHBBH6s4s10x", 1, 0x0800, 6, 4, 1, SENDER, bytes([10, 0, 0, vlan])
                )
                trunk.send(b"\xff" * 6 + SENDER + struct.pack("!3H", 0x8100, vlan, ARP) + request)
            capture.read()
            return senders()

        def senders():
            return {f.payload[17] for f in frames if f.ethertype == ARP and SENDER in f.payload}

        wait_for(heard, "a frame on the tap")
    return senders()


def test_all_three_get_the_same_vlan(new_lab, xen, tmp_path):
    lab = new_lab(hosts=1, agent_config={"agent": {"hypervisor": "libvirt"}})
    (host,) = lab.hosts
    lab.network()  # So that the network under test does not have the first VLAN of the range.
    network = lab.network("10.0.0.0/24")

    def plug(guest, on):
        fields = {"instance": guest.name, "host": on, "network_id": network["id"]}
        return lab.api.create("vif", fields, timeout=min(PATIENCE, 50))

    with (
        Libvirtd(host) as libvirtd,
        Vsphere("esx") as vsphere,
        RemoteAgent(tmp_path / "xen", lab.api, "xenapi", ["xen1"], xen.config()),
        RemoteAgent(tmp_path / "esx", lab.api, "esx", vsphere.hosts, vsphere.config),
    ):
        on_libvirt, on_xen, on_esx = libvirtd.define("vm"), xen.add_guest("web"), vsphere.guests[0]
        vifs = [plug(on_libvirt, host.name), plug(on_xen, "xen1"), plug(on_esx, vsphere.hosts[0])]
        on_libvirt.virsh("start", "--paused")  # Its tap appears, and no time goes on a boot.
        lab.wait_for_port(vifs[0]["port_id"], "ACTIVE")

        vlan = network["provider:segmentation_id"]
        assert vlans_that_reach(lab, host, vifs[0]["device"]) == {vlan}
        assert on_xen.link(vifs[1]["mac_address"]) == (vlan, True)
        assert on_esx.link(vifs[2]["mac_address"]) == (vlan, True)
        assert [port["status"] for port in guest_ports(lab)] == ["ACTIVE"] * 3
