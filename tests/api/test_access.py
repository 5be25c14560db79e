import pytest

from quantum.errors import HTTPUnauthorized, InvalidInput, NetworkInUse, PolicyNotAuthorized
from tests.support.waiting import wait_for

FORBIDDEN = (403, "PolicyNotAuthorized")
MISSING = "00000000-0000-4000-8000-000000000000"


@pytest.fixture(scope="module")
def red(common):
    """A project's network, subnet and port."""
    client = common.client("red")
    network = common.network("10.0.0.0/24", client=client)
    port = client.create("port", network_id=network["id"])
    return {"network": network["id"], "subnet": network["subnets"][0], "port": port["id"]}


@pytest.mark.parametrize("token", ["", "notused", "qt_\xe9"])
def test_only_discovery_needs_no_token(common, token):
    assert common.http("GET", "/", token=token).status == 200
    for method, path in [
        ("GET", "/v2.0/networks"),
        ("POST", "/v2.0/networks"),
        ("GET", "/v2.0/networks?limit=x"),
        ("GET", "/v2.0/extensions"),
        ("GET", "/v2.0/hosts/h/state"),
        ("PUT", f"/v2.0/ports/{MISSING}/tags/a"),
    ]:
        assert common.http(method, path, token=token).error == (401, "HTTPUnauthorized")


def test_a_revoked_token_stops_at_once(common):
    token = common.api.create("token", role="member", project_id="brief")
    assert common.http("GET", "/v2.0/networks", token=token["secret"]).status == 200
    assert common.api.get("token", token["id"])["secret"] is None
    common.api.delete("token", token["id"])
    assert common.http("GET", "/v2.0/networks", token=token["secret"]).status == 401


def test_a_token_expires(common):
    lasting, brief = common.token("p", expires_in=3600), common.token("p", expires_in=1)
    wait_for(lambda: common.http("GET", "/v2.0/networks", token=brief).status == 401)
    assert "expired at" in common.http("GET", "/v2.0/networks", token=brief).message
    assert common.http("GET", "/v2.0/networks", token=lasting).status == 200


def test_a_server_takes_no_other_stores_token(common, cloud):
    assert common.http("GET", "/v2.0/networks", token=cloud.admin_token).status == 401


def test_anothers_id_is_answered_just_as_a_missing_one(common, red):
    token = common.token("blue")
    own = common.network("10.0.0.0/24", project_id="blue")["id"]
    own_port = common.api.create("port", network_id=own, project_id="blue")["id"]

    def requests(ids):
        for kind, id in ids.items():
            path = f"/v2.0/{kind}s/{id}"
            yield from [("GET", path), ("PUT", path, {kind: {"name": "x"}}), ("DELETE", path)]
            yield from [
                ("GET", f"{path}/tags"),
                ("PUT", f"{path}/tags/x"),
                ("DELETE", f"{path}/tags"),
            ]
            yield "GET", f"/v2.0/{kind}s?limit=1&marker={id}"
        on_it, from_it = (
            {"network_id": ids["network"]},
            {"fixed_ips": [{"subnet_id": ids["subnet"]}]},
        )
        yield "POST", "/v2.0/subnets", {"subnet": {**on_it, "cidr": "10.1.0.0/24", "ip_version": 4}}
        yield "POST", "/v2.0/ports", {"port": on_it}
        yield "POST", "/v2.0/ports", {"ports": [{"network_id": own}, on_it]}
        yield "POST", "/v2.0/ports", {"port": {"network_id": own, **from_it}}
        yield "PUT", f"/v2.0/ports/{own_port}", {"port": from_it}

    for theirs, missing in zip(requests(red), requests(dict.fromkeys(red, MISSING)), strict=True):
        answer, reference = common.http(*theirs, token=token), common.http(*missing, token=token)
        assert answer.status == 404, theirs
        assert answer.error == reference.error
        assert len(answer.message) == len(reference.message)


def test_lists_hold_only_ones_own_and_what_is_shared(cloud):
    private = cloud.network("10.0.0.0/24", project_id="red")
    shared = cloud.network("10.1.0.0/24", name="shared", shared=True)
    cloud.network("10.2.0.0/24", name="external", **{"router:external": True})
    cloud.port(private, project_id="red")
    cloud.port(shared, project_id="red")
    blue = cloud.client("blue")
    port = blue.create("port", network_id=shared["id"])
    assert sorted(network["name"] for network in blue.list("network")) == ["external", "shared"]
    assert [subnet["cidr"] for subnet in blue.list("subnet")] == ["10.1.0.0/24"]
    assert blue.list("port") == [port]
    for kind in ("network", "subnet", "port"):
        assert blue.list(kind, project_id="red") == []


