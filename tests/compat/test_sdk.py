"""The stock openstacksdk, by the clouds.yaml that the server wrote."""

import openstack
import pytest
from openstack.config import OpenStackConfig

from tests.support.routing import HA, Pretender, public
from tests.support.servers import Cloud

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("state")) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def connection(cloud):
    files = OpenStackConfig(config_files=[str(cloud.folder / "clouds.yaml")], load_envvars=False)
    with openstack.connection.Connection(config=files.get_one("quantum")) as connection:
        yield connection


@pytest.fixture
def sdk(connection):
    return connection.network


def test_it_knows_its_project(connection):
    assert connection.current_project_id == "admin"
    assert connection.identity.find_project("blue").id == "blue"


def test_bulk_paging_and_revisions(sdk):
    network = sdk.create_network(name="web")
    subnet = sdk.create_subnet(network_id=network.id, ip_version=6, cidr="fd00:1::/64")
    ports = list(sdk.create_ports([{"network_id": network.id}] * 5))
    sdk.update_network(network, name="www", if_revision=sdk.get_network(network.id).revision_number)
    sdk.update_port(ports[0], name="first")
    assert sdk.find_network("www").id == network.id
    assert {p.id for p in ports} <= {p.id for p in sdk.ports(limit=2, network_id=network.id)}
    assert sdk.find_port("first").fixed_ips[0]["ip_address"] == "fd00:1::1"
    for port in ports:
        sdk.delete_port(port, ignore_missing=False)
    sdk.delete_subnet(subnet, ignore_missing=False)
    sdk.delete_network(network, ignore_missing=False)


def test_pools_segments_and_availability(sdk):
    pool = sdk.create_subnet_pool(
        name="all", prefixes=["10.8.0.0/16"], default_prefix_length=24, is_default=True
    )
    assert [each.default_prefix_length for each in sdk.subnet_pools(is_default=True)] == [24]
    network = sdk.create_network()
    east = next(sdk.segments(network_id=network.id))
    west = sdk.create_segment(network_id=network.id, network_type="vlan")
    on = {"network_id": network.id, "ip_version": 4}
    sdk.create_subnet(**on, segment_id=east.id, use_default_subnet_pool=True)
    sdk.create_subnet(**on, segment_id=west.id, subnet_pool_id=pool.id, prefix_length=28)
    assert sdk.create_port(network_id=network.id).ip_allocation == "deferred"
    found = sdk.find_network_ip_availability(network.id, ignore_missing=False)
    cidrs = [each["cidr"] for each in found.subnet_ip_availability]
    assert (found.total_ips, cidrs) == (266, ["10.8.0.0/24", "10.8.1.0/28"])


def test_security_groups(sdk):
    web = sdk.create_security_group(name="web", stateful=True)
    rule = {"security_group_id": web.id, "direction": "ingress", "protocol": "tcp"}
    list(sdk.create_security_group_rules([rule | {"remote_group_id": web.id}, rule]))
    assert len(list(sdk.security_group_rules(security_group_id=web.id, direction="ingress"))) == 2
    port = sdk.create_port(
        network_id=sdk.create_network(is_port_security_enabled=False).id,
        is_port_security_enabled=True,
        security_group_ids=[web.id],
    )
    assert [each.id for each in sdk.ports(security_group_ids=[web.id])] == [port.id]


def test_routers_and_floating_ips(cloud, sdk):
    hosts = [Pretender(cloud, f"net{n}", network_host=True) for n in (1, 2)]
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    port, (subnet_id,) = cloud.port(web), web["subnets"]
    gateway = {"network_id": outside["id"]}
    router = sdk.create_router(name="r", external_gateway_info=gateway, **HA)
    sdk.add_interface_to_router(router, subnet=subnet_id)
    sdk.set_tags(router, ["a"])
    body = {"router": {"routes": [{"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"}]}}
    sdk.add_extra_routes_to_router(router, body)
    found = sdk.find_router("r")
    assert (found.is_ha, found.tags, found.routes) == (True, ["a"], body["router"]["routes"])

    floating = sdk.create_ip(floating_network_id=outside["id"])
    sdk.update_ip(floating, port_id=port["id"])
    hosts[0].says(), hosts[1].says("standby")
    found = sdk.find_ip(floating.floating_ip_address)
    assert (found.status, found.port_details["mac_address"]) == ("ACTIVE", port["mac_address"])
    hosts.append(Pretender(cloud, "net3", network_host=True))
    sdk.add_router_to_agent(hosts[2].agent_id, router)
    states = {agent.host: agent.ha_state for agent in sdk.routers_hosting_l3_agents(router)}
    assert states == {"net1": "active", "net3": "unknown"}
    sdk.remove_router_from_agent(hosts[2].agent_id, router)
    assert [each.id for each in sdk.agent_hosted_routers(hosts[1].agent_id)] == [router.id]

    sdk.update_ip(floating, port_id=None)
    assert sdk.find_available_ip().id == floating.id
    sdk.delete_ip(floating)
    sdk.remove_extra_routes_from_router(router, body)
    sdk.remove_interface_from_router(router, subnet=subnet_id)
    sdk.delete_router(router)
    assert [*sdk.routers(), *sdk.ips()] == []
