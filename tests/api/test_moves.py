"""A port's bindings, the compute role, and adoption."""

import pytest

from tests.support.protocol import report, said, watch


@pytest.fixture
def port(cloud):
    """Bound to host1, and ACTIVE there. host2 has registered too."""
    first, _ = cloud.host("host1"), cloud.host("host2")
    port = cloud.port(cloud.network("10.0.0.0/24"), "host1")
    first.sync()
    return cloud.api.get("port", port["id"]) | {"path": f"/v2.0/ports/{port['id']}"}


def bindings(cloud, port, token=None):
    found = cloud.http("GET", f"{port['path']}/bindings", token=token).body["bindings"]
    return [(binding["host"], binding["status"], binding["wired"]) for binding in found]


def bind(cloud, port, host, token=None, **fields):
    body = {"binding": {"host": host, **fields}}
    return cloud.http("POST", f"{port['path']}/bindings", body, token=token)


def test_the_target_is_wired_first_and_the_sources_late_word_changes_nothing(cloud, port):
    made = bind(cloud, port, "host2", profile={"a": 1})
    assert (made.status, made.body["binding"]["status"]) == (201, "INACTIVE")
    (source,), (target,) = watch(cloud, "host1").ports, watch(cloud, "host2").ports
    assert (source.active, target.active) == (True, False)
    assert cloud.api.vif(port["id"], host="host2").host == "host2"
    report(cloud, "host2", ports=said(target, True))
    cloud.api.wait_for(port["id"], "active", host="host2", timeout=0)
    assert cloud.api.get("port", port["id"])["revision_number"] == port["revision_number"]

    cursors = {host: watch(cloud, host).cursor for host in ("host1", "host2")}
    active = cloud.http("PUT", f"{port['path']}/bindings/host2/activate").body
    assert active["status"] == active["binding"]["status"] == "ACTIVE"
    assert [watch(cloud, *seen).ports[0].active for seen in cursors.items()] == [False, True]
    report(cloud, "host1", ports=said(source, False, "The tap has gone."))
    moved = cloud.api.get("port", port["id"])
    assert (moved["binding:host_id"], moved["status"]) == ("host2", "ACTIVE")
    assert (moved["binding:profile"], moved["fixed_ips"]) == ({"a": 1}, port["fixed_ips"])
    assert bindings(cloud, port) == [("host1", "INACTIVE", False), ("host2", "ACTIVE", True)]

    assert cloud.http("DELETE", f"{port['path']}/bindings/host1").status == 204
    assert len(watch(cloud, "host1").releases) == 1


def test_an_abandoned_move_is_listed_deleted_and_tried_again(cloud, port):
    path = f"{port['path']}/bindings"
    bind(cloud, port, "host2")
    for answer, error in [
        (bind(cloud, port, "host2"), (409, "PortBindingAlreadyExists")),
        (bind(cloud, port, "host3"), (409, "PortBindingError")),
        (bind(cloud, port, "host2", colour=1), (400, "HTTPBadRequest")),
        (cloud.http("PUT", f"{path}/host1/activate"), (409, "PortBindingAlreadyActive")),
        (cloud.http("PUT", f"{path}/host3/activate"), (404, "PortBindingNotFound")),
        (cloud.http("GET", f"{path}/host3"), (404, "PortBindingNotFound")),
        (cloud.http("DELETE", f"{path}/host3"), (404, "PortBindingNotFound")),
    ]:
        assert answer.error == error
    changed = cloud.http("PUT", f"{path}/host2", {"binding": {"profile": {"a": 1}}}).body["binding"]
    assert cloud.http("GET", f"{path}?status=INACTIVE").body == {"bindings": [changed]}
    cloud.http("DELETE", f"{path}/host2")
    assert bindings(cloud, port) == [("host1", "ACTIVE", True)]
    assert bind(cloud, port, "host2").status == 201
    cloud.api.update("port", port["id"], {"binding:host_id": "host2"})
    assert bindings(cloud, port) == [("host2", "ACTIVE", False)]


def test_every_host_of_a_port_hears_of_its_changes_and_its_end(cloud, port):
    bind(cloud, port, "host2")
    cursor = watch(cloud, "host2").cursor
    cloud.api.update("port", port["id"], admin_state_up=False)
    assert [bound.admin_state_up for bound in watch(cloud, "host2", cursor).ports] == [False]
    cloud.api.delete("port", port["id"])
    assert [len(watch(cloud, host).releases) for host in ("host1", "host2")] == [1, 1]


def test_a_first_binding_is_active_and_deleting_it_unbinds(cloud, port):
    cloud.http("DELETE", f"{port['path']}/bindings/host1")
    assert cloud.api.get("port", port["id"])["binding:vif_type"] == "unbound"
    assert bind(cloud, port, "host2").body["binding"]["status"] == "ACTIVE"


def test_evicting_the_target_ends_its_binding_alone(cloud, port):
    bind(cloud, port, "host2")
    cloud.api.delete("agent", cloud.api.list("agent", host="host2")[0]["id"])
    assert bindings(cloud, port) == [("host1", "ACTIVE", True)]


