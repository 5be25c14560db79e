"""Bindings, and the agent's protocol as the server plays it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from quantum.errors import AgentNotFound, PortBindingError, PortBound, PortTimedOut
from quantum.model import Address, HostRoute
from tests.support.protocol import linux_host, parked, report, said, watch
from tests.support.waiting import wait_for


def state(cloud, port):
    shown = cloud.api.get("port", port["id"])
    return shown["status"], shown["binding:vif_type"], shown["status_reason"]


def test_a_port_is_active_only_while_its_host_says_so(cloud):
    cloud.host("host1")
    port = cloud.port(cloud.network(), "host1")
    assert state(cloud, port) == ("DOWN", "tap", "Waiting for the agent of host host1.")
    (bound,) = watch(cloud, "host1").ports
    report(cloud, "host1", ports=said(bound, True))
    assert state(cloud, port) == ("ACTIVE", "tap", "")
    cloud.api.update("port", port["id"], {"binding:host_id": "host1", "name": "same place"})
    assert state(cloud, port)[0] == "ACTIVE"
    report(cloud, "host1", ports=said(bound, False, "No\ntap\0."))
    assert state(cloud, port) == ("DOWN", "tap", "No tap .")


def test_a_report_about_an_earlier_binding_or_anothers_port_is_ignored(cloud):
    cloud.host("host1"), cloud.host("host2")
    port = cloud.port(cloud.network(), "host1")
    (earlier,) = watch(cloud, "host1").ports
    for host in ("host2", "host1"):
        cloud.api.update("port", port["id"], {"binding:host_id": host})
    (current,) = watch(cloud, "host1").ports
    report(cloud, "host1", ports=said(earlier, True))
    report(cloud, "host2", ports=said(current, True))
    assert state(cloud, port)[0] == "DOWN"


def test_the_vif_is_complete(cloud):
    cloud.host("host1")
    route = {"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"}
    subnet = {"host_routes": [route], "dns_nameservers": ["10.0.0.53"]}
    port = cloud.port(cloud.network("10.0.0.0/24", subnet=subnet, mtu=9000), "host1")
    vif = cloud.api.vif(port["id"])
    assert (vif.mtu, vif.device, vif.driver) == (9000, f"tap{port['id'][:11]}", "pretend")
    assert (vif.segment.segmentation_id, vif.mac_address) == (100, port["mac_address"])
    assert vif.bridge == vif.segment.bridge == port["binding:vif_details"]["bridge_name"]
    expected = Address(
        ip_address="10.0.0.2",
        prefix_length=24,
        gateway_ip="10.0.0.1",
        host_routes=(HostRoute(**route),),
        dns_nameservers=("10.0.0.53",),
    )
    assert vif.addresses == (expected,)
    with pytest.raises(PortBound):
        cloud.api.update("port", port["id"], mac_address=None)
    cloud.api.update("port", port["id"], {"binding:host_id": None})
    nowhere = replace(vif, host="", driver="", vif_type="", bridge="", details={})
    assert cloud.api.vif(port["id"]) == nowhere


def test_a_wrong_host_name_fails_visibly_and_names_the_near_match(cloud, caplog):
    cloud.host("node1")
    port = cloud.port(cloud.network(), "node1.example.org")
    status, vif_type, reason = state(cloud, port)
    assert (status, vif_type) == ("DOWN", "binding_failed")
    assert "'node1.example.org'. Did you mean 'node1'?" in reason
    assert reason in caplog.text
    assert watch(cloud, "node1").ports == ()


def test_a_failed_binding_mends_itself_when_the_host_can_take_it(cloud):
    port = cloud.port(cloud.network(), "host1")
    cloud.host("host1", physical_networks=["other"])
    assert "no uplink to physnet1" in state(cloud, port)[2]
    cloud.host("host1").sync()
    assert state(cloud, port) == ("ACTIVE", "tap", "")
    cloud.host("host1")
    assert state(cloud, port)[0] == "ACTIVE"


def test_a_disabled_host_keeps_its_ports_and_takes_no_more(cloud):
    host, network = cloud.host("host1"), cloud.network()
    old = cloud.port(network, "host1")
    (agent,) = cloud.api.list("agent")
    cloud.api.update("agent", agent["id"], admin_state_up=False)
    new = cloud.port(network, "host1")
    host.sync()
    assert (state(cloud, old)[0], state(cloud, new)[1]) == ("ACTIVE", "binding_failed")
    cloud.api.update("agent", agent["id"], admin_state_up=True)
    host.sync()
    assert (state(cloud, old)[0], state(cloud, new)[0]) == ("ACTIVE", "ACTIVE")


def test_an_evicted_host_that_returns_gets_its_ports_back_in_full(cloud):
    cloud.host("host1")
    port = cloud.port(cloud.network(), "host1")
    cursor = watch(cloud, "host1").cursor
    cloud.api.delete("agent", cloud.api.list("agent")[0]["id"])
    assert state(cloud, port)[:2] == ("DOWN", "binding_failed")
    assert "host1 was evicted" in state(cloud, port)[2]
    with pytest.raises(AgentNotFound):
        watch(cloud, "host1", cursor)
    assert cloud.http("POST", "/v2.0/hosts/host1/reports", {}).error == (404, "AgentNotFound")
    cloud.host("host1")
    update = watch(cloud, "host1", cursor)
    assert (update.complete, [p.id for p in update.ports]) == (True, [port["id"]])


def test_an_update_holds_just_what_changed_for_that_host(cloud):
    cloud.host("host1"), cloud.host("host2")
    here, elsewhere = cloud.network(), cloud.network()
    first, second = cloud.port(here, "host1"), cloud.port(here, "host1")
    cursor = watch(cloud, "host1").cursor

    def changes():
        nonlocal cursor
        update = watch(cloud, "host1", cursor)
        cursor = update.cursor
        assert not update.complete
        return update

    cloud.port(here, "host2"), cloud.port(elsewhere, "host2")
    cloud.api.update("network", elsewhere["id"], mtu=1400)
    cloud.api.update("port", first["id"], name="renamed")
    update = changes()
    assert (update.ports, update.networks, update.renewed) == ((), (), ())

    cloud.api.update("port", first["id"], admin_state_up=False)
    assert [(p.id, p.admin_state_up) for p in changes().ports] == [(first["id"], False)]
    cloud.api.update("network", here["id"], mtu=1400)
    update = changes()
    assert ([n.mtu for n in update.networks], update.ports) == ([1400], ())

    cloud.api.update("port", first["id"], {"binding:host_id": "host2"})
    update = changes()
    assert (update.removed_ports, update.renewed) == ((first["id"],), ())
    cloud.api.delete("port", second["id"])
    update = changes()
    assert (update.removed_ports, update.renewed) == ((second["id"],), (here["id"],))
    assert [release.segment.segmentation_id for release in update.releases] == [100]


def test_a_late_confirmation_does_not_count_for_a_later_removal(cloud):
    cloud.host("host1")
    network = cloud.network()
    cloud.api.delete("port", cloud.port(network, "host1")["id"])
    (earlier,) = watch(cloud, "host1").releases
    port = cloud.port(network, "host1")
    assert watch(cloud, "host1").releases == ()
    cloud.api.delete("port", port["id"])
    report(cloud, "host1", released=[earlier.id])
    (later,) = watch(cloud, "host1").releases
    report(cloud, "host1", released=[later.id])
    assert watch(cloud, "host1").releases == ()


@pytest.mark.parametrize("mangle", [lambda c: c + "000", lambda c: "x" + c, lambda c: c + "²"])
def test_a_cursor_that_this_store_did_not_give_gets_everything(common, mangle):
    common.host("cursors")
    common.network()
    assert watch(common, "cursors", mangle(watch(common, "cursors").cursor)).complete


def test_a_watch_waits_for_its_own_hosts_change(cloud):
    cloud.host("host1"), cloud.host("host2")
    network, cursor = cloud.network(), watch(cloud, "host1").cursor
    assert watch(cloud, "host1", cursor, wait=0.05).ports == ()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(watch, cloud, "host1", cursor, wait=25)
        wait_for(lambda: parked(cloud))
        cloud.port(network, "host2")
        port = cloud.port(network, "host1")
        assert [p.id for p in waiting.result(20).ports] == [port["id"]]


def test_hundreds_of_watches_hold_no_thread_and_end_with_their_clients(cloud):
    cloud.host("host1")
    target = f"/v2.0/hosts/host1/state?wait=25&cursor={watch(cloud, 'host1').cursor}"
    request = f"GET {target} HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {cloud.admin_token}\r\n\r\n"
    address = urlsplit(cloud.api.url)
    clients = [socket.create_connection((address.hostname, address.port)) for _ in range(200)]
    for client in clients:
        client.sendall(request.encode())
    wait_for(lambda: parked(cloud) == 200, seconds=20)
    assert cloud.api.list("network") == []
    for client in clients[1:]:
        client.close()
    wait_for(lambda: parked(cloud) == 1, seconds=10)
    cloud.restart()
    with clients[0]:
        assert clients[0].recv(100).startswith(b"HTTP/1.1 200")


def test_agents_are_found_by_the_types_whose_work_they_do(cloud):
    linux_host(cloud, "ovs", switch="ovs")
    linux_host(cloud, "bridge", switch="linuxbridge")
    linux_host(cloud, "xen", switch="xenapi", runs_services=False)

    def found(*types):
        return {agent["host"] for agent in cloud.api.list("agent", agent_type=list(types))}

    for kind in ("DHCP agent", "L3 agent", "Metadata agent"):
        assert found(kind) == {"ovs", "bridge"}
    assert found("Open vSwitch agent") == {"ovs"}
    assert found("Linux bridge agent", "Metering agent") == {"bridge"}
    assert found("Quantum agent") == {"ovs", "bridge", "xen"}
    assert found("Metering agent") == set()


@pytest.mark.parametrize("config", ["agent_down_seconds = 2\n"])
def test_an_agent_is_alive_while_it_reports_and_shows_what_it_finds(cloud):
    cloud.host("host1")
    wait_for(lambda: cloud.api.list("agent", alive=False), "the agent to count as dead")
    stray = {
        "device": "vnet0",
        "mac_address": "fe:00:00:00:00:01",
        "reason": "No port has it.",
        "moved_from": "",
        "interface_id": "",
    }
    report(cloud, "host1", strays=[stray], problems=["eth1 is missing."])
    report(cloud, "host1")
    (agent,) = cloud.api.list("agent", host="host1", alive=True)
    assert agent["alive"]
    assert agent["configurations"]["strays"] == [stray]
    assert agent["configurations"]["problems"] == ["eth1 is missing."]


def test_a_host_that_changes_its_switch_keeps_its_bindings(cloud):
    """Or a listener would hear that a live VLAN has left, and take it off the trunk."""
    cloud.host("host1")
    port = cloud.port(cloud.network(), "host1")
    before = watch(cloud, "host1")
    changed = {"hypervisor": "a", "switch": "ovs", "vif_type": "ovs", "bridge": "br-int"}
    record = {"name": "host1", "uplinks": {"physnet1": "eth1"}, **changed}
    assert cloud.http("PUT", "/v2.0/hosts/host1", record | {"bridge": "a\nb"}).status == 400
    cloud.http("PUT", "/v2.0/hosts/host1", record)
    assert watch(cloud, "host1").ports == before.ports
    assert (cloud.api.vif(port["id"]).bridge, state(cloud, port)[1]) == ("br-int", "ovs")


def test_a_read_can_wait_for_the_host(cloud):
    cloud.host("host1")
    port = cloud.port(cloud.network(), "host1")
    with pytest.raises(PortTimedOut, match="Waiting for the agent"):
        cloud.api.wait_for(port["id"], "ready", timeout=0.05)
    (bound,) = watch(cloud, "host1").ports
    for what, word in [
        ("ready", said(bound, False, "No tap.", ready=True)),
        ("active", said(bound, True)),
    ]:
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(cloud.api.wait_for, port["id"], what)
            wait_for(lambda: parked(cloud))
            report(cloud, "host1", ports=word)
            waiting.result(20)
    cloud.api.update("port", port["id"], {"binding:host_id": "nowhere"})
    with pytest.raises(PortBindingError, match="'nowhere'"):
        cloud.api.wait_for(port["id"], "active")
