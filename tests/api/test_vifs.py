"""Plugging in one call, with the agent's part played by hand."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.protocol import orders, parked, report, said, watch
from tests.support.servers import addresses
from tests.support.waiting import wait_for


class Plugger:
    """Makes requests that wait, in the background."""

    def __init__(self, cloud, pool):
        self.cloud, self._pool = cloud, pool
        self.host = cloud.host("host1")
        self.network = cloud.network("10.0.0.0/24", project_id="blue")

    def plug(self, token=None, **fields):
        named = {"network_id", "network_ids", "port_id"} & fields.keys()
        on = {} if named else {"network_id": self.network["id"]}
        vif = {"instance": "vm", "host": "host1", **on, **fields}
        return self._pool.submit(self.cloud.http, "POST", "/v2.0/vifs", {"vif": vif}, token=token)

    def unplug(self, vif, query=""):
        return self._pool.submit(self.cloud.http, "DELETE", f"/v2.0/vifs/{vif['id']}{query}")

    def plugged(self, **fields):
        request = self.plug(**fields)
        orders(self.cloud, "host1", "plug")
        self.host.sync()
        assert request.result().status == 201, request.result().body
        return request.result().body["vif"]

    def outcome(self, order, **fields):
        report(self.cloud, order.vif.host, outcomes=[{"order_id": order.id, **fields}])

    def left_behind(self):
        return self.cloud.api.list("vif") + self.cloud.api.list("port")


@pytest.fixture
def vifs(cloud):
    with ThreadPoolExecutor() as pool:
        yield Plugger(cloud, pool)


def test_a_plug_answers_once_the_guest_is_wired_and_an_unplug_once_it_is_gone(cloud, vifs):
    request = vifs.plug(hypervisor="pretend")
    (order,) = orders(cloud, "host1", "plug")
    assert (order.instance, order.vif.driver, order.vif.segment.segmentation_id) == (
        "vm",
        "pretend",
        100,
    )
    vifs.outcome(order, live=True, description="<nic/>")
    (bound,) = watch(cloud, "host1").ports
    report(cloud, "host1", ports=said(bound, False, "No tap.", ready=True))
    assert [(v["status"], v["status_reason"]) for v in cloud.api.list("vif")] == [
        ("PLUGGING", "No tap.")
    ]
    report(cloud, "host1", ports=said(bound, True))

    vif, (port,) = request.result().body["vif"], cloud.api.list("port")
    assert request.result().status == 201
    assert vif == cloud.api.get("vif", vif["id"])
    assert (vif["port_id"], vif["mac_address"]) == (port["id"], port["mac_address"])
    assert (addresses(vif), vif["device"]) == (["10.0.0.2"], order.vif.device)
    assert (vif["status"], vif["live"], vif["nic_description"]) == ("PLUGGED", True, "<nic/>")
    assert (port["project_id"], port["device_id"], port["status"]) == ("blue", "vm", "ACTIVE")

    request = vifs.unplug(vif)
    (order,) = orders(cloud, "host1", "unplug")
    assert cloud.api.get("vif", vif["id"])["status"] == "UNPLUGGING"
    vifs.outcome(order)
    assert (request.result().status, vifs.left_behind()) == (204, [])


def test_for_a_stopped_guest_it_answers_once_the_host_is_ready(cloud, vifs):
    request = vifs.plug()
    vifs.outcome(*orders(cloud, "host1", "plug"), live=False)
    assert cloud.api.list("vif", status="PLUGGING")
    report(cloud, "host1", ports=said(*watch(cloud, "host1").ports, False, "No tap.", ready=True))
    assert (request.result().status, request.result().body["vif"]["live"]) == (201, False)


def test_a_failure_gives_the_hypervisors_reason_and_leaves_nothing(cloud, vifs):
    id = str(uuid.uuid4())
    request = vifs.plug(id=id)
    vifs.outcome(*orders(cloud, "host1", "plug"), error="Domain not found: vm")
    assert request.result().error == (409, "VifPlugFailed")
    assert (request.result().message, vifs.left_behind()) == ("Domain not found: vm", [])
    assert vifs.plugged(id=id)["id"] == id


def test_a_failure_that_may_have_left_a_nic_keeps_the_vif(cloud, vifs):
    request = vifs.plug()
    vifs.outcome(*orders(cloud, "host1", "plug"), error="No answer.", uncertain=True)
    assert "No answer. VIF" in request.result().message
    assert [vif["status"] for vif in cloud.api.list("vif")] == ["UNPLUGGING"]
    vifs.host.sync()
    assert vifs.left_behind() == []


def test_after_a_time_out_the_vif_holds_its_address_until_it_is_confirmed_gone(cloud, vifs):
    request = vifs.plug(timeout=1)
    assert request.result().error == (504, "VifTimedOut")
    (vif,) = cloud.api.list("vif")
    assert vif["id"] in request.result().message
    assert (vif["status"], addresses(vif)) == ("UNPLUGGING", ["10.0.0.2"])
    assert vifs.plug(id=vif["id"]).result().error == (409, "VifExists")
    assert vifs.unplug(vif, "?timeout=0.05").result().error == (504, "VifTimedOut")
    vifs.host.sync()
    assert vifs.left_behind() == []


def test_a_late_outcome_of_a_withdrawn_order_or_from_another_host_is_ignored(cloud, vifs):
    cloud.host("host2")
    request = vifs.plug()
    (plug,) = orders(cloud, "host1", "plug")
    report(cloud, "host2", outcomes=[{"order_id": plug.id, "error": "Not mine."}])
    deleting = vifs.unplug(*cloud.api.list("vif"))
    (unplug,) = orders(cloud, "host1", "unplug")
    vifs.outcome(plug, live=True)
    assert cloud.api.list("vif", status="UNPLUGGING")
    wait_for(lambda: parked(cloud) == 2)
    vifs.outcome(unplug)
    assert (deleting.result().status, vifs.left_behind()) == (204, [])
    assert "deleted before it was plugged" in request.result().message


def test_a_retry_with_the_same_id_makes_no_second_nic_even_across_a_restart(cloud, vifs):
    id = str(uuid.uuid4())
    first = vifs.plug(id=id)
    wait_for(lambda: parked(cloud))
    cloud.restart()
    assert first.result().status == 503
    retries = [vifs.plug(id=id), vifs.plug(id=id)]
    wait_for(lambda: parked(cloud) == 2)
    vifs.host.sync()
    answers = [request.result() for request in [*retries, vifs.plug(id=id)]]
    assert [answer[:2] for answer in answers] == [(201, {"vif": cloud.api.get("vif", id)})] * 3
    assert len(cloud.api.list("port")) == 1
    assert vifs.plug(id=id, instance="other").result().error == (409, "VifExists")


def test_several_networks_are_plugged_in_order_and_all_or_nothing(cloud, vifs):
    networks = [cloud.network()["id"] for _ in range(3)]
    request = vifs.plug(network_ids=networks)
    first, second, third = orders(cloud, "host1", "plug", "plug", "plug")
    assert [order.vif.network_id for order in (first, second, third)] == networks
    vifs.outcome(first, live=True)
    vifs.outcome(second, error="No more slots.")
    orders(cloud, "host1", "unplug", "unplug")
    vifs.host.sync()
    assert (request.result().message, vifs.left_behind()) == ("No more slots.", [])

    id = str(uuid.uuid4())
    request = vifs.plug(network_ids=networks, id=id)
    orders(cloud, "host1", "plug", "plug", "plug")
    vifs.host.sync()
    assert [vif["network_id"] for vif in request.result().body["vifs"]] == networks
    assert vifs.plug(network_ids=networks, id=id).result().body == request.result().body


def test_an_existing_port_is_lent_and_given_back(cloud, vifs):
    port = cloud.port(vifs.network)
    vif = vifs.plugged(port_id=port["id"])
    assert vifs.plug(port_id=port["id"]).result().error == (409, "PortInUse")
    path = f"/v2.0/ports/{port['id']}"
    for request in [("DELETE", path), ("PUT", path, {"port": {"binding:host_id": ""}})]:
        assert cloud.http(*request).error == (409, "PortInUse")
    request = vifs.unplug(vif)
    vifs.outcome(*orders(cloud, "host1", "unplug"))
    assert request.result().status == 204
    after = cloud.api.get("port", port["id"])
    assert after == port | {key: after[key] for key in ("revision_number", "updated_at")}


def test_a_failed_unplug_says_why_and_stays_ordered(cloud, vifs):
    request = vifs.unplug(vifs.plugged())
    (order,) = orders(cloud, "host1", "unplug")
    vifs.outcome(order, error="The guest keeps it.")
    assert request.result().error == (409, "VifUnplugFailed")
    assert cloud.api.list("vif")[0]["status_reason"] == "The guest keeps it."
    assert orders(cloud, "host1", "unplug") == (order,)


def test_a_vif_follows_its_port_to_another_host(cloud, vifs):
    cloud.host("host2")
    vif = vifs.plugged()
    cloud.api.update("port", vif["port_id"], {"binding:host_id": "host2"})
    assert (cloud.api.get("vif", vif["id"])["host"], watch(cloud, "host2").orders) == ("host2", ())
    request = vifs.unplug(vif)
    vifs.outcome(*orders(cloud, "host2", "unplug"))
    assert (request.result().status, vifs.left_behind()) == (204, [])


def test_an_evicted_hosts_vifs_can_all_end(cloud, vifs):
    vif, request = vifs.plugged(), vifs.plug()
    orders(cloud, "host1", "plug")
    cloud.api.delete("agent", cloud.api.list("agent")[0]["id"])
    assert "was evicted" in request.result().message
    assert (vifs.unplug(vif).result().status, vifs.left_behind()) == (204, [])


def test_what_cannot_work_is_refused_at_once(cloud, vifs):
    cloud.host("island", physical_networks=())
    down, taken = cloud.network(admin_state_up=False), cloud.port(vifs.network, device_id="other")
    for fields, error, words in [
        ({"hypervisor": "esx"}, (400, "InvalidInput"), "is 'pretend', not 'esx'"),
        ({"host": "host11"}, (404, "HostNotFound"), "Did you mean 'host1'"),
        ({"host": "island"}, (409, "PortBindingError"), "no uplink"),
        ({"network_id": down["id"]}, (409, "VifPlugFailed"), "admin_state_up"),
        ({"port_id": taken["id"]}, (409, "PortInUse"), "another instance's"),
        ({"port_id": taken["id"], "network_id": down["id"]}, (400, "InvalidInput"), "network_id"),
    ]:
        answer = vifs.plug(**fields).result()
        assert (answer.error, words in answer.message) == (error, True), answer.message
    assert vifs.left_behind() == [taken]


@pytest.mark.parametrize("config", ["agent_down_seconds = 1\n"])
def test_a_dead_agent_is_refused_at_once(cloud, vifs):
    wait_for(lambda: cloud.api.list("agent", alive=False))
    assert vifs.plug().result().error == (409, "HostUnavailable")


def test_with_no_network_named_the_plugin_chooses(cloud, vifs):
    body = {"vif": {"instance": "vm", "host": "host1", "project_id": "blue", "timeout": 0}}
    assert cloud.http("POST", "/v2.0/vifs", body).status == 504
    assert cloud.api.list("vif")[0]["network_id"] == vifs.network["id"]
    second = cloud.network(project_id="blue")
    assert second["id"] in cloud.http("POST", "/v2.0/vifs", body).message


def test_only_an_admin_or_that_hosts_compute_service_plugs(cloud, vifs):
    others = [
        cloud.token("blue"),
        cloud.token(role="agent", hosts=["host1"]),
        cloud.token(role="compute", hosts=["host2"]),
    ]
    assert [vifs.plug(token).result().status for token in others] == [403] * 3
    own = cloud.token(role="compute", hosts=["host1"])
    path = f"/v2.0/vifs/{vifs.plugged(token=own)['id']}"
    assert [cloud.http("DELETE", path, token=token).status for token in others] == [403, 403, 404]
    assert cloud.http("GET", "/v2.0/vifs", token=others[2]).body == {"vifs": []}
    assert cloud.http("GET", path, token=own).body["vif"]["project_id"] == "blue"


def test_a_vif_moves_only_to_where_it_can_be_unplugged(cloud, vifs):
    cloud.host("host2")
    other = {"name": "esx1", "hypervisor": "esx", "switch": "a", "vif_type": "esx"}
    cloud.http("PUT", "/v2.0/hosts/esx1", other | {"uplinks": {"physnet1": "vSwitch0"}})
    vif = vifs.plugged()
    path = f"/v2.0/ports/{vif['port_id']}"
    for request in [
        ("PUT", path, {"port": {"binding:host_id": "hots2"}}),
        ("PUT", path, {"port": {"binding:host_id": "esx1"}}),
        ("POST", f"{path}/bindings", {"binding": {"host": "esx1"}}),
    ]:
        assert cloud.http(*request).error == (409, "PortInUse")
    assert cloud.http("POST", f"{path}/bindings", {"binding": {"host": "host2"}}).status == 201
    assert "Finish the move" in vifs.unplug(vif).result().message
    assert cloud.api.get("vif", vif["id"]) == vif


def test_a_failure_spares_what_an_earlier_request_plugged(cloud, vifs):
    vif = vifs.plugged()
    request = vifs.plug(id=vif["id"], network_ids=[vif["network_id"]] * 2)
    vifs.outcome(*orders(cloud, "host1", "plug"), error="No more slots.")
    assert (request.result().message, cloud.api.list("vif")) == ("No more slots.", [vif])
