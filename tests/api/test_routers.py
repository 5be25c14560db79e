"""Routers, their interfaces, gateways and routes, as their owners see them."""

import pytest

from quantum.errors import ApiError
from tests.support.routing import (
    HA,
    SINGLE,
    Pretender,
    attach,
    detach,
    new_floating,
    new_router,
    public,
    refusal,
)
from tests.support.servers import addresses

NOTHING = "11111111-2222-3333-4444-555555555555"
SLAAC = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}


@pytest.fixture(scope="module")
def blue(common):
    return common.client("blue")


def subnet(cloud, cidr, client=None, **fields):
    return cloud.network(cidr, client=client, subnet=fields)["subnets"][0]


def test_if_match_guards_a_routers_actions(common, blue):
    id, interface = new_router(blue)["id"], {"subnet_id": subnet(common, "10.77.0.0/24", blue)}
    routes = {"router": {"routes": [{"destination": "10.78.0.0/24", "nexthop": "10.77.0.9"}]}}
    for action, body in [
        ("add_router_interface", interface),
        ("add_extraroutes", routes),
        ("remove_extraroutes", routes),
        ("remove_router_interface", interface),
    ]:
        path, before = f"/v2.0/routers/{id}/{action}", blue.get("router", id)
        stale, current = (
            {"If-Match": f"revision_number={before['revision_number'] - n}"} for n in (1, 0)
        )
        assert common.http("PUT", path, body, headers=stale).status == 412
        assert blue.get("router", id) == before
        assert common.http("PUT", path, body, headers=current).status == 200


@pytest.mark.parametrize("config", ["default_router_mode = ha\n"])
def test_a_member_chooses_the_mode_or_takes_the_default(cloud):
    def mode(**fields):
        router = cloud.client("blue").create("router", fields)
        return router["distributed"], router["ha"]

    assert mode() == mode(ha=True) == mode(distributed=False) == mode(ha=None) == (False, True)
    assert mode(distributed=True) == (True, False)
    assert mode(ha=False) == (False, False)
    with pytest.raises(ApiError, match="cannot both"):
        mode(distributed=True, ha=True)


@pytest.mark.parametrize(
    "config", ["default_router_mode = single\nmembers_choose_router_mode = false\n"]
)
def test_the_mode_can_be_left_to_admins(cloud):
    api, blue = cloud.api, cloud.client("blue")
    router = new_router(blue, public(cloud))
    id = router["id"]
    assert len(api.list("port", device_id=id, device_owner="network:router_gateway")) == 1
    for mode in ({"distributed": True}, {"distributed": False}, {"ha": True}):
        assert refusal(blue.create, "router", mode) == "PolicyNotAuthorized"
        assert refusal(blue.update, "router", id, mode) == "PolicyNotAuthorized"
        assert refusal(blue.list, "router", mode) == "PolicyNotAuthorized"

    assert api.update("router", id, ha=True)["ha"]
    for shown in (router, blue.update("router", id, admin_state_up=False), *blue.list("router")):
        assert not {"distributed", "ha"} & shown.keys()
    assert api.get("router", id)["ha"]


def test_a_routers_life(common, blue):
    outside, web = public(common), common.network("10.0.0.0/24", "fd00::/64", client=blue)
    router = new_router(blue, outside, name="r", tags=["a"], **SINGLE)
    (own,) = common.api.list("port", device_id=router["id"])
    assert own["device_owner"] == "network:router_gateway"
    info = {
        "network_id": outside["id"],
        "enable_snat": True,
        "external_fixed_ips": own["fixed_ips"],
    }
    assert (router["external_gateway_info"], router["source_addresses"]) == (info, addresses(own))
    assert blue.update("router", router["id"], external_gateway_info=info) == router
    assert [each["id"] for each in blue.list("router", tags="a", ha=False)] == [router["id"]]

    joined = [attach(blue, router, subnet_id=id) for id in web["subnets"]]
    ports = [blue.get("port", each["port_id"]) for each in joined]
    assert [addresses(port) for port in ports] == [["10.0.0.1"], ["fd00::"]]
    assert {port["id"] for port in blue.list("port", device_id=router["id"])} == {
        port["id"] for port in ports
    }
    assert refusal(blue.delete, "router", router["id"]) == "RouterInUse"
    assert refusal(blue.delete, "subnet", web["subnets"][0]) == "SubnetInUse"
    assert detach(blue, router, subnet_id=web["subnets"][0]) == joined[0]
    assert detach(blue, router, port_id=ports[1]["id"]) == joined[1]
    assert refusal(detach, blue, router, port_id=ports[1]["id"]) == "RouterInterfaceNotFound"
    assert refusal(detach, blue, router, subnet_id=NOTHING) == "RouterInterfaceNotFoundForSubnet"
    blue.delete("router", router["id"])
    assert common.api.list("port", network_id=[web["id"], outside["id"]]) == []


