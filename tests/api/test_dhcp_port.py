"""What the server does for DHCP: its port, its network host, peers and leases."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from quantum.core import leases
from quantum.errors import IpAddressAlreadyAllocated, ServicePortInUse
from quantum.model.hoststate import HostState, Lease
from tests.support.protocol import linux_host, report, said, watch
from tests.support.servers import Cloud, addresses
from tests.support.waiting import wait_for


def dhcp_ports(cloud, network):
    return cloud.api.list("port", network_id=network["id"], device_owner="network:dhcp")


def serves(cloud, host):
    return [port.network_id for port in watch(cloud, host).ports if port.role == "dhcp"]


class Follower:
    """A host's state, built from the changes alone."""

    def __init__(self, cloud, host):
        self.cloud, self.host, self.state = cloud, host, HostState()
        self.catch_up()

    def catch_up(self):
        update = watch(self.cloud, self.host, self.state.cursor)
        self.state = self.state.updated(update)
        assert self.state == HostState().updated(watch(self.cloud, self.host))
        return update


def test_all_hosts_together_take_one_address_and_only_once_needed(cloud):
    linux_host(cloud, "host1"), linux_host(cloud, "host2")
    network = cloud.network("10.0.0.0/24", "fd00::/64")
    cloud.port(network)
    assert dhcp_ports(cloud, network) == []

    guests = [cloud.port(network, host) for host in ("host1", "host2")]
    (port,) = dhcp_ports(cloud, network)
    assert addresses(port) == ["10.0.0.254", "fd00::ffff:ffff:ffff:ff7f"]
    assert [addresses(guest)[0] for guest in guests] == ["10.0.0.3", "10.0.0.4"]
    for host in ("host1", "host2"):
        (told,) = watch(cloud, host).networks
        assert (told.dhcp.mac_address, told.dhcp.has_network_host) == (port["mac_address"], False)
    with pytest.raises(IpAddressAlreadyAllocated):
        cloud.port(network, fixed_ips=[{"ip_address": "10.0.0.254"}])


def test_the_port_follows_the_subnets_and_goes_with_them(cloud):
    linux_host(cloud, "net1", network_host=True)
    host = Follower(cloud, "net1")
    network = cloud.network("10.0.0.0/24", "10.0.1.0/24")
    first, second = network["subnets"]
    (port,) = dhcp_ports(cloud, network)
    assert addresses(port) == ["10.0.0.254", "10.0.1.254"]

    cloud.api.delete("port", port["id"])
    (port,) = dhcp_ports(cloud, network)
    assert [each.id for each in host.catch_up().ports] == [port["id"]]
    for change in ({"binding:host_id": "net1"}, {"admin_state_up": False}):
        with pytest.raises(ServicePortInUse):
            cloud.api.update("port", port["id"], change)

    cloud.api.update("subnet", first, enable_dhcp=False)
    (told,) = host.catch_up().networks
    assert [fixed.subnet_id for fixed in told.dhcp.fixed_ips] == [second]
    (before,) = host.state.ports.values()
    cloud.api.delete("subnet", second)
    host.catch_up()
    assert (dhcp_ports(cloud, network), host.state.networks, host.state.peers) == ([], {}, {})
    assert len(host.state.releases) == 1

    linux_host(cloud, "net1", network_host=True)  # An agent that has not yet heard.
    report(cloud, "net1", ports=said(before, True))
    assert (dhcp_ports(cloud, network), serves(cloud, "net1")) == ([], [])


def test_a_guest_that_races_it_for_an_address_never_shares_one(common):
    linux_host(common, "host1")
    pools = [{"start": "10.0.0.2", "end": "10.0.0.5"}]
    for _ in range(5):
        network = common.network("10.0.0.0/24", subnet={"allocation_pools": pools})
        on, last = {"network_id": network["id"]}, {"fixed_ips": [{"ip_address": "10.0.0.5"}]}
        bodies = [{"port": on | {"binding:host_id": "host1"}}, {"port": on | last}]
        with ThreadPoolExecutor() as pool:
            bound, rival = pool.map(partial(common.http, "POST", "/v2.0/ports"), bodies)
        assert bound.status == 201
        assert rival.status == 201 or rival.error == (409, "IpAddressAlreadyAllocated")
        (own,) = dhcp_ports(common, network)
        assert addresses(own) == ["10.0.0.4" if rival.status == 201 else "10.0.0.5"]
        filling = [common.http("POST", "/v2.0/ports", {"port": on}).status for _ in range(3)]
        assert filling[-1] == 409
        held = [address for port in common.api.list("port", on) for address in addresses(port)]
        assert sorted(held) == [f"10.0.0.{n}" for n in range(2, 6)]


