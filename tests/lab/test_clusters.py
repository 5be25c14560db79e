"""One network whose addresses depend on the host's cluster."""

import pytest

from quantum.errors import IpAddressGenerationFailure
from quantum.lab.probes import Capture, ping


def test_each_cluster_leases_from_its_own_subnet_until_it_is_full(each_lab):
    lab, api = each_lab, each_lab.api
    api.update("cluster", "east", hosts=["host1", "host3"])
    api.update("cluster", "west", hosts=["host2"])
    kind = "vlan" if lab.vlans else "vxlan"
    network = lab.network(mtu=1450, **{"provider:plugin": "cluster", "provider:network_type": kind})
    on = {"network_id": network["id"]}
    east = api.update("segment", api.list("segment", on)[0]["id"], name="east")
    west = api.create("segment", on, name="west", network_type=kind)
    api.create("subnet", on, segment_id=east["id"], cidr="10.0.1.0/24", ip_version=4)
    two = [{"start": "10.0.2.10", "end": "10.0.2.11"}]  # DHCP has one of them.
    api.create(
        "subnet", on, segment_id=west["id"], cidr="10.0.2.0/24", ip_version=4, allocation_pools=two
    )
    ports = [lab.port(network) for _ in range(3)]
    assert [port["fixed_ips"] for port in ports] == [[]] * 3

    eastern, western = lab.guest(ports[0], lab.hosts[0]), lab.guest(ports[1], lab.hosts[1])
    leases = [guest.eth0.lease(4) for guest in (eastern, western)]
    assert [(lease["ip"], lease["router"]) for lease in leases] == [
        ("10.0.1.2", "10.0.1.1"),
        ("10.0.2.10", "10.0.2.1"),
    ]

    with pytest.raises(IpAddressGenerationFailure):
        api.update("port", ports[2]["id"], {"binding:host_id": "host2"})
    assert api.get("port", ports[2]["id"]) == ports[2]
    with Capture(western, "eth0") as heard:
        neighbour = lab.guest(ports[2], lab.hosts[2])
        assert ping(neighbour, "10.0.1.2")
        assert western.eth0.renew(4)
    sources = {frame.source for frame in heard}
    assert western.mac in sources
    assert not sources & {eastern.mac, neighbour.mac}
