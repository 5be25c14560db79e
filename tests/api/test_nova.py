"""The events that Nova is sent, and the calls that it makes."""

import uuid

import pytest

from quantum.config import Config
from quantum.errors import ConfigError
from quantum_plugins.nova import Nova
from tests.support.nova_api import NovaApi, settings
from tests.support.protocol import linux_host, report, said, watch
from tests.support.servers import Cloud, addresses
from tests.support.waiting import wait_for


def section(url, **changes):
    return "[nova]\n" + "".join(f"{k} = {v}\n" for k, v in (settings(url) | changes).items())


@pytest.fixture(scope="module")
def nova():
    with NovaApi() as nova:
        yield nova


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, nova):
    config = f"[server]\nlisteners = nova\n{section(nova.url)}"
    with Cloud(tmp_path_factory.mktemp("nova"), config) as cloud:
        for host in ("host1", "host2"):
            linux_host(cloud, host, vif_type="ovs", bridge="br-int")
        catch_up(cloud)
        yield cloud


@pytest.fixture(scope="module")
def network(cloud):
    return cloud.network("10.0.0.0/24", project_id="blue")


def catch_up(cloud):
    done = {"id": "nova", "behind": 0, "resyncing": False, "error": ""}
    wait_for(lambda: cloud.api.get("listener", "nova") == done, "the listener")


def boot(cloud, network, **changes):
    """As Nova does: the user makes the port, and the service binds it."""
    instance = {"device_id": changes.pop("device_id", None) or str(uuid.uuid4())}
    first = {"network_id": network["id"], "admin_state_up": True, "tenant_id": "blue", **instance}
    port = cloud.client("blue").create("port", first)
    then = {
        "device_owner": "compute:nova",
        "binding:host_id": "host1",
        "dns_name": "vm",
        **instance,
    }
    return cloud.api.update("port", port["id"], then | changes)


def wire(cloud, port, wired=True, host="host1", **more):
    (bound,) = (each for each in watch(cloud, host).ports if each.id == port["id"])
    report(cloud, host, ports=said(bound, wired, **more))


def test_nova_hears_of_each_step_in_a_ports_life_once(cloud, nova, network):
    port = boot(cloud, network)
    outside = cloud.network("203.0.113.0/24", **{"router:external": True})
    router = cloud.api.create("router", external_gateway_info={"network_id": outside["id"]})
    path = f"/v2.0/routers/{router['id']}/add_router_interface"
    assert cloud.http("PUT", path, {"subnet_id": network["subnets"][0]}).status == 200

    def told():
        catch_up(cloud)
        names, nova.events = nova.about(port), [e for e in nova.events if e["tag"] != port["id"]]
        return names

    assert told() == []
    wire(cloud, port)
    cloud.api.update("port", port["id"], name="eth0")
    assert told() == ["plugged"]
    cloud.api.update("port", port["id"], fixed_ips=[{"ip_address": "10.0.0.200"}])
    assert told() == ["changed"]

    other = boot(cloud, network)
    floating = cloud.api.create("floatingip", floating_network_id=outside["id"], port_id=port["id"])
    assert told() == ["changed"]
    cloud.api.update("floatingip", floating["id"], port_id=other["id"])
    assert (told(), nova.about(other)) == (["changed"], ["changed"])
    cloud.api.delete("floatingip", floating["id"])
    assert (told(), nova.about(other)) == ([], ["changed"] * 2)

    bindings = f"/v2.0/ports/{port['id']}/bindings"
    target = {"host": "host2", "vnic_type": "normal", "profile": {}}
    assert cloud.http("POST", bindings, {"binding": target}).body["binding"]["vif_type"] == "ovs"
    assert told() == []
    cloud.api.update("port", port["id"], {"binding:profile": {"migrating_to": "host2"}})
    assert told() == []
    wire(cloud, port, False, host="host2", ready=True)
    assert told() == ["plugged"]
    wire(cloud, port, host="host2")
    cloud.http("PUT", f"{bindings}/host2/activate")
    cloud.http("DELETE", f"{bindings}/host1")
    assert told() == ["changed"]

    wire(cloud, port, False, host="host2")
    assert told() == ["unplugged"]
    cloud.api.delete("port", port["id"])
    assert told() == ["deleted"]


def test_a_target_that_is_ready_early_is_told_of_once_nova_listens(cloud, nova, network):
    port = boot(cloud, network)

    def told_after(**profile):
        cloud.api.update("port", port["id"], {"binding:profile": profile})
        catch_up(cloud)
        return nova.about(port)

    cloud.http("POST", f"/v2.0/ports/{port['id']}/bindings", {"binding": {"host": "host2"}})
    wire(cloud, port, False, host="host2", ready=True)
    for wrong in ("nowhere", "host1", ["host2"]):
        assert told_after(migrating_to=wrong) == []
    assert told_after(migrating_to="host2") == ["plugged"]
    assert told_after(migrating_to="host2", other=1) == ["plugged"]