def test_a_port_brings_all_of_its_subnets(common, blue):
    web, router = common.network("10.0.0.0/24", "fd00::/64", client=blue), new_router(blue)
    port = blue.create("port", network_id=web["id"])
    assert attach(blue, router, port_id=port["id"])["subnet_ids"] == web["subnets"]
    assert refusal(attach, blue, new_router(blue), port_id=port["id"]) == "PortInUse"
    assert refusal(attach, blue, router, subnet_id=web["subnets"][0]) == "BadRequest"
    detach(blue, router, subnet_id=web["subnets"][0])
    assert addresses(blue.get("port", port["id"])) == addresses(port)[1:]
    blue.create("port", network_id=web["id"], fixed_ips=port["fixed_ips"][:1])
    detach(blue, router, subnet_id=web["subnets"][1])
    assert refusal(blue.get, "port", port["id"]) == "PortNotFound"


def test_what_cannot_be_attached(common):
    api, outside = common.api, public(common)
    router = new_router(api, outside, common.network("10.0.0.0/24"))
    web = common.network("10.1.0.0/24")
    for words, body in {
        "overlaps with cidr 10.0.0": {"subnet_id": subnet(common, "10.0.0.0/25")},
        "of the external network": {"subnet_id": subnet(common, "203.0.0.0/16")},
        "must have a gateway IP": {"subnet_id": subnet(common, "10.2.0.0/24", gateway_ip=None)},
        "outside 10.3.0.0/24": {"subnet_id": subnet(common, "10.3.0.0/24", gateway_ip="10.9.9.1")},
        "ipv6_ra_mode": {"subnet_id": subnet(common, "fd01::/64", ipv6_address_mode="slaac")},
        "at least one fixed IP": {"port_id": common.port(web, fixed_ips=[])["id"]},
        "already has a device": {"port_id": common.port(web, device_id="vm")["id"]},
        "Give it alone": {"port_id": NOTHING, "subnet_id": NOTHING},
        "Either subnet_id or port_id": {"subnet_id": None},
        "not a valid UUID": {"subnet_id": "web"},
        "not a known key": {"subnet": NOTHING},
        "incomplete": {},
        "could not be found": {"subnet_id": NOTHING},
    }.items():
        with pytest.raises(ApiError, match=words) as caught:
            attach(api, router, **body)
        assert caught.value.status < 500
    assert len(api.list("port", device_id=router["id"])) == 1

    clash = {"network_id": public(common, "10.0.0.0/8")["id"]}
    assert refusal(api.update, "router", router["id"], external_gateway_info=clash) == "BadRequest"
    with pytest.raises(ApiError, match=router["id"]):
        api.create("subnet", network_id=outside["id"], cidr="10.0.0.0/16", ip_version=4)


def test_gateways(common, blue):
    api, outside = common.api, public(common)

    def make(client, mode, **info):
        info = {"network_id": outside["id"], **info}
        return client.create("router", mode, external_gateway_info=info)

    def at(address):
        return {"external_fixed_ips": [{"ip_address": address}]}

    router = make(api, {**HA, "project_id": "blue"}, enable_snat=False, **at("203.0.113.9"))
    assert router["source_addresses"] == ["203.0.113.9"]
    assert refusal(make, api, HA, **at("203.0.113.9")) == "IpAddressAlreadyAllocated"
    assert refusal(make, api, HA, **at("203.0.113.1")) == "BadRequest"
    with pytest.raises(ApiError, match="Set distributed to false"):
        make(api, {}, **at("203.0.113.10"))
    assert refusal(make, blue, HA, **at("203.0.113.10")) == "PolicyNotAuthorized"
    assert refusal(make, blue, {}, enable_snat=False) == "PolicyNotAuthorized"
    assert refusal(make, blue, {}, network_id=NOTHING) == "NetworkNotFound"
    assert refusal(make, api, {}, network_id=common.network()["id"]) == "BadRequest"
    no_network = {"external_gateway_info": {"enable_snat": True}}
    assert refusal(api.create, "router", no_network) == "HTTPBadRequest"

    same = {"network_id": outside["id"]}
    assert (
        blue.update("router", router["id"], external_gateway_info=same)["revision_number"]
        == (router["revision_number"])
    )
    api.update("router", router["id"], external_gateway_info=same | at("203.0.113.10"))
    api.create("subnet", SLAAC, network_id=outside["id"], cidr="2001:db8::/64", ip_version=6)
    ipv4, ipv6 = blue.get("router", router["id"])["source_addresses"]
    assert (ipv4, ipv6[:10]) == ("203.0.113.10", "2001:db8::")

    plain = make(blue, {})
    for each in (router, plain):
        not_external = {"router:external": False}
        assert refusal(api.update, "network", outside["id"], not_external) == "ExternalNetworkInUse"
        assert refusal(api.delete, "network", outside["id"]) == "NetworkInUse"
        cleared = blue.update("router", each["id"], external_gateway_info=None)
        assert cleared["external_gateway_info"] is None
    api.delete("network", outside["id"])


