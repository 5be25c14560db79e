import re

import pytest

from quantum.errors import (
    DefaultExternalNetworkExists,
    InvalidInput,
    InvalidSharedSetting,
    NetworkInUse,
    NetworkMTUSubnetConflict,
    NetworkNotFound,
    PolicyNotAuthorized,
    SubnetNotFound,
)


def test_a_new_network_has_neutrons_shape(cloud):
    answer = cloud.http("POST", "/v2.0/networks", {"network": {"name": "web"}})
    network = answer.body["network"]
    assert answer.status == 201
    assert answer.headers["Content-Type"] == "application/json"
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", network["created_at"])
    assert network == {
        "id": network["id"],
        "name": "web",
        "description": "",
        "project_id": "admin",
        "tenant_id": "admin",
        "port_security_enabled": True,
        "admin_state_up": True,
        "mtu": 1500,
        "status": "ACTIVE",
        "subnets": [],
        "shared": False,
        "router:external": False,
        "is_default": False,
        "adoptable": False,
        "dns_domain": "",
        "provider:network_type": "vlan",
        "provider:physical_network": "physnet1",
        "provider:segmentation_id": 100,
        "provider:plugin": "basic_vlan",
        "tags": [],
        "created_at": network["created_at"],
        "updated_at": network["created_at"],
        "revision_number": 1,
    }
    assert cloud.api.get("network", network["id"]) == network


@pytest.mark.parametrize("name", ["'; DROP TABLE networks; --", "a\nb %s {x} <i>", "réseau 🌐"])
def test_a_name_is_kept_as_given(common, name):
    network = common.api.create("network", name=name)
    assert [n["name"] for n in common.api.list("network", name=name)] == [name]
    assert common.api.get("network", network["id"])["name"] == name


def test_values_may_come_as_text_as_the_openstack_command_sends_them(common):
    fields = {"mtu": "9000", "shared": "True", "provider:segmentation_id": "7"}
    network = common.api.create("network", fields)
    assert [network[name] for name in fields] == [9000, True, 7]


def test_revisions_count_changes_and_only_changes(common):
    network = common.network()
    assert common.api.update("network", network["id"], name="a")["revision_number"] == 2
    assert common.api.update("network", network["id"], name="a")["revision_number"] == 2
    subnet = common.api.create("subnet", network_id=network["id"], cidr="10.0.0.0/24", ip_version=4)
    after = common.api.get("network", network["id"])
    assert (after["revision_number"], after["subnets"]) == (3, [subnet["id"]])


def test_if_match_guards_updates_tags_and_deletes(common):
    path = f"/v2.0/networks/{common.network()['id']}"
    stale, current = {"If-Match": "revision_number=0"}, {"If-Match": "revision_number=1"}
    rename = {"network": {"name": "new"}}
    for request in [("PUT", path, rename), ("PUT", f"{path}/tags/a"), ("DELETE", path)]:
        assert common.http(*request, headers=stale).error == (412, "RevisionNumberConstraintFailed")
    assert common.http("PUT", path, rename, headers=current).status == 200
    assert common.http("DELETE", path, headers=current).status == 412
    assert common.http("DELETE", path, headers={"If-Match": "2"}).status == 400
    assert common.http("DELETE", path, headers={"If-Match": "revision_number=2"}).status == 204


def test_a_change_that_cannot_heed_if_match_refuses_it(common):
    paths = common.http("GET", "/v2.0/openapi.json").body["paths"]
    heedless = [
        (method.upper(), re.sub(r"{.*?}", "x", path))
        for path, methods in paths.items()
        for method in ("put", "delete")
        if method in methods and "412" not in methods[method]["responses"]
    ]
    assert ("DELETE", "/v2.0/quotas/x") in heedless
    for request in heedless:
        reply = common.http(*request, headers={"If-Match": "revision_number=1"})
        assert reply.status == 400, request
        assert "Leave out If-Match" in reply.body["NeutronError"]["message"]
    assert common.http("DELETE", "/v2.0/quotas/x", headers={"If-Match": "*"}).status == 204


def test_deleting_takes_subnets_and_service_ports_but_not_a_guests(common):
    network = common.network("10.0.0.0/24")
    common.port(network, device_owner="network:dhcp")
    guest = common.port(network)
    with pytest.raises(NetworkInUse, match=guest["id"]):
        common.api.delete("network", network["id"])
    assert len(common.api.list("port", network_id=network["id"])) == 2
    common.api.delete("port", guest["id"])
    common.api.delete("network", network["id"])
    assert common.api.list("port", network_id=network["id"]) == []
    with pytest.raises(SubnetNotFound):
        common.api.get("subnet", network["subnets"][0])
    with pytest.raises(NetworkNotFound):
        common.api.delete("network", network["id"])


