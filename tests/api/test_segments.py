"""Neutron's segments API, and routed networks on `basic_vlan`."""

import pytest

from quantum.errors import (
    FixedIpsSubnetsNotOnSameSegment,
    HostNotCompatibleWithFixedIps,
    HostNotConnectedToAnySegment,
    InvalidInput,
    NetworkIdsDontMatch,
    NoUpdateSubnetWhenMultipleSegmentsOnNetwork,
    PolicyNotAuthorized,
    SegmentInUse,
    SegmentNotFound,
    SubnetSegmentAssociationChangeNotAllowed,
    SubnetsNotAllAssociatedWithSegments,
    VlanIdInUse,
)
from tests.support.protocol import linux_host, watch
from tests.support.servers import Cloud, addresses


@pytest.fixture(scope="module")
def racks(tmp_path_factory, new_store):
    config = new_store() + "[basic_vlan]\nvlan_ranges = rack1:100:199, rack2:100:199\n"
    with Cloud(tmp_path_factory.mktemp("racks"), config) as cloud:
        cloud.hosts = {n: cloud.host(f"host{n}", physical_networks=[f"rack{n}"]) for n in (1, 2, 3)}
        yield cloud


def segment(cloud, network, physical="rack2", **fields):
    place = {"network_type": "vlan", "physical_network": physical}
    return cloud.api.create("segment", place | fields, network_id=network["id"])


def subnet(cloud, network, cidr, segment=None, **fields):
    place = {"network_id": network["id"], "segment_id": segment and segment["id"]}
    return cloud.api.create("subnet", place | fields, cidr=cidr, ip_version=6 if ":" in cidr else 4)


def routed(cloud):
    network = cloud.network()
    segments = [*cloud.api.list("segment", network_id=network["id"]), segment(cloud, network)]
    return network, [
        subnet(cloud, network, f"10.0.{n}.0/24", each) for n, each in enumerate(segments, 1)
    ]


def test_a_segment_has_neutrons_shape(racks):
    network = racks.network()
    made = segment(racks, network, segmentation_id="7", name="b")
    assert made == {
        **{key: made[key] for key in ("id", "created_at", "updated_at")},
        "name": "b",
        "description": "",
        "network_id": network["id"],
        "network_type": "vlan",
        "physical_network": "rack2",
        "segmentation_id": 7,
        "revision_number": 1,
    }
    changed = racks.api.update("segment", made["id"], description="d")
    assert (changed["description"], changed["revision_number"]) == ("d", 2)
    order = {"sort_key": "segmentation_id", "sort_dir": "asc"}
    assert racks.api.list("segment", order, network_id=network["id"])[0] == changed
    assert racks.api.get("network", network["id"])["revision_number"] == 2
    with pytest.raises(VlanIdInUse):
        segment(racks, racks.network(), segmentation_id=7)
    with pytest.raises(InvalidInput, match="vxlan"):
        segment(racks, network, None, network_type="vxlan")
    racks.api.delete("network", network["id"])
    with pytest.raises(SegmentNotFound):
        racks.api.get("segment", made["id"])


def test_segments_are_not_for_members(racks):
    blue = racks.client("blue")
    network = racks.network("10.0.0.0/24", client=blue)
    (first,) = racks.api.list("segment", network_id=network["id"])
    assert "segment_id" not in blue.get("subnet", network["subnets"][0])
    for request in (
        lambda: blue.list("segment"),
        lambda: blue.create("segment", network_id=network["id"], network_type="vlan"),
        lambda: blue.delete("segment", first["id"]),
        lambda: blue.update("subnet", network["subnets"][0], segment_id=first["id"]),
        lambda: blue.request("GET", f"/networks/{network['id']}/hosts", reply=dict),
        lambda: blue.request("GET", "/network-ip-availabilities", reply=dict),
    ):
        with pytest.raises(PolicyNotAuthorized):
            request()


def test_all_subnets_have_a_segment_or_none_does(racks):
    network, (one, two) = routed(racks)
    with pytest.raises(SubnetsNotAllAssociatedWithSegments):
        subnet(racks, network, "10.0.3.0/24")
    for other in (two["segment_id"], None):
        with pytest.raises(SubnetSegmentAssociationChangeNotAllowed):
            racks.api.update("subnet", one["id"], segment_id=other)

    plain = racks.network("10.0.0.0/24")
    (own,) = racks.api.list("segment", network_id=plain["id"])
    with pytest.raises(SubnetsNotAllAssociatedWithSegments):
        subnet(racks, plain, "10.0.3.0/24", own)
    with pytest.raises(NetworkIdsDontMatch):
        racks.api.update("subnet", plain["subnets"][0], segment_id=one["segment_id"])
    with pytest.raises(SegmentNotFound):
        racks.api.update("subnet", plain["subnets"][0], segment_id=plain["id"])
    second = segment(racks, plain)
    with pytest.raises(NoUpdateSubnetWhenMultipleSegmentsOnNetwork):
        racks.api.update("subnet", plain["subnets"][0], segment_id=own["id"])
    racks.api.delete("segment", second["id"])
    racks.api.update("subnet", plain["subnets"][0], segment_id=own["id"])
    assert racks.port(plain)["ip_allocation"] == "deferred"


