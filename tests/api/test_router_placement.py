"""Which hosts run a router, what they are told, and what is made of their reports."""

import pytest
from msgspec.structs import replace

from quantum.errors import HostUnavailable, RouterNotHostedByL3Agent
from tests.support.protocol import report
from tests.support.routing import (
    EDGE,
    HA,
    SINGLE,
    Pretender,
    agents_of,
    attach,
    detach,
    new_floating,
    new_router,
    public,
    standing,
)
from tests.support.servers import Cloud, addresses
from tests.support.statements import statements
from tests.support.waiting import wait_for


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
    assert two.router(router)
    assert (one.floating(), two.floating()) == ([address], [])
    api.request("PUT", f"{bindings}/host2/activate", reply=dict)
    assert one.router(router)
    assert (one.floating(), two.floating()) == ([], [address])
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


def test_a_router_with_no_host_is_active_only_while_it_has_nothing_to_route(common):
    api, outside = common.api, public(common)
    for mode in ({}, SINGLE, HA):
        router, (subnet_id,) = (
            new_router(api, outside, **mode),
            common.network("10.0.0.0/24")["subnets"],
        )
        assert (router["status"], "no interfaces" in router["status_reason"]) == ("ACTIVE", True)
        attach(api, router, subnet_id=subnet_id)
        assert standing(api, "router", router)[0] == "DOWN"
        detach(api, router, subnet_id=subnet_id)
        assert standing(api, "router", router)[0] == "ACTIVE"
        assert api.update("router", router["id"], admin_state_up=False)["status"] == "DOWN"


@pytest.mark.parametrize(("mode", "count"), [(SINGLE, 1), (HA, 2)])
def test_a_router_waits_for_network_hosts(cloud, mode, count):
    api, plain = cloud.api, Pretender(cloud, "host1")
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    router = new_router(api, outside, web, **mode)
    floating = new_floating(api, outside, cloud.port(web, "host1"))
    assert router["status"] == "DOWN"
    assert "network_host" in router["status_reason"]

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


def test_routers_share_a_hosts_one_external_address_and_wait_if_there_is_none(cloud):
    api, blue = cloud.api, cloud.client("blue")
    one, two = Pretender(cloud, "host1"), Pretender(cloud, "host2")
    outside = public(cloud, "203.0.113.0/29", "2001:db8::/64")
    hogs = [new_floating(api, outside) for _ in range(4)]
    networks = [cloud.network("10.0.0.0/24", client=blue) for _ in range(2)]
    routers = [new_router(blue, outside, network) for network in networks]
    guests = [cloud.port(network, host) for host in ("host1", "host2") for network in networks]
    assert {guest["binding:vif_type"] for guest in guests} == {"tap"}
    edges = sorted(addresses(port) for port in api.list("port", device_owner=EDGE))
    assert [len(each) for each in edges] == [1, 2]
    assert len({router.gateway for router in one.state.routers.values()}) == 1

    one.says(), two.says()
    seen = blue.get("router", routers[0]["id"])
    assert (seen["status"], "no address left" in seen["status_reason"]) == ("ERROR", True)
    assert seen["source_addresses"] == sorted(edges[0] + edges[1])
    assert ("host2" in str(seen), blue.list("port", device_owner=EDGE)) == (False, [])
    assert "host2" in api.get("router", seen["id"])["status_detail"]

    api.delete("floatingip", hogs[0]["id"])
    assert [standing(blue, "router", router) for router in routers] == [("ACTIVE", "")] * 2
    edge = two.state.ports[two.router(routers[0]).gateway]
    assert hogs[0]["floating_ip_address"] in [fixed.ip_address for fixed in edge.fixed_ips]
    api.delete("port", guests[2]["id"])
    assert two.router(routers[1]).gateway == edge.id
    blue.update("router", routers[1]["id"], external_gateway_info={})
    assert (two.router(routers[1]).gateway, edge.id in two.state.ports) == ("", False)


def test_an_external_subnet_can_be_replaced_under_the_hosts_addresses(cloud):
    api, host = cloud.api, Pretender(cloud, "host1")
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    router = new_router(api, outside, web)
    cloud.port(web, "host1")
    assert host.router(router).gateway
    api.delete("subnet", outside["subnets"][0])
    assert (host.router(router).gateway, api.list("port", network_id=outside["id"])) == ("", [])
    assert standing(api, "router", router)[0] == "ERROR"

    fields = {"network_id": outside["id"], "ip_version": 4, "enable_dhcp": False}
    api.create("subnet", fields, cidr="198.51.100.0/24")
    assert host.state.ports[host.router(router).gateway].fixed_ips[0].ip_address == "198.51.100.254"


