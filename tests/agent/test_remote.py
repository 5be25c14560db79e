"""The real server and agent, on the fake Xen pool and on VMware's simulator."""

from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import pytest
from pyVmomi import vim

from quantum.errors import Conflict, VifPlugFailed
from quantum.model.filters import link_local
from tests.support.esx import Vsphere
from tests.support.remote import RemoteAgent
from tests.support.servers import Cloud, quantum, same_store
from tests.support.waiting import wait_for
from tests.support.xen import XenPool
from tests.support.xen_wire import PASSWORD

VLANS = count(100)


class Xen:
    name, password = "xenapi", PASSWORD

    def __init__(self, stack):
        self.pool = stack.enter_context(XenPool())
        self.hosts, self.guest = ["xen1", "xen2"], self.pool.add_guest("web")
        self.vlans, self.config = self.pool.vlans, self.pool.config

    def add_network(self, vlan):
        self.pool.add_network(f"Lab {vlan}", vlan)

    def add_nic(self, mac, vlan, made_by="quantum"):
        self.guest.add_mac(mac, vlan)

    def remove_nic(self, mac):
        with self.pool.wire.lock:
            (ref,) = self.pool.xapi.where("VIF", MAC=mac)
            del self.pool.xapi.tables["VIF"][ref]

    def pull(self, mac):
        self._nic(mac)["locking_mode"] = "disabled"

    def device(self, mac):
        return self._nic(mac)["uuid"]

    def set_running(self, running):
        self.guest.set_state("Running" if running else "Halted")

    @contextmanager
    def silent(self):
        self.pool.wire.silent = True
        try:
            yield
        finally:
            self.pool.wire.silent = False

    def lapse_locks(self):
        with self.pool.wire.lock:
            config = self.pool.record["other_config"]
            config.update({key: "0" for key in config if key.startswith("quantum-lock-")})

    def _nic(self, mac):
        return next(nic for nic in self.guest.nics() if nic["MAC"] == mac)


class Esx:
    name, password = "esx", "pass"

    def __init__(self, stack):
        self.rig = stack.enter_context(Vsphere("vc"))
        self.hosts, self.guest = self.rig.hosts[:2], self.rig.guests[0]
        self.silent, self.remove_nic = self.rig.paused, self.guest.remove_nic

    def config(self, timeout=20):
        return f"{self.rig.config}timeout = {timeout}\n"

    def vlans(self, host):
        return [vlan for _, _, vlan in self.rig.groups(host)]

    def add_network(self, vlan):
        self.rig.add_standard_group(self.hosts[0], f"lab-physnet1-{vlan}", vlan)

    def add_nic(self, mac, vlan, made_by="quantum"):
        self.guest.add_nic(mac, f"{made_by}-physnet1-{vlan}")

    def pull(self, mac):
        self._connect(self.guest.card(mac), False)

    def device(self, mac):
        return self.guest.card(mac).deviceInfo.label

    def set_running(self, running):
        (self.guest.start if running else self.guest.stop)()
        for card in self.guest.cards():  # The simulator does not connect NICs at power on.
            if running and card.connectable.startConnected and not card.connectable.connected:
                self._connect(card, True)

    def lapse_locks(self):
        """Its driver takes none."""

    def _connect(self, card, connected):
        card.connectable.connected = card.connectable.startConnected = connected
        self.guest.change(vim.vm.device.VirtualDeviceSpec(operation="edit", device=card))


class Site:
    """A server, an agent, and a hypervisor with two hosts. `guest` runs on `here`."""

    def __init__(self, cloud, rig, agent):
        self.cloud, self.api, self.rig, self.agent = cloud, cloud.api, rig, agent
        self.guest, (self.here, self.there) = rig.guest, rig.hosts

    def network(self, vlan=None, **fields):
        vlan = vlan or next(VLANS)
        place = {"network_type": "vlan", "physical_network": "physnet1", "segmentation_id": vlan}
        provider = {f"provider:{key}": value for key, value in place.items()}
        return self.cloud.network("10.0.0.0/24", **provider, **fields), vlan

    def plug(self, network, **fields):
        where = {"instance": self.guest.name, "host": self.here, "network_id": network["id"]}
        return self.api.create("vif", where | fields)

    def port_when(self, id, status, reason="", host=None):
        def look():
            port = self.api.get("port", id)
            placed = host in (None, port["binding:host_id"])
            return placed and port["status"] == status and reason in port["status_reason"] and port

        return wait_for(look, f"the port to be {status} {reason}")

    def shown(self, what, host=None):
        return self.agent.entry(host or self.here)["configurations"][what]

    def start_agent(self, section=None):
        """A killed one may have held a lock, which would take twice its timeout to lapse."""
        self.rig.lapse_locks()
        self.agent.start(section)

    def wait_for_no(self, vlan):
        wait_for(lambda: all(vlan not in self.rig.vlans(h) for h in self.rig.hosts), "the removal")


