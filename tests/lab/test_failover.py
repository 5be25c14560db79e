"""A router in `ha` mode: one host serves, and the other is silent until that one fails."""

import signal
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from quantum.lab.machines import METADATA_ADDRESS
from quantum.lab.probes import Capture, Stream, arp_replies, ping, tcp
from tests.support.waiting import wait_for


class Site:
    """A guest on host1, whose router is on host2 and host3."""

    def __init__(self, lab):
        self.lab = lab
        self.network = lab.network("10.0.0.0/24")
        self.router = lab.router(self.network, distributed=False, ha=True)
        self.guest = lab.guest(self.network, lab.hosts[0])
        self.floating = lab.floating_ip(self.guest)
        ports = lab.api.list("port", device_id=self.router["id"])
        self.macs = {port["mac_address"] for port in ports}

    def agents(self):
        path = f"/routers/{self.router['id']}/l3-agents"
        return self.lab.api.request("GET", path, reply=dict)["agents"]

    def states(self):
        return {self.lab.host(agent["host"]): agent["ha_state"] for agent in self.agents()}

    def settled(self, active=None):
        """The active host and the standby, once they have said so."""

        def roles():
            hosts = {state: host for host, state in self.states().items()}
            if hosts.keys() == {"active", "standby"} and active in (None, hosts["active"]):
                return hosts["active"], hosts["standby"]
            return None

        return wait_for(roles, f"{active or 'one host'} to be active, and the other standby")

    def await_takeover(self, host):
        wait_for(lambda: self.states()[host] == "active", f"{host} to take over")
        ask = partial(arp_replies, self.guest, "10.0.0.1", self.guest.address)
        wait_for(lambda: len(ask()) == 1, "the other to fall silent")

    def assert_served(self):
        guest, outside = self.guest, self.lab.outside
        assert ping(outside, self.floating)
        assert tcp(outside, guest, self.floating)
        assert tcp(guest, outside, outside.beyond)
        assert len(arp_replies(outside, self.floating, outside.address)) == 1
        assert len(arp_replies(guest, "10.0.0.1", guest.address)) == 1

    def assert_metadata(self):
        url = f"http://{METADATA_ADDRESS}/openstack/latest/network_data.json"
        assert (
            self.guest.mac in self.guest.run("timeout", "20", "busybox", "wget", "-qO-", url).stdout
        )

    def assert_only(self, active, standby):
        """Frames from the router's MACs enter the hardware switches by one host's ports."""
        lab = self.lab
        with ExitStack() as stack:
            heard = {
                host: stack.enter_context(Capture(lab.public_switch, host.name, entering=True))
                for host in (active, standby)
            }
            self.assert_served()
        assert self.macs & {frame.source for frame in heard[active]}
        assert not self.macs & {frame.source for frame in heard[standby]}


@pytest.fixture
def site(each_lab):
    return Site(each_lab)


def keepalived_pids(host):
    """A host sees its own processes alone, by ids that mean something only there."""
    pids = []
    for path in (host.holder.proc / "root/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if b"--vrrp" in path.read_bytes().split(b"\0"):
                pids.append(path.parent.name)
    return pids


def has_no_router(host):
    return "quantum-router" not in host.run("ip", "netns").stdout


def test_a_router_outlives_its_host_its_keepalived_and_its_cables(site):
    lab = site.lab
    first, second = site.settled()
    site.assert_only(first, second)
    site.assert_metadata()

    # A host dies, when neither the server nor the standby's agent can help.
    lab.server.daemon.stop()
    second.agent.stop()
    first.stop()
    site.assert_served()
    lab.server.start()
    second.agent.start()
    site.assert_metadata()
    first.start()
    site.settled(active=second)
    site.assert_only(second, first)

    # keepalived is killed, with no chance to resign and no agent to tidy up after it.
    second.agent.stop()
    second.run("sh", "-ec", 'kill -STOP "$@"; kill -KILL "$@"', "kill", *keepalived_pids(second))
    site.await_takeover(first)
    site.assert_only(first, second)
    second.agent.start()
    site.settled(active=first)

    # The cut keeps the carrier, so that host goes on believing that it is the active one.
    switches = (lab.trunk, lab.public_switch, lab.management)
    try:
        for switch in switches:
            switch.ip(f"link set {first} nomaster")
        site.await_takeover(second)
        site.assert_served()
    finally:
        for switch in switches:
            switch.ip(f"link set {first} master {switch}")
    site.assert_only(*site.settled())


def test_only_a_fault_that_the_standby_lacks_causes_a_failover(site):
    lab = site.lab
    first, second = site.settled()
    with Stream(lab.outside, site.floating) as stream:
        neighbour = lab.guest(site.network, lab.hosts[0])
        assert ping(lab.outside, lab.floating_ip(neighbour))
        other = lab.network("10.1.0.0/24")
        for verb in ("add", "remove"):
            path = f"/routers/{site.router['id']}/{verb}_router_interface"
            lab.api.request("PUT", path, {"subnet_id": other["subnets"][0]}, reply=dict)
            stream.wait()
        first.agent.restart(signal.SIGKILL)
        assert ping(lab.outside, lab.floating_ip(lab.guest(site.network, first)))
        site.settled(first)
    assert stream.lost == 0

    # The standby loses the link that carries the heartbeats, and must not take itself for active.
    inner = lab.trunk if lab.vlans else lab.management
    try:
        inner.ip(f"link set {second} down")
        wait_for(lambda: not keepalived_pids(second), "the host that is cut off to withdraw")
        site.assert_only(first, second)
    finally:
        inner.ip(f"link set {second} up")
    wait_for(lambda: keepalived_pids(second), "it to stand again")

    try:
        lab.public_switch.ip(f"link set {first} down")
        site.settled(active=second)
        site.assert_served()
        with Stream(site.guest, "10.0.0.1") as stream:
            lab.public_switch.ip(f"link set {second} down")
            wait_for(lambda: all(a["router_reason"] for a in site.agents()), "both to see it")
        assert stream.lost == 0
    finally:
        for host in (second, first):
            lab.public_switch.ip(f"link set {host} up")
    wait_for(lambda: not any(a["router_reason"] for a in site.agents()), "both to be sound")
    assert ping(lab.outside, site.floating)

    before = {host: host.agent.log.read_text() for host in (first, second)}
    lab.api.update("router", site.router["id"], admin_state_up=False)
    for host, earlier in before.items():
        wait_for(partial(has_no_router, host), "the router to go")
        assert not keepalived_pids(host)
        assert "ERROR" not in host.agent.log.read_text().removeprefix(earlier)
