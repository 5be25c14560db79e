from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from quantum.config import Config
from quantum.errors import ConfigError
from quantum.model import Host
from quantum.model.hoststate import HostUpdate
from quantum_plugins.flat_dhcp import FlatDhcp
from tests.support.servers import Cloud

LEAST = "plugins = flat_dhcp\n[flat_dhcp]\nflat_interface = eth1\nfixed_range = 10.0.0.0/24\n"
WHOLE = LEAST + "public_range = 203.0.113.0/24\npublic_pool = 203.0.113.10 - 203.0.113.19\n"


@pytest.fixture
def config():
    return WHOLE


def everything(cloud):
    return {kind: cloud.api.list(kind) for kind in ("network", "subnet", "router", "port")}


def one(cloud, kind, **filters):
    (found,) = cloud.api.list(kind, **filters)
    return found


def register(cloud, name, **fields):
    host = Host(name=name, hypervisor="noop", switch="linuxbridge", vif_type="tap", **fields)
    cloud.api.request("PUT", f"/hosts/{name}", host, reply=object)


def test_servers_that_start_together_make_it_all_once(tmp_path, new_store):
    store = new_store()
    if "database" not in store:
        with Cloud(tmp_path / "first"):  # SQLite's own set-up of a new file must not be raced.
            store += f"database = sqlite:///{tmp_path}/first/quantum.db\n"
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        clouds = [Cloud(tmp_path / str(number), store + WHOLE) for number in range(3)]
        cloud, *_ = pool.map(stack.enter_context, clouds)
        guests, public = one(cloud, "network", shared=True), one(cloud, "network", name="public")
        router = one(cloud, "router", distributed=True)
        gateway = one(cloud, "port", network_id=guests["id"])
        assert (gateway["device_id"], gateway["fixed_ips"][0]["ip_address"]) == (
            router["id"],
            "10.0.0.1",
        )
        assert router["external_gateway_info"]["network_id"] == public["id"]
        assert (public["is_default"], public["shared"]) == (True, False)
        before = everything(cloud)
        cloud.restart()
        assert everything(cloud) == before


def test_guests_get_the_shared_network_on_hosts_with_no_uplinks(cloud):
    register(cloud, "linux", runs_services=True)
    register(cloud, "esx")
    network = one(cloud, "network", shared=True)
    nic = {"instance": "vm", "host": "linux", "project_id": "red"}
    cloud.http("POST", "/v2.0/vifs?timeout=0", {"vif": nic})
    port = one(cloud, "port", project_id="red")
    assert (port["network_id"], cloud.api.vif(port["id"]).bridge) == (network["id"], "br100")
    assert "no uplink to br100" in cloud.port(network, "esx")["status_reason"]
    refusal = cloud.http("POST", "/v2.0/networks", {"network": {}}, token=cloud.token("red"))
    assert refusal.error == (503, "NoNetworkAvailable")

    cloud.config = cloud.config.replace("eth1", "eth7")
    cloud.restart()
    state = cloud.api.request("GET", "/hosts/linux/state", reply=HostUpdate)
    assert [each.host_bridge.interface for each in state.networks] == ["eth7"]


def test_a_later_config_is_applied_or_stops_the_server(cloud):
    first = cloud.config
    before = everything(cloud)
    for config, complaint in [
        (first.replace("10.0.0.0/24", "10.1.0.0/24"), "fixed_range was 10.0.0.0/24"),
        (first.replace("203.0.113.", "192.0.2."), "public_range was 203.0.113.0/24"),
        (first + "bridge = br7\n", "bridge was br100"),
        (first + "public_physical_network = out\n", "public_physical_network was public"),
        (first + "public_gateway = 203.0.113.10\n", "holds the gateway"),
        (first + "public_gateway = 203.0.113.255\n", "Cannot set up"),
    ]:
        cloud.config = config
        with pytest.raises(ConfigError, match=complaint):
            cloud.restart()
    cloud.config = first
    cloud.restart()
    assert everything(cloud) == before

    cloud.config = first.replace(".19", ".99") + "public_gateway = 203.0.113.254\n"
    cloud.restart()
    subnet = one(cloud, "subnet", name="public")
    assert subnet["gateway_ip"] == "203.0.113.254"
    assert subnet["allocation_pools"] == [{"start": "203.0.113.10", "end": "203.0.113.99"}]


@pytest.mark.parametrize("config", [LEAST], ids=[""])
def test_it_takes_the_default_external_network_and_remakes_what_was_deleted(cloud):
    router = one(cloud, "router")
    assert router["external_gateway_info"] is None
    fields = {"router:external": True, "is_default": True, "provider:physical_network": "out"}
    external = cloud.network("192.0.2.0/24", **fields)
    cloud.restart()
    assert one(cloud, "router")["external_gateway_info"]["network_id"] == external["id"]

    host, network = (
        cloud.host("host1", physical_networks=["br100"]),
        one(cloud, "network", shared=True),
    )
    cloud.api.delete("port", cloud.port(network, host.name)["id"])
    path = f"/routers/{router['id']}/remove_router_interface"
    cloud.api.request("PUT", path, {"subnet_id": network["subnets"][0]}, reply=object)
    cloud.api.delete("network", network["id"])
    cloud.config = cloud.config.replace("10.0.0.0", "10.1.0.0")
    cloud.restart()
    assert cloud.api.list("network", shared=True) == []
    host.sync()
    cloud.restart()
    port = one(cloud, "port", device_id=router["id"], fixed_ips="ip_address=10.1.0.1")
    assert port["network_id"] == one(cloud, "network", shared=True)["id"]


@pytest.mark.parametrize(
    "line",
    [
        "bridge = eth1",
        "bridge = ../x",
        "bridge = sixteen-letters-",
        "public_range = 10.0.0.0/8",
        "public_range = 192.0.2.1/24",
        "public_range = fd00::/64",
        "public_pool = 192.0.2.1",
        "public_gateway = 192.0.2.1",
    ],
)
def test_a_bad_setting_is_refused_by_name(line):
    with pytest.raises(ConfigError, match=line.split()[0]):
        Config(f"[server]\n{LEAST}{line}").section("flat_dhcp", FlatDhcp.Settings)


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        ("192.0.2.1-192.0.2.9", "holds the gateway, 192.0.2.1"),
        ("192.0.2.9-192.0.2.2", "must run upwards"),
        ("192.0.2.9-192.0.2.255", "within 192.0.2.1-192.0.2.254"),
    ],
)
def test_a_public_pool_that_does_not_fit_is_refused_in_the_files_own_words(pool, words):
    text = f"[server]\n{LEAST}public_range = 192.0.2.0/24\npublic_pool = {pool}"
    with pytest.raises(ConfigError, match=f"public_pool .*{words}"):
        Config(text).section("flat_dhcp", FlatDhcp.Settings)