def test_a_compute_service_acts_on_its_own_hosts_alone(cloud, port):
    token = cloud.token(role="compute", hosts=["host2"])
    network = cloud.network("10.1.0.0/24", project_id="blue")
    free = f"/v2.0/ports/{cloud.port(network)['id']}"
    on_it, here = {"network_id": network["id"]}, {"binding:host_id": "host2"}

    def status(*request):
        return cloud.http(*request, token=token).status

    assert (status("GET", port["path"]), bind(cloud, port, "host2", token).status) == (404, 404)
    for request in [
        ("POST", "/v2.0/networks", {"network": {}}),
        ("DELETE", f"/v2.0/networks/{network['id']}"),
        ("POST", "/v2.0/ports", {"port": on_it}),
        ("POST", "/v2.0/ports", {"port": {**on_it, "binding:host_id": "host1"}}),
        ("POST", "/v2.0/ports", {"port": {**on_it, **here, "device_owner": "network:dhcp"}}),
        ("PUT", free, {"port": {"binding:host_id": "host1"}}),
        ("PUT", free, {"port": {"device_id": "vm"}}),
        ("PUT", free, {"port": {**here, "fixed_ips": []}}),
        ("PUT", f"{free}/tags/a"),
        ("DELETE", free),
        ("GET", "/v2.0/hosts/host2/state"),
        ("GET", "/v2.0/agents"),
        ("GET", "/v2.0/tokens"),
    ]:
        assert status(*request) == 403, request
    assert status("POST", "/v2.0/ports", {"port": {**on_it, **here, "project_id": "red"}}) == 404

    made = cloud.http("POST", "/v2.0/ports", {"port": on_it | here}, token=token).body["port"]
    assert (made["project_id"], made["binding:vif_type"]) == ("blue", "tap")
    assert status("DELETE", f"/v2.0/ports/{made['id']}") == 204
    assert status("PUT", free, {"port": {**here, "device_id": "vm"}}) == 200
    assert status("GET", f"{free}/vif") == 200
    assert status("PUT", free, {"port": {"binding:host_id": "", "device_id": ""}}) == 200


def test_a_move_needs_a_token_for_both_hosts(cloud, port):
    both = cloud.token(role="compute", hosts=["host1", "host2"])
    target = cloud.token(role="compute", hosts=["host2"])
    bind(cloud, port, "host2", both)
    assert bindings(cloud, port, target) == [("host2", "INACTIVE", False)]
    assert cloud.http("DELETE", f"{port['path']}/bindings/host1", token=target).status == 403
    activate = ("PUT", f"{port['path']}/bindings/host2/activate")
    assert [cloud.http(*activate, token=token).status for token in (target, both)] == [403, 200]


def stray(port, first="fe", **more):
    return [
        {"device": "vnet0", "mac_address": first + port["mac_address"][2:], "reason": "", **more}
    ]


def host_of(cloud, port):
    return cloud.api.get("port", port["id"])["binding:host_id"]


@pytest.mark.parametrize("first", ["fe", "fa"])
def test_a_port_is_adopted_only_once_its_network_is_opened(cloud, first):
    cloud.host("host1")
    network = cloud.network()
    port = cloud.port(network)
    report(cloud, "host1", strays=stray(port, first))
    assert host_of(cloud, port) == ""
    cloud.api.update("network", network["id"], adoptable=True)
    report(cloud, "host1")
    assert host_of(cloud, port) == "host1"


def test_adoption_takes_no_port_that_is_bound_doubtful_a_services_or_out_of_reach(cloud):
    cloud.host("host1"), cloud.host("host2"), cloud.host("island", physical_networks=())
    network = cloud.network(adoptable=True)
    bound, service = cloud.port(network, "host2"), cloud.port(network, device_owner="network:dhcp")
    twin, far = cloud.port(network), cloud.port(network)
    cloud.port(cloud.network(adoptable=True), mac_address=twin["mac_address"])
    report(cloud, "host1", strays=stray(bound) + stray(service) + stray(twin))
    report(cloud, "island", strays=stray(far))
    assert [host_of(cloud, port) for port in (bound, service, twin, far)] == ["host2", "", "", ""]


def test_a_port_follows_its_guest_only_between_one_agents_hosts(cloud, port):
    moved = stray(port, "fa", moved_from="host1")
    report(cloud, "host2", token=cloud.token(role="agent", hosts=["host2"]), strays=moved)
    assert host_of(cloud, port) == "host1"
    both = cloud.token(role="agent", hosts=["host1", "host2"])
    assert cloud.http("GET", "/v2.0/hosts", token=both).body == {
        "hosts": [{"name": "host1"}, {"name": "host2"}]
    }
    cloud.port(cloud.network(), mac_address=port["mac_address"])  # A twin elsewhere is no matter.
    report(cloud, "host2", token=both, strays=moved)
    assert host_of(cloud, port) == "host2"
    cloud.api.update("port", port["id"], {"binding:host_id": "host1"})
    report(cloud, "host2", token=both)
    assert host_of(cloud, port) == "host1"
