from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from quantum.config import Config
from quantum.errors import (
    ConfigError,
    FlatNetworkInUse,
    InvalidInput,
    NoNetworkAvailable,
    TunnelIdInUse,
)
from quantum.testing import PluginContract
from quantum_plugins.flat import Flat
from quantum_plugins.vxlan import Vxlan
from tests.support.protocol import linux_host, watch

TYPE, PHYSICAL = "provider:network_type", "provider:physical_network"
ID = "provider:segmentation_id"


class TestVxlan(PluginContract):
    name = "vxlan"

    @pytest.fixture
    def database(self, postgres):
        return postgres.new_database()


class TestFlat(PluginContract):
    name = "flat"
    physical_networks = ("public",)
    network_fields = {TYPE: "flat"}  # noqa: RUF012

    @pytest.fixture
    def database(self, postgres):
        return postgres.new_database()

    def test_racing_requests_get_their_own_segments(self, sandbox):
        def create(_):
            with suppress(FlatNetworkInUse):
                return sandbox.api.create("network", self.network_fields)

        with ThreadPoolExecutor(8) as pool:
            made = list(filter(None, pool.map(create, range(8))))
        assert len(made) == len(sandbox.api.list("network")) == 1


@pytest.fixture
def config():
    return (
        "plugins = vxlan, flat\n[vxlan]\nvni_ranges = 70000:70000, 5:5\n"
        "[flat]\nphysical_networks = public, storage\n"
    )


def test_vxlan_ids_come_from_the_ranges_and_the_mtu_leaves_room_for_the_tunnel(cloud):
    member = cloud.client("red")
    with pytest.raises(InvalidInput, match="1450 or less"):
        cloud.network(client=member, mtu=1451)
    made = [cloud.network(), cloud.network(), cloud.network(**{ID: 2**24 - 1})]
    assert [(n[TYPE], n[PHYSICAL], n[ID], n["mtu"]) for n in made] == [
        ("vxlan", None, vni, 1450) for vni in (70000, 5, 2**24 - 1)
    ]
    with pytest.raises(InvalidInput, match="1450 or less"):
        cloud.api.update("network", made[0]["id"], mtu=1451)
    for fields, error, words in [
        ({ID: 6, "mtu": 1451}, InvalidInput, "1450 or less"),
        ({}, NoNetworkAvailable, "vni_ranges"),
        ({ID: 5}, TunnelIdInUse, "5"),
        ({ID: 0}, InvalidInput, "out of range"),
        ({ID: 2**24}, InvalidInput, "out of range"),
        ({PHYSICAL: "public"}, InvalidInput, "physical_network"),
    ]:
        with pytest.raises(error, match=words):
            cloud.network(**fields)


def test_a_host_needs_a_tunnel_address_and_its_peers_hear_of_a_new_one(cloud):
    network = cloud.network()
    for address, words in [("", "no end for tunnels"), ("2001:db8::1", "run over IPv4")]:
        linux_host(cloud, "odd", tunnel_address=address)
        port = cloud.port(network, "odd")
        assert port["binding:vif_type"] == "binding_failed"
        assert words in port["status_reason"]
        cloud.api.delete("port", port["id"])
    for name, address in [("one", "192.0.2.1"), ("two", "192.0.2.2")]:
        linux_host(cloud, name, uplinks={}, tunnel_address=address)
        port = cloud.port(network, name)
    state = watch(cloud, "one")
    assert sorted(peer.tunnels for peer in state.peers) == [("192.0.2.1",), ("192.0.2.2",)]
    linux_host(cloud, "two", uplinks={}, tunnel_address="192.0.2.9")
    told = {peer.id: peer.tunnels for peer in watch(cloud, "one", state.cursor).peers}
    assert told.get(port["id"]) == ("192.0.2.9",)


def test_a_flat_network_takes_a_physical_network_that_an_admin_names(cloud):
    fields = {TYPE: "flat", PHYSICAL: "public"}
    network = cloud.network("203.0.113.0/24", **fields, **{"router:external": True})
    assert (network["provider:plugin"], network[ID], network["mtu"]) == ("flat", None, 1500)
    assert cloud.api.get("subnet", network["subnets"][0])["enable_dhcp"]
    for more, error, words in [
        ({}, FlatNetworkInUse, "public"),
        ({PHYSICAL: "physnet1"}, InvalidInput, "public, storage"),
        ({PHYSICAL: None}, InvalidInput, "required"),
        ({PHYSICAL: "storage", ID: 5}, InvalidInput, "prohibited"),
    ]:
        with pytest.raises(error, match=words):
            cloud.network(**fields | more)
    linux_host(cloud, "one", uplinks={"public": "br0"}, bridges={"public": "br0"})
    assert cloud.api.vif(cloud.port(network, "one")["id"]).bridge == "br0"

    cloud.config = cloud.config.replace("vxlan, flat", "flat, vxlan")
    cloud.restart()
    with pytest.raises(NoNetworkAvailable, match="have an admin"):
        cloud.network(client=cloud.client("red"))


@pytest.mark.parametrize(
    ("plugin", "line", "words"),
    [
        (Vxlan, "vni_ranges =", "empty"),
        (Vxlan, "vni_ranges = 1-9", "like 1000:1999"),
        (Vxlan, "vni_ranges = 9:1", "lower id first"),
        (Vxlan, "vni_ranges = 0:1", "within 1 to"),
        (Vxlan, "vni_ranges = 1:16777216", "within 1 to"),
        (Vxlan, "vni_ranges = 9:20, 1:9", "1:9 overlaps 9:20"),
        (Vxlan, "ip_version = 5", "4 or 6"),
        (Vxlan, "underlay_mtu = 100", "from 576"),
        (Flat, "physical_networks =", "list of names"),
        (Flat, "physical_networks = public storage", "list of names"),
        (Flat, "physical_networks = public:br0", "list of names"),
        (Flat, "physical_networks = *", "list of names"),
        (Flat, "mtu = 1", "from 68"),
    ],
)
def test_a_bad_setting_is_named(plugin, line, words):
    with pytest.raises(ConfigError, match=words):
        Config(f"[it]\n{line}\n").section("it", plugin.Settings)
