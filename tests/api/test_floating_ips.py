"""Floating IPs, as their owners see them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.errors import ApiError, Unreachable
from tests.support.routing import attach, detach, new_floating, new_router, public, refusal
from tests.support.servers import ServerProcess, addresses
from tests.support.waiting import wait_for


def target(floating):
    return floating["port_id"], floating["fixed_ip_address"], floating["router_id"]


def test_it_moves_between_ports_and_routers_and_outlives_them(common):
    blue, outside = common.client("blue"), public(common)
    webs = [common.network("10.0.0.0/24", "fd00::/64", client=blue) for _ in range(2)]
    routers = [new_router(blue, outside, web) for web in webs]
    one, two = (blue.create("port", network_id=web["id"], name="vm") for web in webs)
    floating = new_floating(blue, outside, one, tags=["a"])
    id = floating["id"]
    assert target(floating) == (one["id"], "10.0.0.2", routers[0]["id"])
    assert floating["port_details"].items() <= one.items()
    assert blue.list("floatingip", port_id=one["id"], tags="a") == [floating]
    (holder,) = common.api.list("port", device_id=id)
    assert addresses(holder) == [floating["floating_ip_address"]]

    assert refusal(new_floating, blue, outside, one) == "FloatingIPPortAlreadyAssociated"
    assert refusal(detach, blue, routers[0], subnet_id=webs[0]["subnets"][0]) == (
        "RouterInterfaceInUseByFloatingIP"
    )
    assert refusal(blue.update, "router", routers[0]["id"], external_gateway_info={}) == (
        "RouterExternalGatewayInUseByFloatingIp"
    )
    assert target(blue.update("floatingip", id, description="d")) == target(floating)
    moved = blue.update("floatingip", id, port_id=two["id"])
    assert target(moved) == (two["id"], "10.0.0.2", routers[1]["id"])
    blue.delete("port", two["id"])
    freed = blue.get("floatingip", id)
    assert (target(freed), freed["port_details"], freed["status"]) == ((None,) * 3, None, "DOWN")
    for disassociation in ({"port_id": None}, {}):
        blue.update("floatingip", id, port_id=one["id"])
        assert target(blue.update("floatingip", id, disassociation)) == (None,) * 3


def test_each_of_a_ports_addresses_can_have_one(common):
    api, outside, web = common.api, public(common), common.network("10.0.0.0/24")
    new_router(api, outside, web)
    wishes = [{"ip_address": f"10.0.0.{n}"} for n in (5, 6, 7)]
    port = common.port(web, fixed_ips=wishes)
    with pytest.raises(ApiError, match="multiple fixed IPv4"):
        new_floating(api, outside, port)
    made = [new_floating(api, outside, port, fixed_ip_address=f"10.0.0.{n}") for n in (5, 6)]
    api.update("floatingip", made[0]["id"], fixed_ip_address="10.0.0.7")

    def fixed():
        return [api.get("floatingip", each["id"])["fixed_ip_address"] for each in made]

    api.update("port", port["id"], fixed_ips=wishes[1:])
    assert fixed() == ["10.0.0.7", "10.0.0.6"]
    api.update("port", port["id"], fixed_ips=wishes[:2])
    assert fixed() == [None, "10.0.0.6"]
    api.update("floatingip", made[0]["id"], port_id=port["id"], fixed_ip_address="10.0.0.5")
    api.update("port", port["id"], device_owner="network:floatingip")
    api.delete("port", port["id"])
    assert fixed() == [None, None]


def test_a_member_uses_an_admins_router_on_a_shared_network(common):
    blue, outside = common.client("blue"), public(common)
    web = common.network("10.0.0.0/24", shared=True)
    attach(
        common.api, new_router(common.api, outside), subnet_id=web["subnets"][0], as_gateway=False
    )
    gateway = new_router(common.api, outside, web)
    floating = new_floating(blue, outside, blue.create("port", network_id=web["id"]))
    assert floating["router_id"] == gateway["id"]


def test_what_is_refused_leaks_no_address(common):
    api, blue, outside = common.api, common.client("blue"), public(common, "203.0.113.0/29")
    web, cut_off = common.network("10.0.0.0/24", "fd00::/64"), common.network("10.0.0.0/24")
    router, port = new_router(api, outside, web), common.port(web)
    interface = api.list("port", device_id=router["id"])[0]
    chosen = new_floating(api, outside, floating_ip_address="203.0.113.4")
    for error, client, network, guest, fields in (
        ("BadRequest", api, web, None, {}),
        ("BadRequest", api, public(common, "2001:db8::/64"), None, {}),
        ("NetworkNotFound", blue, web, None, {}),
        ("ExternalGatewayForFloatingIPNotFound", api, outside, common.port(cut_off), {}),
        ("BadRequest", api, outside, interface, {}),
        ("BadRequest", api, outside, common.port(web, fixed_ips=[]), {}),
        ("BadRequest", api, outside, port, {"fixed_ip_address": addresses(port)[1]}),
        ("BadRequest", api, outside, None, {"fixed_ip_address": addresses(port)[0]}),
        ("BadRequest", api, outside, None, {"subnet_id": web["subnets"][0]}),
        ("BadRequest", api, outside, None, {"floating_ip_address": "203.0.113.1"}),
        ("BadRequest", api, outside, None, {"floating_ip_address": "2001:db8::5"}),
        ("InvalidIpForNetwork", api, outside, None, {"floating_ip_address": "192.0.2.1"}),
        ("IpAddressAlreadyAllocated", api, outside, None, {"floating_ip_address": "203.0.113.4"}),
        ("PolicyNotAuthorized", blue, outside, None, {"floating_ip_address": "203.0.113.5"}),
    ):
        assert refusal(new_floating, client, network, guest, **fields) == error, fields
    api.delete("floatingip", chosen["id"])

    for _ in range(100):
        api.delete("floatingip", new_floating(api, outside, port)["id"])
    assert len({new_floating(blue, outside)["floating_ip_address"] for _ in range(5)}) == 5
    assert refusal(new_floating, blue, outside) == "IpAddressGenerationFailure"


def test_they_go_with_their_network_once_no_router_uses_it(common):
    api, outside, web = common.api, public(common), common.network("10.0.0.0/24")
    router = new_router(api, outside, web)
    floating = new_floating(api, outside, common.port(web))
    assert refusal(api.delete, "network", outside["id"]) == "NetworkInUse"
    api.update("floatingip", floating["id"], port_id=None)
    api.update("router", router["id"], external_gateway_info={})
    assert refusal(api.delete, "subnet", outside["subnets"][0]) == "SubnetInUse"
    not_external = {"router:external": False}
    assert refusal(api.update, "network", outside["id"], not_external) == "ExternalNetworkInUse"
    api.delete("network", outside["id"])
    assert refusal(api.get, "floatingip", floating["id"]) == "FloatingIPNotFound"


def test_a_server_that_is_killed_while_making_them_leaves_none_half_made(tmp_path, new_store):
    config, made = new_store(), []

    def keep_making():
        for _ in range(500):
            made.append(new_floating(server.api, outside)["id"])

    with ServerProcess(tmp_path, config) as server, ThreadPoolExecutor(4) as pool:
        outside = server.api.create("network", {"router:external": True})
        server.api.create("subnet", network_id=outside["id"], cidr="198.18.0.0/20", ip_version=4)
        makers = [pool.submit(keep_making) for _ in range(4)]
        wait_for(lambda: len(made) > 8, "some floating IPs")
        server.kill()
        assert all(isinstance(maker.exception(), Unreachable) for maker in makers)
    with ServerProcess(tmp_path, config) as server:
        ids = {each["id"] for each in server.api.list("floatingip")}
        assert set(made) <= ids == {port["device_id"] for port in server.api.list("port")}
        following = new_floating(server.api, outside)["floating_ip_address"]
        assert following == f"198.18.0.{len(ids) + 2}"