def test_routes(common, blue):
    web = common.network("10.0.0.0/24", client=blue)
    router = new_router(blue, public(common), web)

    def via(nexthop, destination="10.9.0.0/16"):
        return {"destination": destination, "nexthop": nexthop}

    def edit(verb, *routes):
        path, body = f"/routers/{router['id']}/{verb}_extraroutes", {"router": {"routes": routes}}
        return blue.request("PUT", path, body, reply=dict)["router"]["routes"]

    one, two = via("10.0.0.5"), via("10.0.0.6")
    assert blue.update("router", router["id"], routes=[one])["routes"] == [one]
    assert edit("add", two, one, two) == [one, two]
    assert edit("remove", one, via("10.0.0.7")) == [two]
    for bad in ("10.0.0.1", "10.0.0.255", "10.0.1.5", "203.0.113.1", "fd00::1"):
        assert refusal(edit, "add", via(bad)) == "InvalidRoutes"
    assert refusal(edit, "add", *(via(f"10.0.0.{n}") for n in range(9, 39))) == "RoutesExhausted"
    in_use = "RouterInterfaceInUseByRoute"
    assert refusal(detach, blue, router, subnet_id=web["subnets"][0]) == in_use

    blue.update("router", router["id"], SINGLE, routes=[via("203.0.113.1")])
    assert refusal(blue.update, "router", router["id"], external_gateway_info={}) == in_use
    assert refusal(blue.update, "router", router["id"], distributed=True) == in_use
    assert blue.update("router", router["id"], routes=None)["routes"] == []


def test_the_ports_api_cannot_undo_a_router(cloud):
    api, blue = cloud.api, cloud.client("blue")
    Pretender(cloud, "host1")
    outside, web = public(cloud), cloud.network("10.0.0.0/24", client=blue)
    router = new_router(blue, outside, web)
    new_router(api, outside, **SINGLE)
    new_floating(api, outside, cloud.port(web, "host1"))
    (interface,) = blue.list("port", device_id=router["id"])
    ports = [interface, *api.list("port", network_id=outside["id"])]
    assert len({port["device_owner"] for port in ports}) == 4
    for port in ports:
        assert refusal(api.delete, "port", port["id"]) == "ServicePortInUse"
        for change in (
            {"fixed_ips": []},
            {"device_id": "vm"},
            {"device_owner": ""},
            {"binding:host_id": "host1"},
        ):
            assert refusal(api.update, "port", port["id"], change) == "ServicePortInUse"
        assert refusal(api.update, "port", port["id"], mac_address=None)
        assert api.update("port", port["id"], name="n")["fixed_ips"] == port["fixed_ips"]

    assert refusal(blue.delete, "port", interface["id"]) == "ServicePortInUse"
    blue.update("port", interface["id"], fixed_ips=[{"subnet_id": web["subnets"][0]}])
    for network in (web, outside):
        api.create("subnet", SLAAC, network_id=network["id"], cidr="fd00::/64", ip_version=6)
    counts = {p["device_owner"]: len(api.get("port", p["id"])["fixed_ips"]) for p in ports}
    assert {owner for owner, count in counts.items() if count == 1} == {
        "network:router_interface",
        "network:floatingip",
    }