def test_nova_hears_of_no_port_that_is_not_its_own(cloud, nova, network):
    forged = boot(cloud, network)
    cloud.client("blue").update("port", forged["id"], device_id=str(uuid.uuid4()))
    ports = [
        forged,
        boot(cloud, network, device_id="web"),
        boot(cloud, network, device_owner="compute:quantum"),
        boot(cloud, network, device_owner="baremetal:none"),
    ]
    for port in ports:
        wire(cloud, port)
        cloud.api.delete("port", port["id"])
    catch_up(cloud)
    assert not {port["id"] for port in ports} & {event["tag"] for event in nova.events}


def test_events_outlast_every_fault_and_a_restart_in_order(cloud, nova, network):
    def fails_with(text):
        wait_for(lambda: text in cloud.api.get("listener", "nova")["error"], text)

    port = boot(cloud, network)
    nova.tokens.clear()
    wire(cloud, port)
    nova.wait_for(port, "plugged")
    catch_up(cloud)

    nova.refusal = 403, {}
    wire(cloud, port, False)
    fails_with("service role")
    nova.refusal = 200, {"versions": []}
    cloud.api.delete("port", port["id"])
    fails_with("its API's URL")
    nova.locked_out = True
    cloud.restart()
    fails_with("Wrong password")
    nova.locked_out, nova.refusal = False, None
    catch_up(cloud)
    assert nova.about(port) == ["plugged", "unplugged", "deleted"]


def test_an_event_that_nova_turns_down_holds_up_no_other(cloud, nova, network):
    gone, homeless, forgotten, sound = (boot(cloud, network) for _ in range(4))
    nova.codes = {gone["device_id"]: 404, homeless["device_id"]: 422}
    nova.refusal = 404, {"itemNotFound": {"message": "No instances found for any event"}}
    wire(cloud, forgotten)
    catch_up(cloud)
    nova.refusal = None
    for port in (gone, homeless, sound):
        wire(cloud, port)
    catch_up(cloud)
    assert [nova.about(port) for port in (gone, homeless, sound)] == [["plugged"]] * 3

    idle = boot(cloud, network)
    cloud.http("PUT", "/v2.0/listeners/nova/resync")
    catch_up(cloud)
    assert (nova.about(forgotten), nova.about(idle)) == (["plugged"], [])


def test_each_read_that_nova_makes_is_answered(cloud, network):
    port = boot(cloud, network)
    assert (port["binding:vif_type"], port["binding:vif_details"]["bridge_name"]) == (
        "ovs",
        "br-int",
    )
    net, (subnet,), (address,) = network["id"], network["subnets"], addresses(port)
    member, admin = cloud.token("blue"), cloud.admin_token
    for token, path, count in [
        (member, "networks?tenant_id=blue&shared=False&admin_state_up=True", 1),
        (member, "networks?shared=True", 0),
        (member, "security-groups?fields=id&fields=name&tenant_id=blue", 1),
        (member, f"subnets?id={subnet}", 1),
        (member, f"ports?network_id={net}&fixed_ips=ip_address%3D{address}&fields=device_id", 1),
        (member, f"ports?device_id={port['device_id']}&fields=resource_request", 1),
        (admin, f"ports?network_id={net}&device_owner=network:dhcp", 1),
        (admin, f"subnets?network_id={net}&fields=segment_id", 1),
        (admin, f"floatingips?fixed_ip_address={address}&port_id={port['id']}", 0),
    ]:
        answer = cloud.http("GET", f"/v2.0/{path}", token=token)
        assert answer.status == 200, answer.body
        assert len(*answer.body.values()) == count, path
    blue = cloud.client("blue")
    assert {"binding-extended", "auto-allocated-topology"} < {
        each["alias"] for each in blue.list("extension")
    }
    assert blue.get("quota", "blue")["port"]
    dry_run = "/v2.0/auto-allocated-topology/blue?fields=dry-run"
    assert cloud.http("GET", dry_run, token=member).status == 409  # Nova's "cannot".

    detach = {"binding:host_id": None, "binding:profile": {}, "dns_name": ""}
    detached = cloud.api.update("port", port["id"], detach, device_id="", device_owner="")
    assert detached["binding:vif_type"] == "unbound"


@pytest.mark.parametrize(
    "wrong",
    [
        {"auth_url": "keystone:5000"},
        {"endpoint_override": "https://nova:hidden@nova.example.org"},
        {"auth_type": "token"},
        {"cafile": "/nonesuch"},
        {"timeout": 0},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))) as caught:
        Config(section("https://keystone.example.org", **wrong)).section("nova", Nova.Settings)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("choice", [{"region_name": "two"}, {"endpoint_type": "internal"}])
def test_a_choice_from_the_catalogue_is_refused_beside_an_override(choice):
    url = "https://nova.example.org"
    given = {"auth_url": url, "username": "nova", "password": "x", "endpoint_override": url}
    assert Nova.Settings(**given).endpoint_override == url
    with pytest.raises(ValueError, match="endpoint_override takes the catalogue's place"):
        Nova.Settings(**given, **choice)