@pytest.mark.parametrize("config", ["[basic_vlan]\nvlan_ranges = physnet1:1:99, out:1:9\n"])
def test_a_host_that_does_not_reach_a_network_does_what_it_can(cloud):
    api, host = cloud.api, Pretender(cloud, "host1")
    far = {"provider:physical_network": "out"}
    outside, web = public(cloud, **far), cloud.network("10.0.0.0/24")
    router = new_router(api, outside, web, cloud.network("10.0.1.0/24", **far))
    routes = [{"destination": "10.9.0.0/16", "nexthop": f"10.0.{n}.9"} for n in (0, 1)]
    api.update("router", router["id"], routes=routes)
    floating = new_floating(api, outside, cloud.port(web, "host1"))
    told = host.router(router)
    assert (len(told.interfaces), len(told.routes), told.gateway, told.floating_ips) == (
        1,
        1,
        "",
        (),
    )
    host.says()
    for kind, record, status in (("router", router, "ERROR"), ("floatingip", floating, "DOWN")):
        state, reason = standing(api, kind, record)
        assert (state, "does not reach the external network" in reason) == (status, True)

    both = {"physnet1": "eth1", "out": "eth2"}
    host.register(uplinks=both)
    assert (len(host.router(router).interfaces), len(host.floating())) == (2, 1)
    host.says()
    assert (
        standing(api, "router", router) == standing(api, "floatingip", floating) == ("ACTIVE", "")
    )
    host.register()
    assert (host.floating(), api.list("port", device_owner=EDGE)) == ([], [])

    single = new_router(api, outside, cloud.network("10.0.0.0/24"), **SINGLE)
    host.register(network_host=True)
    assert standing(api, "router", single)[0] == "ERROR"
    Pretender(cloud, "net1", network_host=True, uplinks=both)
    assert list(agents_of(api, single)) == ["net1"]


def test_a_network_host_serves_the_guests_that_no_linux_host_has(cloud):
    api, linux = cloud.api, Pretender(cloud, "host1")
    xen = Pretender(cloud, "xen1", runs_services=False)
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    router = new_router(api, outside, web)
    near, far, loose = (
        new_floating(api, outside, cloud.port(web, host)) for host in ("host1", "xen1", None)
    )
    assert "network_host" in far["status_reason"]

    keeper = Pretender(cloud, "net1", network_host=True)
    assert {*keeper.floating()} == {far["floating_ip_address"], loose["floating_ip_address"]}
    assert (linux.floating(), xen.state.routers) == ([near["floating_ip_address"]], {})
    (port_id,) = keeper.router(router).interfaces
    assert [host.state.ports[port_id].central for host in (keeper, linux)] == [True, False]

    xen.register()
    assert xen.floating() == [far["floating_ip_address"]]
    keeper.register()
    assert keeper.state.routers == {}
    api.delete("agent", xen.agent_id)
    assert list(agents_of(api, router)) == ["host1"]
    assert len(api.list("port", device_owner=EDGE)) == 1


@pytest.mark.parametrize("mode", [{}, SINGLE])
def test_beside_a_hardware_gateway_replies_are_diverted_or_clients_masqueraded(cloud, mode):
    api, host = cloud.api, Pretender(cloud, "host1")
    keeper = Pretender(cloud, "net1", network_host=True)
    outside, web = public(cloud), cloud.network("10.0.0.0/24")
    router, (subnet_id,) = new_router(api, outside, **mode), web["subnets"]
    own = api.get("port", attach(api, router, subnet_id=subnet_id, as_gateway=False)["port_id"])
    guest = cloud.port(web, "host1")

    def steering():
        found = [
            f for h in (host, keeper) for r in h.state.routers.values() for f in r.floating_ips
        ]
        port = host.state.ports.get(guest["id"])
        return [(each.diverted, each.masqueraded) for each in found], port and port.divert_to

    assert steering() == ([], "")
    floating = new_floating(api, outside, guest)
    assert steering() == ([(True, False)], own["mac_address"])
    api.update("router", router["id"], admin_state_up=False)
    assert steering() == ([(False, False)], "")
    api.update("router", router["id"], admin_state_up=True)
    api.update("port", guest["id"], {"binding:host_id": ""})
    assert steering() == ([(False, True)], None)
    api.update("port", guest["id"], {"binding:host_id": "host1"})
    assert steering() == ([(True, False)], own["mac_address"])

    elsewhere = public(cloud, "198.51.100.0/24")
    attach(api, new_router(api, elsewhere, **mode), subnet_id=subnet_id, as_gateway=False)
    second = new_floating(api, elsewhere, guest)
    assert steering() == ([(False, True)] * 2, "")
    api.delete("floatingip", second["id"])
    assert steering() == ([(True, False)], own["mac_address"])

    pool = [{"start": "10.0.0.2", "end": "10.0.0.99"}]
    api.update("subnet", subnet_id, gateway_ip=addresses(own)[0], allocation_pools=pool)
    assert steering() == ([(False, False)], "")
    api.update("floatingip", floating["id"], port_id=None)
    assert steering() == ([], "")


