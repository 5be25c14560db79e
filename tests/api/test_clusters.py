"""The `cluster` plugin."""

import pytest

from quantum.errors import (
    ConfigError,
    HostNotCompatibleWithFixedIps,
    HostNotConnectedToAnySegment,
    InvalidInput,
    IpAddressGenerationFailure,
    SubnetsNotAllAssociatedWithSegments,
)
from quantum.testing import PluginContract, Sandbox
from quantum_plugins.cluster.members import ClusterNotFound
from tests.support.protocol import linux_host, watch
from tests.support.servers import Cloud, addresses


class TestTheContract(PluginContract):
    name = "cluster"


@pytest.fixture(scope="module")
def site(tmp_path_factory, new_store):
    config = new_store() + "plugins = cluster, basic_vlan\n"
    with Cloud(tmp_path_factory.mktemp("site"), config) as cloud:
        for name in ("e1", "e2", "w1", "other"):
            cloud.host(name)
        cloud.api.update("cluster", "east", hosts=["e1", "e2"])
        cloud.api.update("cluster", "west", hosts=["w1", "not-yet"])
        yield cloud


def clustered(cloud, east="10.0.1.0/24", west="10.0.2.0/30", **fields):
    api, network = cloud.api, cloud.network(**fields)
    (first,) = api.list("segment", network_id=network["id"])
    segments = [
        api.update("segment", first["id"], name="east"),
        api.create("segment", name="west", network_id=network["id"], network_type="vlan"),
    ]
    for segment, cidr in zip(segments, (east, west), strict=True):
        on = {"network_id": network["id"], "segment_id": segment["id"]}
        api.create("subnet", on, cidr=cidr, ip_version=4)
    return network


def bind(cloud, port, host):
    return cloud.api.update("port", port["id"], {"binding:host_id": host})


def rooms(cloud, network, port=None, token=None):
    path = f"/v2.0/networks/{network['id']}/hosts" + (f"?port_id={port['id']}" if port else "")
    return {
        each["host"]: each["room"] for each in cloud.http("GET", path, token=token).body["hosts"]
    }


def test_the_same_request_gets_its_address_from_each_cluster(site):
    network, blue = clustered(site, shared=True), site.client("blue")
    ports = [blue.create("port", network_id=network["id"]) for _ in range(3)]
    assert [(port["ip_allocation"], port["fixed_ips"]) for port in ports] == [("deferred", [])] * 3
    assert addresses(bind(site, ports[0], "e2")) == ["10.0.1.2"]
    assert addresses(bind(site, ports[1], "w1")) == ["10.0.2.2"]
    assert [site.api.vif(port["id"]).segment.name for port in ports[:2]] == ["east", "west"]

    with pytest.raises(IpAddressGenerationFailure, match="w1"):
        bind(site, ports[2], "w1")
    with pytest.raises(HostNotConnectedToAnySegment):
        bind(site, ports[2], "other")
    for path, body in [
        (f"/v2.0/ports/{ports[2]['id']}/bindings", {"binding": {"host": "w1"}}),
        ("/v2.0/vifs", {"vif": {"instance": "vm", "host": "w1", "port_id": ports[2]["id"]}}),
        ("/v2.0/vifs", {"vif": {"instance": "vm", "host": "w1", "network_id": network["id"]}}),
    ]:
        assert site.http("POST", path, body).error == (409, "IpAddressGenerationFailure")
    assert blue.get("port", ports[2]["id"]) == ports[2]

    with pytest.raises(HostNotCompatibleWithFixedIps):
        bind(site, ports[0], "w1")
    assert addresses(bind(site, ports[0], "e1")) == ["10.0.1.2"]


def test_a_hosts_cluster_decides_even_before_its_agent_starts(site):
    assert addresses(site.port(clustered(site), "not-yet")) == ["10.0.2.2"]


def test_a_scheduler_sees_which_hosts_have_room(site):
    network = clustered(site, east="10.0.1.0/29")
    assert rooms(site, network) == {"e1": 5, "e2": 5, "w1": 1}
    assert rooms(site, network, token=site.token(role="compute", hosts=["w1"])) == {"w1": 1}
    west = site.port(network, "w1")
    waiting = [site.port(network) for _ in range(3)]
    assert rooms(site, network) == {"e1": 2, "e2": 2}
    waiting += [site.port(network) for _ in range(2)]
    with pytest.raises(IpAddressGenerationFailure):
        site.port(network)
    assert rooms(site, network) == {}
    assert rooms(site, network, waiting[0]) == {"e1": 1, "e2": 1}
    assert rooms(site, network, west) == {"w1": 0}
    path = f"/v2.0/networks/{site.network()['id']}/hosts"
    assert site.http("GET", f"{path}?port_id={west['id']}").status == 400
    assert site.http("GET", f"{path}?port={west['id']}").status == 400