@pytest.fixture(scope="module", params=[Xen, Esx], ids=["xenapi", "esx"])
def deployment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    with ExitStack() as stack:
        rig = request.param(stack)
        cloud = stack.enter_context(Cloud(folder / "server", "[server]\nagent_down_seconds = 9"))
        agent = RemoteAgent(folder / "agent", cloud.api, rig.name, rig.hosts, rig.config())
        yield Site(cloud, rig, stack.enter_context(agent))


@pytest.fixture
def site(deployment):
    start = deployment.agent.log.stat().st_size
    yield deployment
    print(deployment.agent.log.read_text()[start:])


def test_every_host_of_the_token_is_served(site):
    assert site.agent.greeting == f"Quantum's agent is ready on {site.here}, {site.there}"
    for host in site.rig.hosts:
        assert site.shown("hypervisor", host) == site.rig.name
        assert "physnet1" in site.shown("uplinks", host)


def test_it_serves_through_whichever_server_is_left(tmp_path):
    with ExitStack() as stack:
        rig, first = Xen(stack), stack.enter_context(Cloud(tmp_path / "first", "[server]"))
        second = stack.enter_context(Cloud(tmp_path / "second", same_store(first, first.config)))
        agent = RemoteAgent(tmp_path / "agent", first.api, rig.name, rig.hosts, rig.config())
        agent.head = agent.head.replace(first.api.url, f"{first.api.url},\n  {second.api.url}")
        stack.enter_context(agent)
        for gone, left in ((first, second), (second, first)):
            with gone.stopped():
                site = Site(left, rig, agent)
                network, vlan = site.network()
                assert site.guest.link(site.plug(network)["mac_address"]) == (vlan, True)


def test_one_call_plugs_and_one_leaves_nothing(site):
    (network, vlan), before = site.network(), site.guest.macs()
    vif = site.plug(network)
    mac, port = vif["mac_address"], site.api.get("port", vif["port_id"])
    assert site.guest.link(mac) == (vlan, True)
    assert (vif["live"], vif["device"]) == (True, site.rig.device(mac))
    assert (port["status"], port["binding:vif_type"]) == ("ACTIVE", site.rig.name)

    site.api.delete("vif", vif["id"])
    assert site.guest.macs() == before
    assert site.api.list("port", network_id=network["id"]) == []
    site.wait_for_no(vlan)


@pytest.mark.parametrize("deployment", [Xen], ids=["xenapi"], indirect=True)
def test_xen_keeps_a_nic_locked_to_its_ports_addresses(site):
    vif = site.plug(site.network()[0])
    id, nic = vif["port_id"], site.rig._nic(vif["mac_address"])

    def comes_to(mode, *addresses, **changes):
        site.api.update("port", id, changes)
        wanted = (mode, [*addresses])
        wait_for(lambda: (nic["locking_mode"], sorted(nic["ipv4_allowed"])) == wanted, f"{wanted}")

    assert (nic["locking_mode"], nic["ipv4_allowed"]) == ("locked", ["10.0.0.2"])
    assert nic["ipv6_allowed"] == [link_local(vif["mac_address"])]
    assert site.api.get("port", id)["binding:vif_details"]["port_filter"] is False
    comes_to("disabled", "10.0.0.9", fixed_ips=[{"ip_address": "10.0.0.9"}], admin_state_up=False)
    pairs = [{"ip_address": "10.0.0.200"}]
    both = ("10.0.0.200", "10.0.0.9")
    comes_to("locked", *both, allowed_address_pairs=pairs, admin_state_up=True)
    nic["locking_mode"] = "unlocked"
    comes_to("locked", *both)
    off = {"port_security_enabled": False, "security_groups": [], "allowed_address_pairs": []}
    comes_to("network_default", *both, **off)
    site.port_when(id, "ACTIVE")
    site.api.delete("vif", vif["id"])