@pytest.mark.parametrize("config", ["agent_down_seconds = 1\n"])
def test_a_lost_network_hosts_routers_move(cloud):
    api, outside = cloud.api, public(cloud)
    webs = [cloud.network("10.0.0.0/24", subnet={"enable_dhcp": False}) for _ in range(3)]
    routers = [
        new_router(api, outside, w, **m) for w, m in zip(webs, ({}, SINGLE, HA), strict=True)
    ]
    for web in webs:
        new_floating(api, outside, cloud.port(web))

    def beat(*names):
        for name in names:
            report(cloud, name)
        return [sorted(agents_of(api, router)) for router in routers]

    hosts = {name: Pretender(cloud, name, network_host=True) for name in ("net1", "net2", "net3")}
    assert beat() == [["net1"], ["net1"], ["net1", "net2"]]
    hosts["net1"].says()
    wait_for(lambda: beat("net2") == [["net2"], ["net2"], ["net1", "net2"]], "net1's loss")
    assert (len(hosts["net2"].floating()), len(hosts["net1"].state.routers)) == (3, 1)
    assert agents_of(api, routers[2])["net1"]["ha_state"] == "unknown"
    assert {each["status"] for each in api.list("floatingip")} == {"DOWN"}
    hosts["net2"].says()
    state, reason = standing(api, "router", routers[2])
    assert (state, "stopped answering" in reason) == ("ACTIVE", True)
    assert {each["status"] for each in api.list("floatingip")} == {"ACTIVE"}

    wait_for(lambda: beat("net2", "net3")[2] == ["net2", "net3"], "a new standby")
    assert hosts["net2"].router(routers[2]).hosts == ("net2", "net3")
    assert (hosts["net1"].state.ports, len(api.list("port", device_owner=EDGE))) == ({}, 1)


def test_a_projects_routers_keep_apart_and_an_admin_moves_them(cloud):
    api, blue = cloud.api, cloud.client("blue")
    plain, one = Pretender(cloud, "host1"), Pretender(cloud, "net1", network_host=True)
    new_router(api, None, *(cloud.network(f"10.0.{n}.0/24") for n in range(3)), **SINGLE)
    two = Pretender(cloud, "net2", network_host=True)
    first, second = (new_router(blue, public(cloud), **SINGLE) for _ in range(2))
    assert [*agents_of(api, first), *agents_of(api, second)] == ["net2", "net1"]

    def put(host, router):
        path = f"/agents/{host.agent_id}/l3-routers"
        api.request("POST", path, {"router_id": router["id"]}, reply=object)
        return {each["id"] for each in api.request("GET", path, reply=dict)["routers"]}

    def take_off(host, router):
        api.request("DELETE", f"/agents/{host.agent_id}/l3-routers/{router['id']}", reply=object)

    assert put(two, second) == put(two, second) == {first["id"], second["id"]}
    assert (one.router(second), two.router(second).mode) == (None, "single")
    take_off(two, first)
    assert list(agents_of(api, first)) == ["net1"]
    with pytest.raises(RouterNotHostedByL3Agent):
        take_off(two, first)
    with pytest.raises(HostUnavailable):
        put(plain, first)
    api.update("agent", two.agent_id, admin_state_up=False)
    with pytest.raises(HostUnavailable):
        take_off(one, first)
    api.delete("agent", two.agent_id)
    assert list(agents_of(api, second)) == ["net1"]