def test_a_port_is_addressed_from_the_segment_that_its_host_reaches(racks):
    network, (one, two) = routed(racks)
    subnet(racks, network, "fd00:2::/64", {"id": two["segment_id"]}, ipv6_address_mode="slaac")
    port = racks.port(network, mac_address="fa:16:3e:00:00:01")
    assert (port["ip_allocation"], port["fixed_ips"]) == ("deferred", [])
    with pytest.raises(HostNotConnectedToAnySegment):
        racks.api.update("port", port["id"], {"binding:host_id": "host3"})
    assert racks.api.get("port", port["id"]) == port
    port = racks.api.update("port", port["id"], {"binding:host_id": "host2"})
    assert addresses(port) == ["10.0.2.2", "fd00:2::f816:3eff:fe00:1"]
    at_once = racks.port(network, "host1")
    assert (at_once["ip_allocation"], addresses(at_once)) == ("immediate", ["10.0.1.2"])
    with pytest.raises(InvalidInput, match="immediate"):
        racks.port(network, ip_allocation="immediate")

    subnet(racks, network, "fd00:1::/64", {"id": one["segment_id"]}, ipv6_address_mode="slaac")
    assert racks.api.get("port", port["id"]) == port
    assert len(racks.api.get("port", at_once["id"])["fixed_ips"]) == 2


def test_an_address_ties_a_port_to_its_segment(racks):
    network, subnets = routed(racks)
    one, two = ([{"subnet_id": each["id"]}] for each in subnets)
    with pytest.raises(FixedIpsSubnetsNotOnSameSegment):
        racks.port(network, fixed_ips=one + two)
    with pytest.raises(HostNotCompatibleWithFixedIps):
        racks.port(network, "host1", fixed_ips=two)
    port = racks.port(network, fixed_ips=two)
    assert (port["ip_allocation"], addresses(port)) == ("immediate", ["10.0.2.2"])
    assert racks.api.vif(port["id"]).segment.physical_network == "rack2"
    port = racks.api.update("port", port["id"], {"binding:host_id": "host2"})
    for change in ({"binding:host_id": "host1"}, {"fixed_ips": one}):
        with pytest.raises(HostNotCompatibleWithFixedIps):
            racks.api.update("port", port["id"], change)
    answer = racks.http(
        "POST", f"/v2.0/ports/{port['id']}/bindings", {"binding": {"host": "host1"}}
    )
    assert answer.error == (409, "HostNotCompatibleWithFixedIps")
    assert racks.api.get("port", port["id"]) == port

    moved = racks.api.update("port", port["id"], {"binding:host_id": "host1", "fixed_ips": one})
    assert addresses(moved) == ["10.0.1.2"]
    assert racks.api.vif(port["id"]).segment.physical_network == "rack1"


def test_a_member_who_asks_for_another_segments_address_is_not_told_the_host(racks):
    network, subnets = routed(racks)
    racks.api.update("network", network["id"], shared=True)
    port = racks.port(network, "host1", project_id="blue")
    elsewhere = [{"subnet_id": subnets[1]["id"]}]
    with pytest.raises(HostNotCompatibleWithFixedIps, match="host1"):
        racks.api.update("port", port["id"], fixed_ips=elsewhere)
    with pytest.raises(HostNotCompatibleWithFixedIps, match="fixed_ips") as caught:
        racks.client("blue").update("port", port["id"], fixed_ips=elsewhere)
    assert "host1" not in str(caught.value)


def test_a_host_that_registers_later_decides_then(racks):
    network, _ = routed(racks)
    near, lost = racks.port(network, "late2"), racks.port(network, "late3")
    assert (near["ip_allocation"], near["fixed_ips"]) == ("deferred", [])
    (
        racks.host("late2", physical_networks=["rack2"]),
        racks.host("late3", physical_networks=["rack3"]),
    )
    assert addresses(racks.api.get("port", near["id"])) == ["10.0.2.2"]
    lost = racks.api.get("port", lost["id"])
    assert (lost["binding:vif_type"], lost["fixed_ips"]) == ("binding_failed", [])
    assert "not connected" in lost["status_reason"]


def test_a_deleted_segments_vlan_waits_for_its_hosts(racks):
    network = racks.network()
    (first,) = racks.api.list("segment", network_id=network["id"])
    second = segment(racks, network, segmentation_id=42)
    on_it, port = subnet(racks, network, "10.0.2.0/24", second), racks.port(network, "host2")
    with pytest.raises(SegmentInUse, match=on_it["id"]):
        racks.api.delete("segment", second["id"])
    racks.api.update("port", port["id"], fixed_ips=[])
    racks.api.delete("subnet", on_it["id"])
    with pytest.raises(SegmentInUse, match=port["id"]):
        racks.api.delete("segment", second["id"])
    racks.api.delete("port", port["id"])
    racks.api.delete("segment", second["id"])

    assert racks.api.list("segment", network_id=network["id"]) == [first]
    assert racks.api.list("network", {"provider:segmentation_id": 42}) == []
    assert racks.port(network, "host2")["binding:vif_type"] == "binding_failed"
    with pytest.raises(SegmentInUse, match="only one"):
        racks.api.delete("segment", first["id"])
    with pytest.raises(VlanIdInUse, match="host2"):
        segment(racks, network, segmentation_id=42)
    racks.hosts[2].sync()
    assert segment(racks, network, segmentation_id=42)["id"] != second["id"]


def test_hosts_hear_of_changes_and_dhcp_leaves_a_deleted_segment(cloud):
    linux_host(cloud, "keeper", network_host=True)
    network = cloud.network("10.0.0.0/24")
    (first,) = cloud.api.list("segment", network_id=network["id"])
    cursor = watch(cloud, "keeper").cursor
    cloud.api.update("segment", first["id"], name="old")
    assert [each.segment.name for each in watch(cloud, "keeper", cursor).networks] == ["old"]

    second = segment(cloud, network, "physnet1")
    cloud.api.delete("segment", first["id"])
    update = watch(cloud, "keeper", cursor)
    assert [each.id for each in update.networks] == [second["id"]]
    assert [(port.role, port.segment_id) for port in update.ports] == [("dhcp", second["id"])]
    assert [release.segment.id for release in update.releases] == [first["id"]]
