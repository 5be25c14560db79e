from urllib.parse import urlsplit

import pytest

from tests.support.protocol import linux_host
from tests.support.routing import new_router

NETWORKS = {
    "b": {"tags": ["x", "y"], "mtu": 1400, "provider:segmentation_id": 11},
    "A": {"tags": ["x"], "mtu": 1400, "shared": True},
    "é": {"tags": ["y", "z"], "router:external": True},
    "": {"admin_state_up": False},
    "a": {"project_id": "blue"},
}


@pytest.fixture(scope="module")
def filled(common):
    made = {name: common.network("10.0.0.0/24", name=name, **f) for name, f in NETWORKS.items()}
    common.api.update("subnet", made["b"]["subnets"][0], gateway_ip=None)
    for name, address in {"p1": "10.0.0.7", "p2": "10.0.0.77", "p3": "10.0.0.8"}.items():
        common.port(made["b"], name=name, fixed_ips=[{"ip_address": address}])
    return common


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("networks?name=a", ["a"]),
        ("networks?name=a&name=%C3%A9", ["a", "é"]),
        ("networks?name=", [""]),
        ("networks?name=%25", []),
        ("networks?id=a-name", []),
        ("networks?mtu=1400&shared=True", ["A"]),
        ("networks?router:external=true", ["é"]),
        ("networks?admin_state_up=0", [""]),
        ("networks?tenant_id=blue", ["a"]),
        ("networks?status=DOWN", []),
        ("networks?provider:segmentation_id=11&provider:network_type=vlan", ["b"]),
        ("networks?tags=x,y", ["b"]),
        ("networks?tags-any=x,z", ["A", "b", "é"]),
        ("networks?not-tags=x,y", ["", "A", "a", "é"]),
        ("networks?not-tags-any=x,y", ["", "a"]),
        ("networks?changed_since=2999-01-01T00:00:00", []),
        ("networks.json?changed_since=2020-01-01T00:00:00Z&name=b", ["b"]),
        ("ports?fixed_ips=ip_address%3D10.0.0.7", ["p1"]),
        ("ports?fixed_ips=ip_address%3D10.0.0.7&fixed_ips=ip_address%3D10.0.0.8", ["p1", "p3"]),
        ("ports?fixed_ips=ip_address_substr%3D0.7", ["p1", "p2"]),
        ("ports?fixed_ips=ip_address_substr%3D%25", []),
        ("ports?fixed_ips=ip_address%3D10.0.0.7&fixed_ips=subnet_id%3Dother", []),
        ("ports?binding:host_id=&device_owner=", ["p1", "p2", "p3"]),
        ("subnets?shared=true&ip_version=4", [""]),
        ("subnets?gateway_ip=", [""]),
    ],
)
def test_filters(filled, query, expected):
    (found,) = filled.http("GET", f"/v2.0/{query}").body.values()
    assert sorted(each["name"] for each in found) == expected


def test_fields_narrow_the_answer_and_unknown_ones_are_passed_over(filled):
    body = filled.http("GET", "/v2.0/networks?name=b&fields=name&fields=mtu&fields=colour").body
    assert body == {"networks": [{"name": "b", "mtu": 1400}]}
    network_id = filled.api.list("network", name="b")[0]["id"]
    shown = filled.http("GET", f"/v2.0/networks/{network_id}.json?fields=id").body
    assert shown == {"network": {"id": network_id}}


def test_both_databases_sort_alike(filled):
    found = filled.api.list("network", sort_key=["mtu", "name"], sort_dir=["asc", "desc"])
    assert [network["name"] for network in found] == ["b", "A", "é", "a", ""]


@pytest.mark.parametrize("limit", [1, 2, 5])
@pytest.mark.parametrize(
    ("kind", "order"),
    [
        ("networks", ""),
        ("networks", "&sort_key=name&sort_dir=desc"),
        ("networks", "&sort_key=shared&sort_dir=desc&sort_key=mtu&sort_dir=asc"),
        ("subnets", "&sort_key=gateway_ip&sort_dir=asc"),
    ],
)
def test_links_walk_every_page_both_ways(filled, kind, order, limit):
    def walk(path, rel):
        pages = []
        for _ in range(10):
            body = filled.http("GET", path).body
            pages.append(body[kind])
            links = {link["rel"]: urlsplit(link["href"]) for link in body[f"{kind}_links"]}
            if rel not in links:
                return pages
            path = f"{links[rel].path}?{links[rel].query}"
        pytest.fail("the links never end")

    start = f"/v2.0/{kind}?fields=id{order}"
    everything = filled.http("GET", start).body
    assert list(everything) == [kind]
    forward = walk(f"{start}&limit={limit}", "next")
    backward = walk(f"{start}&limit={limit}&page_reverse=True", "previous")
    assert len(forward[0]) == limit
    assert [each for page in forward for each in page] == everything[kind]
    assert [each for page in reversed(backward) for each in page] == everything[kind]


def test_a_short_list_takes_fields_and_refuses_what_it_would_not_apply(cloud):
    linux_host(cloud, "host1")
    network, (agent,) = cloud.network("10.0.0.0/24"), cloud.api.list("agent")
    router, port = new_router(cloud.api, None, network), cloud.port(network, "host1")
    cloud.api.update("quota", "blue", port=5)
    for path, field in {
        f"routers/{router['id']}/l3-agents": "router_state",
        f"agents/{agent['id']}/l3-routers": "name",
        f"networks/{network['id']}/dhcp-agents": "host",
        f"agents/{agent['id']}/dhcp-networks": "name",
        f"ports/{port['id']}/bindings": "host",
        "service-providers": "name",
        "quotas": "port",
        "extensions": "alias",
    }.items():
        (found,) = cloud.http("GET", f"/v2.0/{path}?fields={field}&fields=colour").body.values()
        assert {tuple(each) for each in found} == {(field,)}, path
        for query in ("colour=red", "limit=1"):
            assert cloud.http("GET", f"/v2.0/{path}?{query}").error == (400, "HTTPBadRequest"), path
