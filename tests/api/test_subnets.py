import pytest

from quantum.errors import (
    GatewayConflictWithAllocationPools,
    GatewayIpInUse,
    InvalidInput,
    IpAddressAlreadyAllocated,
    PortNotFound,
    SubnetInUse,
)
from tests.support.servers import addresses


def make(cloud, cidr, **fields):
    version = 6 if ":" in cidr else 4
    network_id = cloud.network()["id"]
    return cloud.api.create("subnet", fields, network_id=network_id, cidr=cidr, ip_version=version)


def pools(subnet):
    return [f"{pool['start']}-{pool['end']}" for pool in subnet["allocation_pools"]]


@pytest.mark.parametrize(
    ("cidr", "fields", "gateway", "expected"),
    [
        ("10.0.0.0/24", {}, "10.0.0.1", ["10.0.0.2-10.0.0.254"]),
        ("10.0.0.0/24", {"gateway_ip": None}, None, ["10.0.0.1-10.0.0.254"]),
        ("10.0.0.0/24", {"gateway_ip": "10.9.9.1"}, "10.9.9.1", ["10.0.0.1-10.0.0.254"]),
        (
            "10.0.0.0/24",
            {"gateway_ip": "10.0.0.50"},
            "10.0.0.50",
            ["10.0.0.1-10.0.0.49", "10.0.0.51-10.0.0.254"],
        ),
        ("10.1.5.9/20", {}, "10.1.0.1", ["10.1.0.2-10.1.15.254"]),
        ("10.0.0.0/31", {"enable_dhcp": False}, None, ["10.0.0.0-10.0.0.1"]),
        ("FD00:1:0::/120", {}, "fd00:1::", ["fd00:1::1-fd00:1::ff"]),
        ("fd00:1::/120", {"gateway_ip": "fe80::1"}, "fe80::1", ["fd00:1::1-fd00:1::ff"]),
    ],
)
def test_defaults_follow_neutron(common, cidr, fields, gateway, expected):
    subnet = make(common, cidr, **fields)
    assert (subnet["gateway_ip"], pools(subnet)) == (gateway, expected)
    assert common.api.get("subnet", subnet["id"]) == subnet


def test_host_bits_are_dropped(common):
    subnet = make(common, "10.1.5.9/20")
    assert subnet["cidr"] == "10.1.0.0/20"
    assert subnet in common.api.list("subnet", cidr="10.1.0.0/20")
    below = {"network_id": subnet["network_id"], "ip_version": 4, "cidr": "10.1.0.0/24"}
    with pytest.raises(InvalidInput, match="overlaps"):
        common.api.create("subnet", below)


def test_routes_and_name_servers_keep_their_order_and_can_be_cleared(common):
    routes = [
        {"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"},
        {"destination": "0.0.0.0/0", "nexthop": "10.0.0.8"},
    ]
    subnet = make(common, "10.0.0.0/24", host_routes=routes, dns_nameservers=["9.9.9.9", "1.1.1.1"])
    stored = common.api.get("subnet", subnet["id"])
    assert (stored["host_routes"], stored["dns_nameservers"]) == (routes, ["9.9.9.9", "1.1.1.1"])
    cleared = common.api.update("subnet", subnet["id"], host_routes=None, dns_nameservers=[])
    assert (cleared["host_routes"], cleared["dns_nameservers"]) == ([], [])


def test_an_update_cannot_put_the_gateway_in_a_pool(common):
    subnet = make(common, "10.0.0.0/24")
    everything = [{"start": "10.0.0.1", "end": "10.0.0.254"}]
    for change in ({"gateway_ip": "10.0.0.50"}, {"allocation_pools": everything}):
        with pytest.raises(GatewayConflictWithAllocationPools):
            common.api.update("subnet", subnet["id"], change)
    assert common.api.get("subnet", subnet["id"]) == subnet
    common.api.update("subnet", subnet["id"], gateway_ip=None, allocation_pools=everything)


