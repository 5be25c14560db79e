import re

import pytest

from quantum.errors import IpAddressAlreadyAllocated, IpAddressGenerationFailure, MacAddressInUse
from tests.support.servers import addresses


def test_a_new_port_has_neutrons_shape(common):
    network = common.network("10.0.0.0/24", "10.0.1.0/24", "fd00:1::/64")
    port = common.port(network)
    assert re.fullmatch(r"fa:16:3e(:[0-9a-f]{2}){3}", port["mac_address"])
    assert port == {
        **{key: port[key] for key in ("id", "mac_address", "created_at", "updated_at")},
        "name": "",
        "description": "",
        "network_id": network["id"],
        "project_id": "admin",
        "tenant_id": "admin",
        "admin_state_up": True,
        "port_security_enabled": True,
        "security_groups": [common.api.list("security_group", project_id="admin")[0]["id"]],
        "allowed_address_pairs": [],
        "status": "DOWN",
        "status_reason": "The port is not bound to a host. Set its binding:host_id.",
        "device_id": "",
        "device_owner": "",
        "fixed_ips": [
            {"subnet_id": network["subnets"][0], "ip_address": "10.0.0.2"},
            {"subnet_id": network["subnets"][2], "ip_address": "fd00:1::1"},
        ],
        "ip_allocation": "immediate",
        "preferred_gateway": False,
        "dns_name": "",
        "dns_assignment": [
            {"ip_address": address, "hostname": name, "fqdn": f"{name}.internal."}
            for address, name in [("10.0.0.2", "host-10-0-0-2"), ("fd00:1::1", "host-fd00-1--1")]
        ],
        "extra_dhcp_opts": [],
        "dhcp_state": "never",
        "dhcp_asked_at": None,
        "dhcp_expires_at": None,
        "binding:vnic_type": "normal",
        "binding:profile": {},
        "binding:host_id": "",
        "binding:host_ready": False,
        "binding:vif_type": "unbound",
        "binding:vif_details": {},
        "tags": [],
        "revision_number": 1,
    }
    assert common.api.get("port", port["id"]) == port


def test_no_address_is_told_apart_from_no_subnet(common):
    assert common.port(common.network())["ip_allocation"] == "immediate"
    port = common.port(common.network("10.0.0.0/24"), fixed_ips=[])
    assert (port["ip_allocation"], port["fixed_ips"]) == ("none", [])


def test_a_chosen_address_is_never_picked_for_another_entry(common):
    network = common.network("10.0.0.0/24")
    wishes = [{"subnet_id": network["subnets"][0]}, {"ip_address": "10.0.0.2"}]
    assert addresses(common.port(network, fixed_ips=wishes)) == ["10.0.0.3", "10.0.0.2"]


def test_an_address_outside_the_pools_can_be_chosen_once(common):
    network = common.network("10.0.0.0/24")
    gateway = common.port(network, fixed_ips=[{"ip_address": "10.0.0.1"}])
    with pytest.raises(IpAddressAlreadyAllocated):
        common.port(network, fixed_ips=[{"ip_address": "10.0.0.1"}])
    common.api.delete("port", gateway["id"])
    assert addresses(common.port(network)) == ["10.0.0.2"]


def test_an_ipv6_address_is_one_however_it_is_spelt(common):
    network = common.network("fd00:1::/64")
    port = common.port(network, fixed_ips=[{"ip_address": "FD00:1:0:0::00A"}])
    assert addresses(port) == ["fd00:1::a"]
    assert port in common.api.list("port", fixed_ips="ip_address=fd00:1::0:A")
    with pytest.raises(IpAddressAlreadyAllocated):
        common.port(network, fixed_ips=[{"ip_address": "fd00:1::a"}])


def test_an_update_keeps_what_it_still_names(common):
    network = common.network("10.0.0.0/24")
    port, on_subnet = common.port(network), {"subnet_id": network["subnets"][0]}
    grown = common.api.update("port", port["id"], fixed_ips=[on_subnet, on_subnet])
    assert addresses(grown) == ["10.0.0.2", "10.0.0.3"]
    shrunk = common.api.update("port", port["id"], fixed_ips=grown["fixed_ips"][1:])
    assert addresses(shrunk) == ["10.0.0.3"] == addresses(common.api.get("port", port["id"]))
    common.port(network, fixed_ips=[{"ip_address": "10.0.0.2"}])


def test_a_refused_update_keeps_the_old_address(common):
    network = common.network("10.0.0.0/24")
    port, other = common.port(network), common.port(network)
    with pytest.raises(IpAddressAlreadyAllocated):
        common.api.update("port", port["id"], name="new", fixed_ips=other["fixed_ips"])
    assert common.api.get("port", port["id"]) == port


def test_a_full_subnet_spills_into_the_next_and_then_stores_nothing(common):
    network = common.network("10.0.0.0/30", "10.0.1.0/30", "fd00:1::/64")
    assert [addresses(common.port(network))[0] for _ in range(2)] == ["10.0.0.2", "10.0.1.2"]
    for fields in ({}, {"fixed_ips": [{"subnet_id": network["subnets"][0]}]}):
        with pytest.raises(IpAddressGenerationFailure):
            common.port(network, **fields)
    assert len(common.api.list("port", network_id=network["id"])) == 2


def test_a_freed_address_goes_to_the_back_of_the_queue(common):
    network = common.network("10.0.0.0/29")
    ports = [common.port(network) for _ in range(4)]
    for index in (2, 0):
        common.api.delete("port", ports[index]["id"])
    again = [addresses(common.port(network))[0] for _ in range(3)]
    assert again == ["10.0.0.6", "10.0.0.4", "10.0.0.2"]


def test_a_hundred_cycles_leak_no_address(common):
    network = common.network("10.0.0.0/29")
    common.host("silent")  # It never confirms that a port has gone.
    for _ in range(100):
        port = common.port(network, "silent")
        assert common.http("DELETE", f"/v2.0/ports/{port['id']}").status == 204
    body = {"ports": [{"network_id": network["id"]}] * 6}
    assert common.http("POST", "/v2.0/ports", body).status == 409
    assert common.http("POST", "/v2.0/ports", {"ports": body["ports"][:5]}).status == 201


def test_a_mac_is_unique_on_its_network(common):
    network = common.network()
    port = common.port(network, mac_address="FA-16-3E-AA-BB-CC")
    assert port["mac_address"] == "fa:16:3e:aa:bb:cc"
    with pytest.raises(MacAddressInUse):
        common.port(network, mac_address=port["mac_address"])
    common.port(common.network(), mac_address=port["mac_address"])
    assert (
        common.api.update("port", port["id"], mac_address=None)["mac_address"]
        != port["mac_address"]
    )
    common.port(network, mac_address=port["mac_address"])


def test_a_bulk_of_a_thousand_is_taken(common):
    network = common.network("10.0.0.0/8")
    answer = common.http("POST", "/v2.0/ports", {"ports": [{"network_id": network["id"]}] * 1000})
    assert len({addresses(port)[0] for port in answer.body["ports"]}) == 1000
    listed = common.api.list("port", network_id=network["id"])
    assert listed == sorted(answer.body["ports"], key=lambda port: port["id"])