def test_a_project_reaches_nothing_of_anothers(common, blue):
    red, reader = common.client("red"), common.client("blue", role="reader")
    outside, shared = public(common), common.network("10.5.0.0/24", shared=True)
    web = common.network("10.0.0.0/24", client=blue)
    theirs, own = new_router(blue, outside, web), new_router(red, outside)
    guest = blue.create("port", network_id=web["id"])
    floating = new_floating(blue, outside)
    (subnet_id,) = web["subnets"]

    assert (red.list("router"), red.list("floatingip")) == ([own], [])
    for verb in (attach, detach):
        assert refusal(verb, red, theirs, subnet_id=subnet_id) == "RouterNotFound"
        assert refusal(verb, reader, theirs, subnet_id=subnet_id) == "PolicyNotAuthorized"
    assert refusal(attach, red, own, subnet_id=subnet_id) == "SubnetNotFound"
    assert refusal(attach, red, own, port_id=guest["id"]) == "PortNotFound"
    assert refusal(new_floating, red, outside, guest) == "PortNotFound"
    assert refusal(red.update, "floatingip", floating["id"], port_id=None) == "FloatingIPNotFound"
    port = red.create("port", network_id=shared["id"])
    for body in ({"subnet_id": shared["subnets"][0]}, {"port_id": port["id"]}):
        assert refusal(attach, red, own, **body) == "PolicyNotAuthorized"
    for client, method, path, body, error in (
        (red, "PUT", "/routers/{}/add_extraroutes", {"router": {"routes": []}}, "RouterNotFound"),
        (blue, "GET", "/routers/{}/l3-agents", None, "PolicyNotAuthorized"),
        (blue, "GET", "/agents/{}/l3-routers", None, "PolicyNotAuthorized"),
        (blue, "POST", "/agents/{}/l3-routers", {"router_id": NOTHING}, "PolicyNotAuthorized"),
        (blue, "DELETE", "/agents/a/l3-routers/{}", None, "PolicyNotAuthorized"),
    ):
        assert refusal(client.request, method, path.format(theirs["id"]), body, reply=dict) == error

    red.update("port", port["id"], device_id=theirs["id"])
    assert refusal(detach, blue, theirs, port_id=port["id"]) == "RouterInterfaceNotFound"
    detach(blue, theirs, subnet_id=subnet_id)
    blue.delete("router", theirs["id"])


def test_a_shared_edge_routes_only_prefixes_that_an_admin_stands_behind(cloud):
    api, blue, red = cloud.api, cloud.client("blue"), cloud.client("red")
    host = Pretender(cloud, "net1", network_host=True)
    outside, prefix = public(cloud, "203.0.113.0/24", "2001:db8::/64"), "2001:db8:1::/64"
    squatter = new_router(red, outside, cloud.network(prefix, client=red))
    assert host.router(squatter).routed == ()
    assert f"{prefix} cannot reach outside" in squatter["status_reason"]

    router = new_router(blue, outside, cloud.network("10.0.0.0/24", client=blue))
    attach(api, router, subnet_id=subnet(cloud, prefix, blue))
    assert host.router(router).routed == (prefix,)
    no_snat = {"external_gateway_info": {"network_id": outside["id"], "enable_snat": False}}
    api.update("router", router["id"], no_snat)
    attach(blue, router, subnet_id=subnet(cloud, "192.0.2.0/24", blue))
    assert sorted(host.router(router).routed) == ["10.0.0.0/24", prefix]

    pools = [
        client.create(
            "subnetpool", prefixes=[f"2001:db8:{n}::/48"], default_prefixlen=64, shared=shared
        )
        for client, n, shared in ((api, 2, True), (red, 3, False))
    ]
    for pool in pools:
        fields = {"network_id": red.create("network")["id"], "subnetpool_id": pool["id"]}
        attach(red, squatter, subnet_id=red.create("subnet", fields, ip_version=6)["id"])
    assert host.router(squatter).routed == ("2001:db8:2::/64",)

    twins = cloud.network("10.0.0.0/16"), cloud.network("2001:db8:1::/48")
    rivals = new_router(api, outside, twins[0]), new_router(api, outside, twins[1], **SINGLE)
    for rival, change in zip(rivals, (no_snat, {"distributed": True}), strict=True):
        with pytest.raises(ApiError, match=f"overlaps a subnet of router {router['id']}"):
            api.update("router", rival["id"], change)


def test_an_interface_cannot_have_the_address_that_a_guest_would_make(common, blue):
    gateway = "fd00::f816:3eff:fe00:1"
    network = common.network("fd00::/64", client=blue, subnet={**SLAAC, "gateway_ip": gateway})
    router = new_router(blue)
    assert refusal(attach, blue, router, subnet_id=network["subnets"][0]) == "InvalidInput"
    port = blue.create("port", network_id=network["id"], mac_address="fa:16:3e:00:00:01")
    assert addresses(port) == [gateway]


def test_each_change_of_interfaces_is_a_new_revision(cloud):
    router = new_router(cloud.api, None, cloud.network("10.0.0.0/24"))
    subnet_id = cloud.network("10.0.1.0/24")["subnets"][0]
    for edit in (attach, detach):
        edit(cloud.api, router, subnet_id=subnet_id)
        router, before = cloud.api.get("router", router["id"]), router
        assert router["revision_number"] > before["revision_number"]
