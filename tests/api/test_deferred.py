"""Ports that get their address once their host is known."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from quantum.errors import (
    ApiError,
    InvalidInput,
    IpAddressGenerationFailure,
    PortTimedOut,
    SubnetInUse,
)
from tests.support.protocol import linux_host, orders, parked, report
from tests.support.servers import addresses
from tests.support.statements import statements
from tests.support.waiting import wait_for


def deferred(cloud, network, **fields):
    return cloud.port(network, ip_allocation="deferred", **fields)


def bind(cloud, port, host):
    return cloud.api.update("port", port["id"], {"binding:host_id": host})


def availability(cloud, network):
    return cloud.api.request("GET", f"/network-ip-availabilities/{network['id']}", reply=dict)[
        "network_ip_availability"
    ]


def pool(first, last):
    return [{"start": f"10.0.0.{first}", "end": f"10.0.0.{last}"}]


@pytest.fixture(scope="module")
def host(common):
    return common.host("host1")


def test_the_address_comes_with_the_host_and_stays(common, host):
    network = common.network("10.0.0.0/24", "fd00:1::/64")
    port = deferred(common, network)
    assert (port["ip_allocation"], port["fixed_ips"]) == ("deferred", [])
    assert common.api.update("port", port["id"], name="a", fixed_ips=[])["fixed_ips"] == []
    assert addresses(common.port(network)) == ["10.0.0.2", "fd00:1::1"]

    bound = bind(common, port, "host1")
    assert (bound["ip_allocation"], addresses(bound)) == ("deferred", ["10.0.0.3", "fd00:1::2"])
    assert common.api.get("port", port["id"]) == bound
    assert [a.ip_address for a in common.api.vif(port["id"]).addresses] == addresses(bound)
    for name in ("", "host1"):
        assert bind(common, port, name)["fixed_ips"] == bound["fixed_ips"]
    assert availability(common, network)["waiting_ports"] == 0


def test_every_way_of_binding_allocates(common, host):
    network = common.network("10.0.0.0/24", adoptable=True)
    ports = [deferred(common, network) for _ in range(4)]
    path = f"/v2.0/ports/{ports[0]['id']}/bindings"
    assert common.http("POST", path, {"binding": {"host": "host1"}}).status == 201
    assert bind(common, ports[1], "not-yet")["binding:vif_type"] == "binding_failed"
    stray = {"device": "tap0", "reason": "unknown", "mac_address": ports[2]["mac_address"]}
    report(common, "host1", strays=[stray])
    with ThreadPoolExecutor() as threads:
        body = {"instance": "vm", "host": "host1", "port_id": ports[3]["id"]}
        plugged = threads.submit(common.api.create, "vif", body)
        assert orders(common, "host1", "plug")[0].vif.addresses[0].ip_address == "10.0.0.5"
        wait_for(lambda: host.sync() or plugged.done(), "the plug")
    assert addresses(plugged.result()) == ["10.0.0.5"]
    ports.append(deferred(common, network, host="host1"))
    found = [common.api.get("port", port["id"]) for port in ports]
    assert [addresses(port) for port in found] == [[f"10.0.0.{n}"] for n in range(2, 7)]
    assert {port["ip_allocation"] for port in found} == {"deferred"}


def test_nothing_takes_the_room_that_was_promised(cloud):
    network = cloud.network("10.0.0.0/24", "fd00:1::/64")
    (v4, v6), api = network["subnets"], cloud.api
    api.update("subnet", v4, allocation_pools=pool(10, 12))
    ordinary, waiting = cloud.port(network), [deferred(cloud, network) for _ in range(2)]

    for fields in (
        {"ip_allocation": "deferred"},
        {},
        {"fixed_ips": [{"subnet_id": v4}]},
        {"fixed_ips": [{"ip_address": "10.0.0.12"}]},
    ):
        with pytest.raises(IpAddressGenerationFailure, match="kept for 2 port"):
            cloud.port(network, **fields)
    with pytest.raises(IpAddressGenerationFailure):
        api.update("port", ordinary["id"], fixed_ips=[{"subnet_id": v4}] * 2)
    with pytest.raises(IpAddressGenerationFailure, match="room for 1 port"):
        api.update("subnet", v4, allocation_pools=pool(10, 11))
    cloud.port(network, fixed_ips=[{"ip_address": "10.0.0.200"}, {"subnet_id": v6}])

    linux_host(cloud, "linux")
    assert addresses(bind(cloud, waiting[0], "linux"))[0] == "10.0.0.11"
    (dhcp,) = api.list("port", device_owner="network:dhcp")
    assert [fixed["subnet_id"] for fixed in dhcp["fixed_ips"]] == [v6]
    assert addresses(bind(cloud, waiting[1], "linux"))[0] == "10.0.0.12"


def test_a_floating_ip_leaves_the_promised_room(common):
    public = common.network("203.0.113.0/30", **{"router:external": True})
    port = deferred(common, public)
    for chosen in ({}, {"floating_ip_address": "203.0.113.2"}):
        body = {"floatingip": {"floating_network_id": public["id"], **chosen}}
        assert common.http("POST", "/v2.0/floatingips", body).status == 409
    common.api.delete("port", port["id"])
    common.api.create("floatingip", floating_network_id=public["id"])
    assert availability(common, public)["free_ips"] == 0
    common.api.delete("network", public["id"])
    assert common.api.list("floatingip") == []


def test_subnets_come_and_go_only_as_the_promises_allow(common):
    network = common.network("10.0.0.0/30", "10.0.1.0/30", "fd00:1::/64")
    first, second, six = network["subnets"]
    ports = [deferred(common, network) for _ in range(2)]
    for subnet_id in (first, six):
        with pytest.raises(SubnetInUse, match="promised"):
            common.api.delete("subnet", subnet_id)
    common.api.delete("port", ports[0]["id"])
    common.api.delete("subnet", first)
    with pytest.raises(SubnetInUse):
        common.api.delete("subnet", second)

    network = common.network("10.0.0.0/24")
    deferred(common, network), deferred(common, network)
    with pytest.raises(IpAddressGenerationFailure, match="room for 1 port"):
        common.api.create(
            "subnet",
            allocation_pools=[{"start": "fd00:1::5", "end": "fd00:1::5"}],
            network_id=network["id"],
            cidr="fd00:1::/64",
            ip_version=6,
        )


def test_a_self_configured_address_waits_too(common, host):
    slaac = {"ip_version": 6, "ipv6_address_mode": "slaac"}
    network = common.network("fd00:1::/64", subnet=slaac)
    port = deferred(common, network, mac_address="fa:16:3e:00:00:01")
    common.api.create("subnet", slaac, network_id=network["id"], cidr="fd00:2::/64")
    assert common.api.get("port", port["id"])["fixed_ips"] == []
    bound = bind(common, port, "host1")
    assert addresses(bound) == [f"fd00:{n}::f816:3eff:fe00:1" for n in (1, 2)]

    for fixed in bound["fixed_ips"]:
        common.api.delete("subnet", fixed["subnet_id"])
    assert common.api.get("port", port["id"])["ip_allocation"] == "immediate"
    common.api.delete("port", port["id"])
    assert availability(common, network)["waiting_ports"] == 0


def test_fixed_ips_end_the_wait_and_emptying_them_renews_it(common, host):
    network = common.network("10.0.0.0/30")
    port, on_subnet = deferred(common, network), [{"subnet_id": network["subnets"][0]}]
    assert addresses(common.api.update("port", port["id"], fixed_ips=on_subnet)) == ["10.0.0.2"]
    assert availability(common, network)["waiting_ports"] == 0
    common.api.update("port", port["id"], fixed_ips=[])
    assert availability(common, network)["waiting_ports"] == 1
    assert addresses(bind(common, port, "host1")) == ["10.0.0.2"]
    bare = common.api.update("port", port["id"], fixed_ips=[])
    assert (bare["ip_allocation"], bare["fixed_ips"]) == ("none", [])
    assert addresses(common.port(network)) == ["10.0.0.2"]


def test_ip_allocation_must_agree_with_the_rest(common):
    network = common.network("10.0.0.0/24")
    one = [{"ip_address": "10.0.0.9"}]
    for allocation, fixed_ips in [("deferred", one), ("none", one), ("immediate", [])]:
        with pytest.raises(InvalidInput, match="ip_allocation"):
            common.port(network, ip_allocation=allocation, fixed_ips=fixed_ips)
    assert common.port(network, ip_allocation="none")["fixed_ips"] == []
    assert common.port(network, ip_allocation="immediate")["fixed_ips"]
    with pytest.raises(IpAddressGenerationFailure, match="add a subnet"):
        deferred(common, common.network())


def test_a_member_can_wait_for_the_address(common, host):
    blue = common.client("blue")
    network = common.network("10.0.0.0/24", client=blue)
    port = blue.create("port", network_id=network["id"], ip_allocation="deferred")
    path, token = f"/v2.0/ports/{port['id']}?wait_for=address", common.token("blue")
    assert common.http("GET", f"{path}&timeout=0.01", token=token).body == {"port": port}
    with pytest.raises(PortTimedOut, match="has no address"):
        blue.wait_for(port["id"], "address", timeout=0)

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(common.http, "GET", f"{path}&timeout=600", token=token)
        wait_for(lambda: parked(common), "the request to wait")
        bind(common, port, "host1")
        assert addresses(answer.result().body["port"]) == ["10.0.0.2"]
    blue.wait_for(port["id"], "address", timeout=0)
    bare = common.port(network, fixed_ips=[])
    assert (
        common.http("GET", f"/v2.0/ports/{bare['id']}?wait_for=address&timeout=600").status == 200
    )


def test_the_counts_stay_exact_whatever_is_done(common, host):
    network = common.network("10.0.0.0/28")
    api, dice, (subnet_id,) = common.api, random.Random(4), network["subnets"]
    ports = []
    steps = [
        lambda: deferred(common, network),
        lambda: deferred(common, network),
        lambda: common.port(network),
        lambda: common.port(network, fixed_ips=[{"ip_address": f"10.0.0.{dice.randint(2, 14)}"}]),
        lambda: api.update("subnet", subnet_id, allocation_pools=pool(2, dice.randint(4, 14))),
        lambda: api.update("port", dice.choice(ports)["id"], fixed_ips=[]),
        lambda: api.delete("port", dice.choice(ports)["id"]),
    ]
    for _ in range(60):
        with suppress(ApiError, IndexError):
            dice.choice(steps)()
        ports = api.list("port", network_id=network["id"])
        waiting = [p for p in ports if p["ip_allocation"] == "deferred" and not p["fixed_ips"]]
        found = availability(common, network)
        size = range(2, 2 + found["total_ips"])
        used = {int(address.split(".")[3]) for port in ports for address in addresses(port)}
        assert (found["free_ips"], found["waiting_ports"]) == (len({*size} - used), len(waiting))
        assert found["free_ips"] >= len(waiting)
    assert waiting
    assert all(bind(common, port, "host1")["fixed_ips"] for port in waiting)


def of_addresses(statement):
    return any(word in statement for word in ("ports", "subnets", "networks", "free_ranges"))


def test_room_is_kept_without_counting_ports_or_addresses(common):
    network = common.network("10.0.0.0/8", "fd00:1::/64")
    with statements(of_addresses) as ordinary:
        common.port(network)
    assert sum("subnets.free" in each and "UPDATE" in each for each in ordinary) == 1
    with statements(of_addresses) as late:
        deferred(common, network)
        common.port(network)
    assert not [each for each in late if "count(" in each or "FROM addresses" in each]