def test_a_segment_with_no_name_serves_the_other_hosts(site):
    network = site.network("10.0.0.0/24")
    assert site.port(network)["ip_allocation"] == "deferred"
    west = site.api.create("segment", name="west", network_id=network["id"], network_type="vlan")
    fields = {"network_id": network["id"], "cidr": "10.0.2.0/24", "ip_version": 4}
    with pytest.raises(SubnetsNotAllAssociatedWithSegments):
        site.api.create("subnet", fields)
    site.api.create("subnet", fields, segment_id=west["id"])
    found = [addresses(site.port(network, host)) for host in ("other", "e1", "w1")]
    assert found == [["10.0.0.2"], ["10.0.0.3"], ["10.0.2.2"]]


def test_guests_stay_when_their_host_changes_cluster(site):
    network = clustered(site)
    site.host("mover")
    site.http("PUT", "/v2.0/clusters/east/hosts/mover")
    old = site.port(network, "mover")
    answer = site.http("PUT", "/v2.0/clusters/west/hosts/mover")
    assert answer.error == (409, "HostInAnotherCluster")
    assert site.http("DELETE", "/v2.0/clusters/east/hosts/mover").status == 204
    assert site.http("PUT", "/v2.0/clusters/west/hosts/mover").status == 200
    site.host("mover", physical_networks=["physnet1", "physnet2"])
    assert site.api.get("port", old["id"]) == old
    assert addresses(site.port(network, "mover")) == ["10.0.2.2"]
    assert site.http("DELETE", "/v2.0/clusters/west/hosts/mover").status == 204


def test_a_network_host_serves_every_cluster_that_it_reaches(tmp_path, new_store):
    with Cloud(tmp_path, new_store() + "plugins = cluster\n") as cloud:
        linux_host(cloud, "keeper", network_host=True)
        cloud.api.update("cluster", "east", hosts=["keeper"])
        clustered(cloud, west="10.0.2.0/24")
        state = watch(cloud, "keeper")
    served = {n.segment.name: [subnet.cidr for subnet in n.subnets] for n in state.networks}
    assert served == {"east": ["10.0.1.0/24"], "west": ["10.0.2.0/24"]}
    assert {port.segment_id for port in state.ports} == {each.id for each in state.networks}


def test_it_shares_vlans_with_basic_vlan_and_takes_none_of_its_requests(site):
    made = [site.api.create("network", f) for f in [{}, {"provider:network_type": "vlan"}] * 2]
    assert [network["provider:plugin"] for network in made] == ["cluster", "basic_vlan"] * 2
    assert len({network["provider:segmentation_id"] for network in made}) == 4


def test_segments_of_each_type(site):
    network = site.network()

    def add(network_type, physical=None, number=None):
        asked = {"physical_network": physical, "segmentation_id": number}
        made = site.api.create(
            "segment", asked, network_id=network["id"], network_type=network_type
        )
        return made["physical_network"], made["segmentation_id"]

    with pytest.raises(InvalidInput, match="1450"):
        add("vxlan")
    site.api.update("network", network["id"], mtu=1450)
    assert [add("vxlan"), add("vxlan", None, 70000)] == [(None, 1), (None, 70000)]
    with pytest.raises(InvalidInput, match="1450"):
        site.api.update("network", network["id"], mtu=1500)
    assert [add("flat", "rack9"), add("vlan", "rack9", 9)] == [("rack9", None), ("rack9", 9)]
    for bad in [
        ("flat",),
        ("flat", "rack8", 1),
        ("vxlan", "rack8"),
        ("vxlan", None, 2**24),
        ("vlan", "rack8"),
        ("vlan", None, 4095),
        ("gre",),
    ]:
        with pytest.raises(InvalidInput):
            add(*bad)


def test_the_clusters_routes(site):
    api = site.api
    made = api.update("cluster", "north", hosts=["n2", "n1", "n1"])
    assert made == {"id": "north", "name": "north", "hosts": ["n1", "n2"]}
    assert api.update("cluster", "north", made) == api.get("cluster", "north") == made
    assert [each["name"] for each in api.list("cluster")] == ["east", "north", "west"]
    for fields, status in [
        ({"hosts": ["n3", "e1"]}, 409),
        ({"hosts": ["a b"]}, 400),
        ({"hosts": ["a\0"]}, 400),
        ({"hosts": "n1"}, 400),
        ({"hosts": [], "name": "south"}, 400),
        ({"hosts": [f"h{n}" for n in range(10_001)]}, 400),
        ({"host": []}, 400),
    ]:
        assert site.http("PUT", "/v2.0/clusters/north", {"cluster": fields}).status == status
    assert site.http("DELETE", "/v2.0/clusters/north/hosts/e1").error == (404, "HostNotFound")
    assert site.http("GET", "/v2.0/clusters", token=site.token("blue")).status == 403
    assert api.get("cluster", "north") == made
    api.delete("cluster", "north")
    with pytest.raises(ClusterNotFound):
        api.get("cluster", "north")


def test_a_bad_range_stops_start_up(tmp_path):
    config = "[server]\nplugins = cluster\n[cluster]\nvlan_ranges = a:1:9, a:5:20\n"
    with pytest.raises(ConfigError, match="overlaps"), Sandbox(tmp_path, config):
        pass
