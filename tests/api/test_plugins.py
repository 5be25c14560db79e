import pytest
from quantum_test_parts import Tunnels

from quantum.errors import ConfigError, InvalidInput, TunnelIdInUse
from quantum.testing import PluginContract, Sandbox
from tests.support.protocol import watch
from tests.support.servers import same_store


@pytest.fixture
def config():
    return "plugins = basic_vlan, Tunnels\n"


class TestAPluginWithNoPhysicalNetwork(PluginContract):
    name = "tunnels"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "plugins = basic_vlna",
            "line 2: .*No plugin named 'basic_vlna'.*Did you mean 'basic_vlan'",
        ),
        (
            "plugins = lacks_allocate",
            r"'lacks_allocate'.*lacks allocate\(self, tx, network, wanted\)",
        ),
        ("plugins = wrong_arguments", r"'wrong_arguments'.*bind\(self, tx, port, network, host\)"),
        (
            "plugins = not_a_plugin",
            "'not_a_plugin'.*subclass quantum.plugin.Plugin.*lacks allocate",
        ),
        ("plugins = wrong_settings", "'wrong_settings'.*quantum.model.Settings"),
        ("plugins = not_importable", "'not_importable'.*quantum_no_such_module"),
        ("listeners = lacks_resync", "listener 'lacks_resync'.*lacks resync"),
        ("listeners = diary", r"\[diary\] folder: this is required"),
    ],
)
def test_a_bad_part_stops_start_up_before_anything_is_written(tmp_path, line, words):
    with pytest.raises(ConfigError, match=words), Sandbox(tmp_path / "state", f"[server]\n{line}"):
        pass
    assert not (tmp_path / "state").exists()


def test_a_request_goes_to_the_plugin_that_it_names_or_implies(cloud):
    def made(fields):
        network = cloud.api.create("network", fields)
        return network["provider:plugin"], network["provider:segmentation_id"], network["mtu"]

    assert made({}) == ("basic_vlan", 100, 1500)
    assert made({"provider:network_type": "tunnel"}) == ("tunnels", 5000, 1450)
    assert made({"provider:plugin": "tunnels", "mtu": 1400}) == ("tunnels", 5001, 1400)
    with pytest.raises(TunnelIdInUse):
        made({"provider:plugin": "tunnels", "provider:segmentation_id": 5000})
    with pytest.raises(InvalidInput, match="cannot give provider:physical_network"):
        made({"provider:plugin": "tunnels", "provider:physical_network": "physnet1"})


def test_a_plugin_that_owns_networks_cannot_be_disabled(cloud):
    network = cloud.network(**{"provider:plugin": "tunnels"})
    without = cloud.config.replace(", Tunnels", "")
    with (
        pytest.raises(ConfigError, match="'tunnels' owns 1 network"),
        Sandbox(cloud.folder.with_name("other"), same_store(cloud, without)),
    ):
        pass
    cloud.api.delete("network", network["id"])
    cloud.config = without
    cloud.restart()


def test_a_segment_goes_back_to_its_plugin_once_no_host_carries_it(cloud):
    host, network = cloud.host("host1"), cloud.network(**{"provider:plugin": "tunnels"})
    port = cloud.port(network, host.name)
    segment = cloud.api.vif(port["id"]).segment
    cloud.api.delete("port", port["id"])
    cloud.api.delete("network", network["id"])
    assert segment.id not in Tunnels.released
    host.sync()
    assert Tunnels.released.count(segment.id) == 1


def test_a_plugins_route_builds_in_one_transaction(cloud):
    assert "kits" in [extension["alias"] for extension in cloud.api.list("extension")]
    member, reader = cloud.token("blue"), cloud.token("blue", "reader")
    assert cloud.http("POST", "/v2.0/kits", {"cidr": "10.0.0.0/24"}, token=reader).status == 403
    assert cloud.http("POST", "/v2.0/kits", {"cidr": "bad"}, token=member).status == 400
    assert cloud.api.list("network") == []
    answer = cloud.http("POST", "/v2.0/kits", {"cidr": "10.0.0.0/24"}, token=member)
    (network,) = cloud.api.list("network", project_id="blue")
    assert answer[:2] == (201, {"networks": [network["id"]]})
    assert (network["provider:plugin"], len(network["subnets"])) == ("tunnels", 1)


def test_a_plugins_crash_is_logged_and_undone(cloud, caplog):
    networks = [{}, {"name": "crash", "provider:plugin": "tunnels"}]
    answer = cloud.http("POST", "/v2.0/networks", {"networks": networks})
    assert answer.status == 500
    assert "secret" not in answer.message
    assert answer.headers["x-openstack-request-id"] in caplog.text
    assert "a secret of the plugin's" in caplog.text
    assert cloud.api.list("network") == []


@pytest.mark.parametrize("config", ["plugins = two_segments\n"])
def test_a_host_may_carry_several_segments_of_a_network(cloud):
    cloud.host("host1")
    network = cloud.network()
    ports = [cloud.port(network, "host1", name=name) for name in "001"]
    segments = [cloud.api.vif(port["id"]).segment for port in ports]
    assert segments[0] == segments[1] != segments[2]
    assert {each.segment for each in watch(cloud, "host1").networks} == set(segments)
    cloud.host("host1", physical_networks=())
    assert [cloud.api.vif(port["id"]).segment.segmentation_id for port in ports] == [2, 2, 2]