def test_a_stopped_guest_is_wired_when_it_starts(site):
    network, _ = site.network()
    site.rig.set_running(False)
    try:
        vif = site.plug(network)
        assert vif["live"] is False
        site.port_when(vif["port_id"], "DOWN", "is not running")
    finally:
        site.rig.set_running(True)
    site.port_when(vif["port_id"], "ACTIVE")
    site.api.delete("vif", vif["id"])


def test_a_failure_gives_the_hypervisors_reason(site):
    (red, vlan), (jumbo, _), before = site.network(), site.network(mtu=9000), site.guest.macs()
    with pytest.raises(VifPlugFailed, match="has no guest"):
        site.plug(red, instance="nobody")
    with pytest.raises(VifPlugFailed, match=r"has MTU 1500.*9000"):
        site.plug(jumbo)
    assert site.api.list("port", network_id=[red["id"], jumbo["id"]]) == []
    assert site.guest.macs() == before
    site.wait_for_no(vlan)


def test_a_network_that_another_host_removes_is_made_again(site):
    network, vlan = site.network()
    waiting = site.plug(network, instance="unborn", host=site.there, hypervisor="noop")
    assert vlan in site.rig.vlans(site.there)
    site.api.delete("vif", site.plug(network)["id"])
    other, _ = site.network()  # Once this is ready, the release before it has been done.
    site.api.wait_for(site.cloud.port(other, site.here)["id"], "ready")
    wait_for(lambda: vlan in site.rig.vlans(site.there), "the network", seconds=20)
    site.api.delete("vif", waiting["id"])
    site.wait_for_no(vlan)


def test_nics_made_outside_are_adopted_and_checked(site):
    (network, vlan), wrong = site.network(adoptable=True), next(VLANS)
    good, misplaced = site.cloud.port(network), site.cloud.port(network)
    macs = [good["mac_address"], misplaced["mac_address"], "02:00:00:00:00:07"]
    site.rig.add_network(wrong)
    site.api.wait_for(site.cloud.port(network, site.here)["id"], "ready")
    site.rig.add_nic(macs[0], vlan)
    for mac in macs[1:]:
        site.rig.add_nic(mac, wrong, made_by="lab")

    site.port_when(good["id"], "ACTIVE", host=site.here)
    both = f"has VLAN {wrong} on physnet1, but the port's network has VLAN {vlan} on physnet1"
    site.port_when(misplaced["id"], "DOWN", both)
    assert {stray["mac_address"] for stray in site.shown("strays")} & {*macs} == {macs[2]}
    assert site.guest.link(macs[2]) == (wrong, True)
    for mac in macs:
        site.rig.remove_nic(mac)


def test_a_port_follows_its_guest(site):
    network, vlan = site.network()
    followed, before = site.plug(network), site.guest.macs()
    site.guest.move(site.there)
    site.port_when(followed["port_id"], "ACTIVE", host=site.there)
    assert site.api.get("vif", followed["id"])["host"] == site.there
    assert site.guest.link(followed["mac_address"]) == (vlan, True)

    # This time the unplug is ordered on the host that the guest has left.
    site.agent.kill()
    site.guest.move(site.here)
    late = site.cloud.http("DELETE", f"/v2.0/vifs/{followed['id']}?timeout=0")
    site.start_agent()
    assert late.error[1] == "VifTimedOut"
    wait_for(lambda: not site.api.list("port", network_id=network["id"]), "the unplug")
    assert site.guest.macs() == [mac for mac in before if mac != followed["mac_address"]]
    site.wait_for_no(vlan)


