"""Routers on networks that have a segment for each cluster."""

import pytest

from tests.support.routing import SINGLE, Pretender, new_floating, new_router, public, standing
from tests.support.servers import addresses

SIDES = ("east", "west")


@pytest.fixture
def config():
    return "plugins = cluster\n[cluster]\nvlan_ranges = east:1:99, west:1:99\n"


def host_in(cloud, name, *sides, **more):
    return Pretender(cloud, name, uplinks=dict.fromkeys(sides, "eth1"), **more)


def extend(cloud, network, side, cidr):
    api, place = cloud.api, {"network_id": network["id"]}
    found = api.list("segment", place, physical_network=side)
    segment = (
        found[0]
        if found
        else api.create("segment", place, network_type="vlan", physical_network=side)
    )
    api.create(
        "subnet", place, segment_id=segment["id"], cidr=cidr, ip_version=4, enable_dhcp=False
    )
    return api.get("network", network["id"])


def clustered(cloud, *cidrs, **fields):
    network = cloud.network(**fields)
    return [extend(cloud, network, *each) for each in zip(SIDES, cidrs, strict=True)][-1]


def legs(host, router):
    state = host.state
    ports = [state.ports[id] for id in state.routers[router["id"]].interfaces]
    return {
        state.networks[port.segment_id].segment.physical_network: port.fixed_ips[0].ip_address
        for port in ports
    }


def test_one_router_joins_two_clusters_on_a_host_that_reaches_both(cloud):
    east = host_in(cloud, "east1", "east", network_host=True)
    both = host_in(cloud, "middle", *SIDES, network_host=True)
    router = new_router(cloud.api, None, clustered(cloud, "10.0.1.0/24", "10.0.2.0/24"), **SINGLE)
    assert (east.router(router), legs(both, router)) == (
        None,
        {"east": "10.0.1.1", "west": "10.0.2.1"},
    )


def test_each_cluster_leaves_by_its_own_part_of_the_external_network(cloud):
    api, hosts = cloud.api, [host_in(cloud, f"{side}1", side) for side in SIDES]
    outside, web = public(cloud), clustered(cloud, "10.0.1.0/24", "10.0.2.0/24")
    router = new_router(api, outside, web)
    guests = [cloud.port(web, host.name) for host in hosts]
    assert [legs(host, router) for host in hosts] == [{"east": "10.0.1.1"}, {"west": "10.0.2.1"}]
    assert [bool(host.router(router).gateway) for host in hosts] == [True, False]

    outside = extend(cloud, outside, "west", "198.51.100.0/24")
    sources = api.get("router", router["id"])["source_addresses"]
    assert sources == ["198.51.100.254", "203.0.113.254"]
    floating = new_floating(api, outside, guests[1], subnet_id=outside["subnets"][0])
    assert (addresses(guests[1]), hosts[1].floating()) == (["10.0.2.2"], [])
    assert "does not reach the external network" in floating["status_reason"]
    api.update("floatingip", floating["id"], port_id=guests[0]["id"])
    hosts[0].says(), hosts[1].says()
    assert standing(api, "floatingip", floating) == ("ACTIVE", "")
    state, reason = standing(api, "router", router)
    assert (state, "does not reach all of its subnets" in reason) == ("ACTIVE", True)