def test_the_port_makes_way_for_the_gateway(cloud):
    linux_host(cloud, "net1", network_host=True)
    red, host = cloud.client("red"), Follower(cloud, "net1")
    (subnet_id,) = cloud.network("10.0.0.0/24", client=red)["subnets"]
    host.catch_up()
    pools = [{"start": "10.0.0.1", "end": "10.0.0.200"}]
    red.update("subnet", subnet_id, gateway_ip="10.0.0.254", allocation_pools=pools)
    (told,) = host.catch_up().networks
    assert [fixed.ip_address for fixed in told.dhcp.fixed_ips] == ["10.0.0.200"]


def test_a_full_subnet_is_served_with_no_address(cloud):
    linux_host(cloud, "host1")
    network = cloud.network("10.0.0.0/30")
    guest = cloud.port(network, "host1")
    assert (addresses(guest), watch(cloud, "host1").networks[0].dhcp.fixed_ips) == (
        ["10.0.0.2"],
        (),
    )


@pytest.mark.parametrize("loss", ["eviction", "uplink"])
def test_its_status_is_its_network_hosts_word(cloud, loss):
    linux_host(cloud, "net1", network_host=True)
    network = cloud.network("10.0.0.0/24")
    assert dhcp_ports(cloud, network)[0]["status"] == "DOWN"
    report(cloud, "net1", ports=said(watch(cloud, "net1").ports[0], True))
    assert dhcp_ports(cloud, network)[0]["status"] == "ACTIVE"
    if loss == "eviction":
        cloud.api.delete("agent", cloud.api.list("agent")[0]["id"])
    else:
        linux_host(cloud, "net1", network_host=True, uplinks={})
    assert dhcp_ports(cloud, network)[0]["status"] == "DOWN"


def test_network_hosts_share_the_work_and_hand_it_on(cloud):
    early = cloud.network("10.0.0.0/24")
    linux_host(cloud, "net1", network_host=True)
    linux_host(cloud, "net2", network_host=True)
    linux_host(cloud, "net3", network_host=True, uplinks={})
    late = cloud.network("10.0.0.0/24")
    assert [serves(cloud, f"net{n}") for n in (1, 2, 3)] == [[early["id"]], [late["id"]], []]

    linux_host(cloud, "net1")
    assert (serves(cloud, "net1"), len(serves(cloud, "net2"))) == ([], 2)
    linux_host(cloud, "net1", network_host=True)
    cloud.api.delete("agent", cloud.api.list("agent", host="net2")[0]["id"])
    assert len(serves(cloud, "net1")) == 2


@pytest.mark.parametrize("config", ["agent_down_seconds = 1\n"])
def test_work_leaves_a_silent_host_but_not_after_a_silence_of_all(cloud):
    linux_host(cloud, "net1", network_host=True)
    network = cloud.network("10.0.0.0/24")
    linux_host(cloud, "net2", network_host=True)
    wait_for(lambda: not cloud.api.list("agent", alive=True), "both to look dead")
    report(cloud, "net2")
    assert serves(cloud, "net1") == [network["id"]]

    def taken_over():
        report(cloud, "net2")
        return serves(cloud, "net2")

    assert wait_for(taken_over, "net2 to take over") == [network["id"]]
    report(cloud, "net1")
    assert serves(cloud, "net1") == []


def test_a_host_hears_only_of_the_peers_that_it_needs(cloud):
    linux_host(cloud, "host1"), linux_host(cloud, "host2"), cloud.host("esx1")
    linux_host(cloud, "net1", network_host=True)
    network = cloud.network("10.0.0.0/24")
    cloud.port(network, "host1")
    plain, central = Follower(cloud, "host1"), Follower(cloud, "net1")

    near, far = cloud.port(network, "host2"), cloud.port(network, "esx1")
    assert not plain.catch_up().names_anything
    update = central.catch_up()
    assert {peer.id: peer.distant for peer in update.peers} == {near["id"]: False, far["id"]: True}
    assert update.networks == ()

    cloud.api.update("port", near["id"], dns_name="web")
    assert [peer.dns_name for peer in plain.catch_up().peers] == ["web"]
    cloud.api.update("port", near["id"], dns_name="")
    assert plain.catch_up().removed_peers == (near["id"],)
    cloud.api.update("port", near["id"], {"binding:host_id": ""})
    cloud.api.delete("port", far["id"])
    central.catch_up()
    assert central.state.peers[near["id"]].distant