def test_a_router_changes_its_mode_and_leaves_nothing_behind(cloud):
    api, outside, web = cloud.api, public(cloud), cloud.network("10.0.0.0/24")
    hosts = [Pretender(cloud, f"host{n}", network_host=n > 0) for n in range(3)]
    router = new_router(api, outside, web)
    floating = new_floating(api, outside, cloud.port(web, "host0"))

    def becomes(**fields):
        api.update("router", router["id"], fields)
        owners = [port["device_owner"] for port in api.list("port", network_id=outside["id"])]
        modes = [told.mode for host in hosts if (told := host.router(router))]
        return modes, sum(len(host.floating()) for host in hosts), owners.count(EDGE), len(owners)

    assert becomes(ha=True) == (["ha", "ha"], 2, 0, 2)
    hosts[1].says("standby"), hosts[2].says()
    assert becomes(ha=False) == (["single"], 1, 0, 2)
    assert list(agents_of(api, router)) == ["host2"]
    assert becomes(distributed=True) == (["distributed"] * 2, 1, 2, 3)
    assert standing(api, "floatingip", floating)[0] == "DOWN"
    assert becomes(distributed=False) == (["single"], 1, 0, 2)

    api.delete("floatingip", floating["id"])
    detach(api, router, subnet_id=web["subnets"][0])
    api.delete("router", router["id"])
    assert api.list("port", network_id=outside["id"]) == []
    assert [host.state.routers for host in hosts] == [{}] * 3


def test_only_a_routers_own_hosts_are_believed(cloud):
    api, outside, web = cloud.api, public(cloud), cloud.network("10.0.0.0/24")
    one, two, stranger = (Pretender(cloud, f"host{n}") for n in (1, 2, 3))
    router = new_router(api, outside, web)
    guests = [cloud.port(web, host) for host in ("host1", "host1", "host2")]
    floating = new_floating(api, outside, guests[0])
    claim = {"router_id": router["id"], "state": "active", "floating_ips": [floating["id"]]}
    report(cloud, stranger.name, routers=[claim, {**claim, "router_id": "\0"}])
    assert standing(api, "router", router)[0] == "BUILD"
    report(cloud, two.name, routers=[{**claim, "serial": two.router(router).serial}])
    assert standing(api, "floatingip", floating)[0] == "DOWN"

    one.says("failed", "nft:\nno such table")
    seen = api.get("router", router["id"])
    assert (seen["status"], seen["status_detail"]) == ("ERROR", "Host host1: nft: no such table")
    one.says("active", "eth2 has no carrier")
    seen = api.get("router", router["id"])
    assert (seen["status"], seen["status_detail"]) == ("ACTIVE", "Host host1: eth2 has no carrier")
    one.says()
    assert standing(api, "floatingip", floating) == ("ACTIVE", "")
    serial = one.router(router).serial
    assert api.update("floatingip", floating["id"], port_id=guests[1]["id"])["status"] == "DOWN"
    assert one.router(router).serial != serial


def test_one_more_guest_costs_the_same_and_wakes_no_other_host(tmp_path):
    def cost(host):
        with statements(lambda text: "changes" not in text) as run:
            cloud.port(web, host)
        return sum("router" in text or "floating" in text for text in run)

    with Cloud(tmp_path) as cloud:
        hosts = [Pretender(cloud, f"host{n}") for n in range(6)]
        web = cloud.network("10.0.0.0/24")
        assert (cost(None), cost("host0")) == (0, 1)
        new_router(cloud.api, public(cloud), web)
        another, first = cost("host0"), cost("host1")
        for host in hosts[2:5]:
            cloud.port(web, host.name)
        hosts[1].catch_up()
        assert (cost("host0"), cost("host5"), another) == (another, first, 4)
        assert not hosts[1].catch_up().names_anything


def test_late_news_of_a_floating_ip_is_not_believed_but_has_it_announced_again(cloud):
    api, outside, web = cloud.api, public(cloud), cloud.network("10.0.0.0/24")
    slow, quick = Pretender(cloud, "slow"), Pretender(cloud, "quick")
    router = new_router(api, outside, web)
    first, second, third = (
        cloud.port(web, **{"binding:host_id": host}) for host in ("slow", "slow", "quick")
    )
    floating = new_floating(api, outside, first)
    late = {"router_id": router["id"], "state": "active", "floating_ips": [floating["id"]]}
    late["serial"] = slow.router(router).serial
    api.update("floatingip", floating["id"], port_id=second["id"])
    report(cloud, "slow", routers=[late])
    assert standing(api, "floatingip", floating)[0] == "DOWN"

    api.update("floatingip", floating["id"], port_id=third["id"])
    quick.says()
    before = quick.router(router)
    report(cloud, "slow", surrenders=[{"floating_ip_id": id} for id in (floating["id"], "\0")])
    after = quick.router(router)
    assert before != after == replace(before, serial=after.serial)
    assert standing(api, "floatingip", floating)[0] == "ACTIVE"