def test_a_network_that_others_use_stays_shared(common):
    network = common.network(shared=True)
    port = common.port(network, project_id="blue")
    with pytest.raises(InvalidSharedSetting, match=port["id"]):
        common.api.update("network", network["id"], shared=False)
    common.api.delete("port", port["id"])
    assert not common.api.update("network", network["id"], shared=False)["shared"]


def test_one_external_network_is_the_default(cloud):
    with pytest.raises(InvalidInput, match="router:external"):
        cloud.network(is_default=True)
    first = cloud.api.create("network", {"router:external": True}, is_default=True)
    second = cloud.api.create("network", {"router:external": True})
    with pytest.raises(DefaultExternalNetworkExists, match=first["id"]):
        cloud.api.update("network", second["id"], is_default=True)
    assert cloud.api.update("network", first["id"], is_default=True) == first
    assert not cloud.api.update("network", first["id"], {"router:external": False})["is_default"]
    cloud.api.update("network", second["id"], is_default=True)
    assert [n["id"] for n in cloud.client("blue").list("network", is_default=True)] == [
        second["id"]
    ]


@pytest.mark.parametrize("owner", ["admin", "blue"])
def test_members_make_ports_on_an_external_network_only_if_it_is_shared(common, owner):
    network = common.network("10.0.0.0/24", project_id=owner, **{"router:external": True})
    blue = common.client("blue")
    with pytest.raises(PolicyNotAuthorized, match="external"):
        blue.create("port", network_id=network["id"])
    assert common.port(network, project_id="blue")["fixed_ips"]
    common.api.update("network", network["id"], shared=True)
    assert blue.create("port", network_id=network["id"])["fixed_ips"]


def test_ipv6_needs_an_mtu_of_1280(common):
    with pytest.raises(NetworkMTUSubnetConflict):
        common.network("fd00:1::/64", mtu=1279)
    network = common.network("fd00:1::/64", mtu=1280)
    with pytest.raises(NetworkMTUSubnetConflict):
        common.api.update("network", network["id"], mtu=1279)


def test_a_bulk_create_is_all_or_nothing(cloud):
    twice = [{"name": "a"}, {"provider:segmentation_id": 5}, {"provider:segmentation_id": 5}]
    assert cloud.http("POST", "/v2.0/networks", {"networks": twice}).error == (409, "VlanIdInUse")
    assert cloud.api.list("network") == []
    answer = cloud.http("POST", "/v2.0/networks", {"networks": twice[:2]})
    assert [n["provider:segmentation_id"] for n in answer.body["networks"]] == [100, 5]


def test_tags(common):
    path = f"/v2.0/networks/{common.network(tags=['x'])['id']}/tags"
    assert common.http("GET", path).body == {"tags": ["x"]}
    assert common.http("PUT", path, {"tags": ["a"]}).body == {"tags": ["a"]}
    assert common.http("POST", path, {"tags": ["a", "b"]}).body == {"tags": ["a", "b"]}
    assert common.http("PUT", f"{path}/k%3D1%2F2.json")[:2] == (201, None)
    assert common.http("GET", f"{path}/b").status == 204
    assert common.http("DELETE", f"{path}/b").status == 204
    for method in ("GET", "DELETE"):
        assert common.http(method, f"{path}/b").error == (404, "TagNotFound")
    for bad in (["a", "a"], [""], "a", [1], [str(n) for n in range(51)]):
        assert common.http("PUT", path, {"tags": bad}).status == 400
    assert common.http("GET", path.removesuffix("/tags")).body["network"]["tags"] == [
        "a",
        "k=1/2.json",
    ]
    assert common.http("DELETE", path).status == 204
    assert common.http("GET", path).body == {"tags": []}


def test_one_segment_may_be_given_as_terraform_does(common):
    def create(*segments, token=None, **more):
        body = {"network": {"segments": segments, **more}}
        return common.http("POST", "/v2.0/networks", body, token=token)

    vlan = "provider:segmentation_id"
    segment = {"provider:network_type": "vlan", "provider:physical_network": "", vlan: 77}
    assert create(segment, token=common.token("blue")).status == 403
    assert create(segment, segment).error == (400, "InvalidInput")
    assert create(segment, **{vlan: 78}).error == (400, "InvalidInput")
    assert create(segment).body["network"][vlan] == 77
    assert create(segment | {vlan: 0}).body["network"][vlan] not in (0, 77)


def test_an_mtu_too_small_for_ipv4_conflicts_with_a_subnet(common):
    for cidrs, status in (((), 400), (("10.0.0.0/24",), 409)):
        path = f"/v2.0/networks/{common.network(*cidrs)['id']}"
        assert common.http("PUT", path, {"network": {"mtu": 67}}).status == status


def test_a_type_that_no_enabled_plugin_makes_names_the_setting(common):
    reply = common.http("POST", "/v2.0/networks", {"network": {"provider:network_type": "geneve"}})
    assert (reply.status, "under [server] plugins" in reply.message) == (400, True), reply.message
