import pytest

from quantum.errors import InvalidInput, NoNetworkAvailable, VlanIdInUse
from quantum.testing import PluginContract

VLAN, PHYSICAL = "provider:segmentation_id", "provider:physical_network"


@pytest.fixture
def config():
    return "[basic_vlan]\nvlan_ranges = physnet1:100:102\n"


def reconfigure(cloud, ranges):
    cloud.config = cloud.config.replace("physnet1:100:102", ranges)
    cloud.restart()


class TestBasicVlan(PluginContract):
    name = "basic_vlan"

    @pytest.fixture
    def database(self, postgres):
        return postgres.new_database()


def test_ids_go_in_order_across_a_restart_until_none_is_left(cloud):
    assert [cloud.network(**{VLAN: 101})[VLAN], cloud.network()[VLAN]] == [101, 100]
    cloud.restart()
    assert cloud.network()[VLAN] == 102
    refused = cloud.http("POST", "/v2.0/networks", {"network": {}})
    assert (refused.error, "vlan_ranges" in refused.message) == ((503, "NoNetworkAvailable"), True)


def test_a_range_edit_strands_nothing(cloud):
    old = cloud.network()
    reconfigure(cloud, "physnet1:200:200")
    assert cloud.api.get("network", old["id"])[VLAN] == 100
    assert cloud.network()[VLAN] == 200
    cloud.api.delete("network", old["id"])
    with pytest.raises(NoNetworkAvailable):
        cloud.network()


def test_each_physical_network_has_ids_of_its_own(cloud):
    reconfigure(cloud, "a:5:5, a:9:9, b:5:5, manual")
    made = [cloud.network() for _ in range(3)]
    assert [(n[PHYSICAL], n[VLAN]) for n in made] == [("a", 5), ("a", 9), ("b", 5)]
    assert cloud.network(**{PHYSICAL: "manual", VLAN: 5})[VLAN] == 5
    with pytest.raises(NoNetworkAvailable):
        cloud.network(**{PHYSICAL: "manual"})
    with pytest.raises(InvalidInput, match="a, b, manual"):
        cloud.network(**{VLAN: 7})


def carried_and_deleted(cloud, *hosts):
    network = cloud.network()
    for port in [cloud.port(network, host.name) for host in hosts]:
        cloud.api.delete("port", port["id"])
    cloud.api.delete("network", network["id"])


def test_an_id_waits_for_every_host_that_carried_it(cloud):
    first, second, bystander = (cloud.host(name) for name in ("host1", "host2", "host3"))
    carried_and_deleted(cloud, first, second)
    first.sync()
    bystander.sync()
    cloud.restart()
    assert cloud.network()[VLAN] == 101
    with pytest.raises(VlanIdInUse, match=r"confirmed its removal: host2\. .*evict"):
        cloud.network(**{VLAN: 100})
    second.sync()
    assert cloud.network()[VLAN] == 100


def test_an_id_that_no_host_carries_is_free_at_once(cloud):
    host, network = cloud.host("host1"), cloud.network()
    cloud.api.delete("port", cloud.port(network, host.name)["id"])
    host.sync()
    cloud.api.delete("network", network["id"])
    assert cloud.network()[VLAN] == 100


def test_evicting_a_host_frees_what_waited_on_it(cloud):
    carried_and_deleted(cloud, cloud.host("host1"))
    cloud.api.delete("agent", cloud.api.list("agent")[0]["id"])
    assert cloud.network()[VLAN] == 100


def test_freed_ids_are_found_wherever_they_are(cloud):
    reconfigure(cloud, "physnet1:1:40")
    made = cloud.http("POST", "/v2.0/networks", {"networks": [{}] * 40}).body["networks"]
    for vlan in (40, 17, 1, 18, 29):
        cloud.api.delete("network", made[vlan - 1]["id"])
    assert [cloud.network()[VLAN] for _ in range(5)] == [1, 17, 18, 29, 40]
