"""Which hosts run a router, what they are told, and what is made of their reports."""

import pytest

from tests.support.routing import (
    EDGE,
    HA,
    SINGLE,
    Pretender,
    agents_of,
    new_floating,
    new_router,
    public,
    standing,
)
from tests.support.servers import addresses


def test_a_distributed_router_follows_its_guests(cloud):
    api = cloud.api
    one, two = Pretender(cloud, "host1"), Pretender(cloud, "host2")
    outside, web, db = public(cloud), cloud.network("10.0.0.0/24"), cloud.network("10.0.1.0/24")
    router = new_router(api, outside, web, db)
    assert (router["distributed"], router["status"], one.router(router)) == (True, "DOWN", None)

    guest = cloud.port(web, "host1")
    told, ports = one.router(router), one.state.ports
    assert sorted(ports[id].fixed_ips[0].ip_address for id in told.interfaces) == [
        "10.0.0.1",
        "10.0.1.1",
    ]
    assert (ports[told.gateway].role, two.router(router)) == ("edge", None)
    assert standing(api, "router", router)[0] == "BUILD"
    floating = new_floating(api, outside, guest)
    one.says()
    assert (
        standing(api, "router", router) == standing(api, "floatingip", floating) == ("ACTIVE", "")
    )

    bindings = f"/ports/{guest['id']}/bindings"
    api.request("POST", bindings, {"binding": {"host": "host2"}}, reply=dict)
    address = floating["floating_ip_address"]
    assert two.router(router) and (one.floating(), two.floating()) == ([address], [])
    api.request("PUT", f"{bindings}/host2/activate", reply=dict)
    assert one.router(router) and (one.floating(), two.floating()) == ([], [address])
    assert standing(api, "floatingip", floating)[0] == "DOWN"
    two.says()
    assert standing(api, "floatingip", floating)[0] == "ACTIVE"
    cloud.http("DELETE", f"/v2.0{bindings}/host1")
    assert (one.state.routers, one.state.ports) == ({}, {})
    (edge,) = api.list("port", device_owner=EDGE)
    assert api.get("router", router["id"])["source_addresses"] == addresses(edge)

    api.delete("port", guest["id"])
    assert (two.state.routers, api.list("port", device_owner=EDGE)) == ({}, [])
    assert api.get("floatingip", floating["id"])["port_id"] is None


@pytest.mark.parametrize(("mode", "count"), [(SINGLE, 1), (HA, 2)])
def test_a_router_waits_for_network_hosts(cloud, mode, count):
    api, plain = cloud.api, Pretender(cloud, "host1")
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    router = new_router(api, outside, web, **mode)
    floating = new_floating(api, outside, cloud.port(web, "host1"))
    assert router["status"] == "DOWN" and "network_host" in router["status_reason"]

    hosts = [Pretender(cloud, f"net{n}", network_host=True) for n in (1, 2, 3)]
    assert list(agents_of(api, router)) == ["net1", "net2"][:count]
    assert plain.router(router) is hosts[2].router(router) is None
    for host in hosts[:count]:
        told = host.router(router)
        assert told.hosts == (("net1", "net2") if mode is HA else ())
        assert host.state.ports[told.gateway].role == "gateway"
        assert host.floating() == [floating["floating_ip_address"]]
    hosts[0].says()
    hosts[1].says("standby")
    assert (
        standing(api, "router", router) == standing(api, "floatingip", floating) == ("ACTIVE", "")
    )
    states = [agent["ha_state"] for agent in agents_of(api, router).values()]
    assert states == (["active", "standby"] if mode is HA else [None])