def test_a_shared_network_is_for_using_and_not_for_changing(common):
    network = common.network("10.0.0.0/24", shared=True)
    external = common.network(**{"router:external": True})
    token, on_it = common.token("blue"), {"network_id": network["id"]}
    port = common.http("POST", "/v2.0/ports", {"port": on_it}, token=token).body["port"]
    chosen = {"fixed_ips": [{"ip_address": "10.0.0.1"}]}
    for request in [
        ("PUT", f"/v2.0/networks/{network['id']}", {"network": {"name": "x"}}),
        ("PUT", f"/v2.0/networks/{network['id']}/tags/x"),
        ("DELETE", f"/v2.0/networks/{network['id']}"),
        ("DELETE", f"/v2.0/subnets/{network['subnets'][0]}"),
        ("POST", "/v2.0/subnets", {"subnet": {**on_it, "cidr": "10.1.0.0/24", "ip_version": 4}}),
        ("POST", "/v2.0/ports", {"port": on_it | chosen}),
        ("POST", "/v2.0/ports", {"port": {**on_it, "mac_address": "fa:16:3e:00:00:01"}}),
        ("PUT", f"/v2.0/ports/{port['id']}", {"port": chosen}),
        ("POST", "/v2.0/ports", {"port": {"network_id": external["id"]}}),
    ]:
        assert common.http(*request, token=token).error == FORBIDDEN, request
    same = {"port": {key: port[key] for key in ("fixed_ips", "mac_address")}}
    assert common.http("PUT", f"/v2.0/ports/{port['id']}", same, token=token).status == 200


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("network", {"shared": True}),
        ("network", {"router:external": True}),
        ("network", {"adoptable": True}),
        ("network", {"provider:segmentation_id": 9}),
        ("network", {"provider:physical_network": "physnet1"}),
        ("network", {"provider:plugin": "basic_vlan"}),
        ("port", {"binding:host_id": "host1"}),
        ("port", {"binding:profile": {"a": 1}}),
        ("port", {"device_owner": "network:dhcp"}),
        ("port", {"device_owner": " Network:router_interface"}),
    ],
)
def test_some_fields_are_the_admins(common, red, kind, fields):
    client = common.client("red")
    with pytest.raises(PolicyNotAuthorized):
        client.create(kind, fields | ({"network_id": red["network"]} if kind == "port" else {}))
    if "provider" not in str(fields):
        with pytest.raises(PolicyNotAuthorized):
            client.update(kind, red[kind], fields)


def test_a_member_may_send_the_default_of_an_admins_field(common):
    client = common.client("red")
    network = client.create("network", {"shared": False, "router:external": False})
    assert client.update("network", network["id"], shared=False, name="x")["name"] == "x"


def test_a_member_learns_nothing_of_segments_or_hosts(common, red):
    client, token = common.client("red"), common.token("red")
    seen = {*client.get("network", red["network"]), *client.get("port", red["port"])}
    assert {key for key in seen if ":" in key} == {"router:external", "binding:vnic_type"}
    assert "status_reason" not in seen
    assert client.list("port", id=red["port"], fields="binding:host_id") == [{}]
    common.host("host1")
    agent = common.api.list("agent")[0]["id"]
    assert client.list("agent") == client.list("agent", id=agent) == []
    assert common.http("GET", f"/v2.0/agents/{agent}", token=token).status == 404
    for path in [
        "ports?binding:host_id=host1",
        "ports?sort_key=binding:host_id&sort_dir=asc",
        "networks?provider:segmentation_id=100",
        f"ports/{red['port']}/vif",
        f"ports/{red['port']}/bindings",
        f"ports/{red['port']}?wait_for=ready",
        "hosts",
        "vifs",
        "tokens",
        "listeners",
        "hosts/host1/state",
    ]:
        assert common.http("GET", f"/v2.0/{path}", token=token).error == FORBIDDEN, path


def test_a_member_can_neither_act_for_another_nor_make_tokens(common):
    token = common.token("red")
    for key in ("project_id", "tenant_id"):
        assert (
            common.http("POST", "/v2.0/networks", {"network": {key: "blue"}}, token=token).status
            == 400
        )
    body = {"token": {"role": "admin", "project_id": "red"}}
    assert common.http("POST", "/v2.0/tokens", body, token=token).error == FORBIDDEN