def test_leases_are_shown_and_listed(cloud):
    linux_host(cloud, "host1"), linux_host(cloud, "host2")
    network = cloud.network("10.0.0.0/24")
    ports = {s: cloud.port(network, "host1") for s in ("never", "leased", "expired", "released")}

    def lease(state, host="host1", **times):
        port = ports[state]
        named = {"port_id": port["id"], "mac_address": port["mac_address"]}
        report(cloud, host, leases=[{**named, "ip_address": addresses(port)[0], **times}])

    lease("leased", lifetime=3600)
    lease("leased", seconds_ago=600)  # A release that was overtaken.
    lease("expired", seconds_ago=7200, lifetime=3600)
    lease("released", seconds_ago=5, lifetime=3600)
    lease("released")
    lease("never", "host2", lifetime=3600)
    lease("never", ip_address=addresses(ports["leased"])[0], lifetime=3600)
    lease("never", mac_address="\0", lifetime=1e300)

    for state, port in ports.items():
        (found,) = cloud.api.list("port", dhcp_state=state, device_owner="")
        assert (found["id"], found["dhcp_state"]) == (port["id"], state)
        assert (found["dhcp_asked_at"] is None) == (state == "never")
        assert found["revision_number"] == port["revision_number"]
    leased = ports["leased"]["id"]
    assert cloud.api.update("port", leased, name="same address")["dhcp_state"] == "leased"
    moved = cloud.api.update("port", leased, fixed_ips=[{"ip_address": "10.0.0.99"}])
    assert moved["dhcp_state"] == "never"


def test_a_network_host_reports_the_leases_of_distant_guests(cloud):
    linux_host(cloud, "net1", network_host=True)
    port = cloud.port(cloud.network("10.0.0.0/24"))
    named = {"port_id": port["id"], "mac_address": port["mac_address"], "ip_address": "10.0.0.2"}
    report(cloud, "net1", leases=[{**named, "lifetime": 60}])
    assert cloud.api.get("port", port["id"])["dhcp_state"] == "leased"


def test_hosts_hear_of_a_changed_setting(cloud):
    linux_host(cloud, "host1")
    cloud.port(cloud.network("10.0.0.0/24"), "host1")
    host = Follower(cloud, "host1")
    cloud.restart()
    assert not host.catch_up().complete
    cloud.config += "dns_domain = Example.ORG.\n"
    cloud.restart()
    assert [network.dns_domain for network in host.catch_up().networks] == ["example.org"]


def test_a_host_that_begins_to_run_services_serves_the_guests_that_it_has(cloud):
    linux_host(cloud, "host1", runs_services=False)
    cloud.port(cloud.network("10.0.0.0/24"), "host1")
    linux_host(cloud, "host1")
    assert watch(cloud, "host1").networks[0].dhcp


@pytest.mark.parametrize("config", ["[basic_vlan]\nvlan_ranges = far:1:9, physnet1:1:9\n"])
def test_a_new_segment_can_bring_a_network_host_within_reach(cloud):
    linux_host(cloud, "net1", network_host=True)
    network = cloud.network("10.0.0.0/24", **{"provider:physical_network": "far"})
    assert serves(cloud, "net1") == []
    near = {"network_type": "vlan", "physical_network": "physnet1"}
    cloud.api.create("segment", near, network_id=network["id"])
    assert serves(cloud, "net1") == [network["id"]]


def test_a_lease_costs_the_same_however_many_networks_have_that_address(tmp_path):
    """Counted in SQLite's own instructions, which no other load disturbs."""

    def cost(ctx):
        steps, driver = [], ctx.tx.connection.connection.driver_connection
        driver.set_progress_handler(lambda: steps.append(1), 1)
        leases.note(ctx, "net1", [lease])
        driver.set_progress_handler(None, 1)
        return len(steps)

    with Cloud(tmp_path) as cloud:
        linux_host(cloud, "net1", network_host=True)
        costs = []
        for count in (1, 1, 20):
            *_, port = (cloud.port(cloud.network("10.0.0.0/24")) for _ in range(count))
            named = {"port_id": port["id"], "mac_address": port["mac_address"]}
            lease = Lease(**named, ip_address="10.0.0.2", lifetime=60)
            costs.append(cloud._serving._server.config.app._app.service.write(cost))
            assert cloud.api.get("port", port["id"])["dhcp_state"] == "leased"
    assert costs[2] <= costs[1] * 1.1