def test_admin_state_pulls_cables_and_puts_back_only_its_own(site):
    network, vlan = site.network()
    ours, theirs = site.plug(network), site.plug(network)
    mac = ours["mac_address"]
    site.rig.pull(theirs["mac_address"])

    site.api.update("port", ours["port_id"], admin_state_up=False)
    site.port_when(ours["port_id"], "DOWN", "The port has admin_state_up false")
    assert site.guest.link(mac) == (vlan, False)
    site.api.update("port", ours["port_id"], admin_state_up=True)
    wait_for(lambda: site.guest.link(mac) == (vlan, True), "the cable")

    site.api.update("network", network["id"], admin_state_up=False)
    for vif in (ours, theirs):
        site.port_when(vif["port_id"], "DOWN", "The network has admin_state_up false")
    assert site.guest.link(mac) == (vlan, False)
    site.agent.kill()
    site.api.update("network", network["id"], admin_state_up=True)
    site.start_agent()
    site.port_when(ours["port_id"], "ACTIVE")
    site.port_when(theirs["port_id"], "DOWN", "disconnected")
    assert site.guest.link(theirs["mac_address"]) == (vlan, False)
    for vif in (ours, theirs):
        site.api.delete("vif", vif["id"])


def test_a_vlan_is_freed_only_after_its_release(site):
    network, vlan = site.network()
    port = site.cloud.port(network, site.here)
    site.api.wait_for(port["id"], "ready")
    site.rig.add_nic(port["mac_address"], vlan)
    site.api.delete("port", port["id"])
    site.api.delete("network", network["id"])

    def reuse():
        with suppress(Conflict):
            return site.network(vlan)

    wait_for(lambda: any("in use by" in text for text in site.shown("problems")), "the problem")
    assert not reuse()
    site.rig.remove_nic(port["mac_address"])
    wait_for(reuse, "the VLAN")
    assert vlan not in site.rig.vlans(site.here)


def test_an_outage_changes_no_port(site):
    vif = site.plug(site.network()[0])
    site.agent.kill()
    with site.rig.silent():
        site.start_agent(site.rig.config(timeout=1.5))
        wait_for(lambda: any("did not answer" in p for p in site.shown("problems")), "the problem")
        heard = site.agent.entry(site.here)["heartbeat_timestamp"]
        wait_for(lambda: site.agent.entry(site.here)["heartbeat_timestamp"] > heard, "a heartbeat")
        assert site.api.get("port", vif["port_id"])["status"] == "ACTIVE"
        assert site.rig.password not in f"{site.shown('problems')} {site.agent.log.read_text()}"
    site.rig.remove_nic(vif["mac_address"])
    site.port_when(vif["port_id"], "DOWN", "No guest on host")
    wait_for(lambda: not site.shown("problems"), "the problem to end")


def test_host_narrows_it_to_one(tmp_path, xen):
    with (
        Cloud(tmp_path / "server") as cloud,
        RemoteAgent(tmp_path, cloud.api, "xenapi", ["xen1", "xen2"], xen.config(), "host = xen2"),
    ):
        assert [agent["host"] for agent in cloud.api.list("agent")] == ["xen2"]


@pytest.mark.parametrize(
    ("more", "known"), [("", False), ("host = xen1", False), ("host = xen2", True)]
)
def test_with_a_refused_token_it_does_not_say_that_it_is_ready(tmp_path, xen, more, known):
    with Cloud(tmp_path / "server") as cloud:
        agent = RemoteAgent(tmp_path, cloud.api, "xenapi", ["xen1"], xen.config(), more)
        if not known:
            agent.head = agent.head.replace("token = ", "token = x")
        try:
            agent.start(greeting="The server refuses the token of this xenapi agent.")
        finally:
            agent.kill()


@pytest.mark.parametrize("line", ["switch = linuxbridge", "uplinks = physnet1:eth1"])
def test_a_linux_hosts_settings_are_refused(tmp_path, xen, line):
    head = f"[agent]\nserver = http://127.0.0.1:{xen.wire.port}\ntoken = t\nhypervisor = xenapi"
    (tmp_path / "agent.conf").write_text(f"{head}\nstate_dir = state\n{line}\n{xen.config()}")
    done = quantum("agent", "--config", tmp_path / "agent.conf")
    assert done.returncode != 0
    assert f"line 6: [agent] {line.split()[0]}: the hosts of 'xenapi' have" in done.stderr