def test_new_pools_take_effect_and_spare_what_is_allocated(common):
    network = common.network("10.0.0.0/24")
    first, second = common.port(network), common.port(network)
    moved = [{"start": "10.0.0.3", "end": "10.0.0.4"}]
    common.api.update("subnet", network["subnets"][0], allocation_pools=moved)
    assert addresses(common.port(network)) == ["10.0.0.4"]
    common.api.delete("port", first["id"])  # Its address is in no pool now.
    assert common.http("POST", "/v2.0/ports", {"port": {"network_id": network["id"]}}).status == 409
    common.api.delete("port", second["id"])
    assert addresses(common.port(network)) == ["10.0.0.3"]


def test_only_a_guests_port_blocks_deletion(common):
    network = common.network("10.0.0.0/24")
    service, guest = common.port(network, device_owner="network:dhcp"), common.port(network)
    refused = common.http("DELETE", f"/v2.0/subnets/{network['subnets'][0]}")
    assert (refused.error, guest["id"] in refused.message) == ((409, "SubnetInUse"), True)
    common.api.update("port", guest["id"], fixed_ips=[])
    common.api.delete("subnet", network["subnets"][0])
    assert common.api.get("network", network["id"])["subnets"] == []
    with pytest.raises(PortNotFound):
        common.api.get("port", service["id"])


def test_slaac_addresses_come_and_go_with_their_subnet(common):
    network = common.network("10.0.0.0/24")
    port = common.port(network, mac_address="fa:16:3e:01:02:03")
    bare = common.port(network, fixed_ips=[])
    slaac = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac", "ip_version": 6}
    subnet = common.api.create("subnet", slaac, network_id=network["id"], cidr="fd00:1::/64")
    assert addresses(common.api.get("port", port["id"])) == [
        "10.0.0.2",
        "fd00:1::f816:3eff:fe01:203",
    ]
    assert addresses(common.api.get("port", bare["id"])) == []
    changed = common.api.update("port", port["id"], mac_address="fa:16:3e:01:02:04")
    assert addresses(changed) == ["10.0.0.2", "fd00:1::f816:3eff:fe01:204"]
    common.api.delete("subnet", subnet["id"])
    assert addresses(common.api.get("port", port["id"])) == ["10.0.0.2"]


def test_the_gateway_moves_neither_from_a_router_nor_onto_another_port(common):
    subnet = make(common, "10.0.0.0/24", allocation_pools=[])
    network = {"id": subnet["network_id"]}
    common.port(network, fixed_ips=[{"ip_address": "10.0.0.9"}])
    with pytest.raises(IpAddressAlreadyAllocated):
        common.api.update("subnet", subnet["id"], gateway_ip="10.0.0.9")
    common.api.update("subnet", subnet["id"], gateway_ip="10.0.0.8")
    router = common.api.create("router")
    path = f"/v2.0/routers/{router['id']}/add_router_interface"
    assert common.http("PUT", path, {"subnet_id": subnet["id"]}).status == 200
    for gateway in ("10.0.0.7", None):
        with pytest.raises(GatewayIpInUse):
            common.api.update("subnet", subnet["id"], gateway_ip=gateway)


def test_a_routers_interface_holds_even_a_self_configured_subnet(common):
    subnet = make(common, "fd00:1::/64", ipv6_ra_mode="slaac", gateway_ip="fd00:1::1")
    router = common.api.create("router")
    path = f"/v2.0/routers/{router['id']}/add_router_interface"
    port_id = common.http("PUT", path, {"subnet_id": subnet["id"]}).body["port_id"]
    more = {"cidr": "fd00:2::/64", "ip_version": 6, "ipv6_address_mode": "slaac"}
    common.api.create("subnet", more, network_id=subnet["network_id"])
    assert addresses(common.api.get("port", port_id)) == ["fd00:1::1"]
    with pytest.raises(SubnetInUse, match=router["id"]):
        common.api.delete("subnet", subnet["id"])


@pytest.mark.parametrize("cidr", ["0.1.0.0/24", "0.0.0.0/1", "::/64"])
def test_reserved_ranges_cannot_be_subnets(common, cidr):
    with pytest.raises(InvalidInput, match="reserved"):
        make(common, cidr, enable_dhcp=False)