def test_a_service_port_is_the_admins_even_in_a_members_project(common, red):
    port = common.port({"id": red["network"]}, project_id="red", device_owner="network:dhcp")
    client = common.client("red")
    with pytest.raises(PolicyNotAuthorized):
        client.update("port", port["id"], device_owner="")
    with pytest.raises(PolicyNotAuthorized):
        client.delete("port", port["id"])


def test_an_error_does_not_name_anothers_port(common):
    client = common.client("red")
    network = common.network(client=client)
    port = common.port(network, project_id="blue")
    with pytest.raises(NetworkInUse, match="another project's") as refusal:
        client.delete("network", network["id"])
    assert port["id"] not in str(refusal.value)


def test_a_reader_only_reads(common, red):
    token, path = common.token("red", "reader"), f"/v2.0/ports/{red['port']}"
    assert common.http("GET", path, token=token).status == 200
    for request in [
        ("POST", "/v2.0/networks", {"network": {}}),
        ("PUT", path, {"port": {"name": "x"}}),
        ("PUT", f"{path}/tags/x"),
        ("DELETE", path),
    ]:
        assert common.http(*request, token=token).error == FORBIDDEN


def test_an_agents_token_serves_its_own_hosts_and_nothing_else(common, red):
    for name in ("host1", "host2", "host3"):
        common.host(name)
    token = common.token(role="agent", hosts=["host1", "host2"])
    for host, status in (("host1", 200), ("host2", 200), ("host3", 403)):
        record = {"name": host, "hypervisor": "a", "switch": "b", "vif_type": "tap"}
        assert common.http("PUT", f"/v2.0/hosts/{host}", record, token=token).status == status
        assert common.http("GET", f"/v2.0/hosts/{host}/state", token=token).status == status
        assert common.http("POST", f"/v2.0/hosts/{host}/reports", {}, token=token).status == status
    for request in [
        ("GET", "/v2.0/networks"),
        ("GET", "/v2.0/agents"),
        ("POST", "/v2.0/networks", {"network": {}}),
        ("PUT", f"/v2.0/ports/{red['port']}", {"port": {"binding:host_id": "host1"}}),
    ]:
        assert common.http(*request, token=token).error == FORBIDDEN


def test_a_start_replaces_a_missing_admin_token_and_revokes_the_old(cloud):
    old = cloud.api
    (cloud.folder / "admin.token").unlink()
    cloud.restart()
    with old, pytest.raises(HTTPUnauthorized):
        old.list("network")
    assert cloud.admin_token in (cloud.folder / "clouds.yaml").read_text()
    kept = cloud.admin_token
    cloud.restart()
    assert cloud.admin_token == kept
    assert len(cloud.api.list("token")) == 1


def test_a_stranger_is_refused_whatever_the_body(common):
    for body in (b"{", b" " * 20000):
        assert common.http("POST", "/v2.0/networks", body, token="").status == 401


def test_only_an_admin_raises_an_mtu_above_the_plugins(common):
    client = common.client("red")
    with pytest.raises(InvalidInput, match="1500 or less"):
        client.create("network", mtu=1501)
    jumbo = common.network(project_id="red", mtu=9000)
    assert client.update("network", jumbo["id"], mtu=8000)["mtu"] == 8000
    with pytest.raises(InvalidInput):
        client.update("network", jumbo["id"], mtu=9000)


def test_no_small_request_buys_a_member_much_work(common):
    token, on_it = common.token("red"), {"network_id": common.network(project_id="red")["id"]}
    subnets = [{**on_it, "ip_version": 6, "cidr": f"fd00:{n}::/64"} for n in range(1, 102)]
    slaac = [{**subnet, "ipv6_address_mode": "slaac"} for subnet in subnets[:5]]
    ports = [{**on_it, "fixed_ips": [{"subnet_id": MISSING}] * 41}] * 100
    for kind, items, words in [
        ("subnets", subnets, "100 subnets"),
        ("subnets", slaac, "4 slaac"),
        ("ports", ports, "4000 fixed_ips"),
    ]:
        answer = common.http("POST", f"/v2.0/{kind}", {kind: items}, token=token)
        assert (answer.status, words in answer.message) == (400, True)
