"""Restarts, reboots, storms, and damage done behind the agent's back."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from quantum.errors import VlanIdInUse
from quantum.lab.probes import Stream, ping
from quantum.model.resources import tap_name
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches.ovs.database import Database
from quantum_agents.switches.ovs.tables import TRANSIENT
from tests.agent.devices import (
    apart,
    attach,
    configurations,
    joined,
    links,
    wait_for_problem,
    wait_for_reason,
)
from tests.agent.samples import update
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire


def wiring(lab, host):
    """What the agent has done to a host, less what traffic changes."""
    found = {name: (link["ifindex"], link.get("master")) for name, link in links(host).items()}
    if lab.switch == "linuxbridge":
        return found
    flows = host.run("ovs-ofctl", "--no-stats", "dump-flows", "br-int").stdout.splitlines()
    rows = host.run("ovs-vsctl", "list-ports", "br-int").stdout
    passing = tuple(f"table={table}, " for table in TRANSIENT)
    return found, rows, sorted(flow for flow in flows if not any(t in flow for t in passing))


def ruleset(host):
    """Its words, as tables and elements come back in any order."""
    return Counter(re.split(r"[\s,]+", host.run("nft", "list", "ruleset").stdout))


def logged(part, text):
    """A condition: whether the part has logged this text since now."""
    start = part.log.stat().st_size
    return lambda: text.encode() in part.log.read_bytes()[start:]


def test_after_a_reboot_the_host_is_rebuilt_with_no_server(lab, host, near, far, nic):
    blue = lab.guest(lab.network(), host)
    lab.server.daemon.stop()
    host.reboot()
    if lab.switch == "linuxbridge":
        wait_for(lambda: near.vif.bridge in links(host), "the bridge, before any tap")
    for guest in (near, blue):
        guest.start(wait=False)
    near.eth0.wait(30)
    assert ping(near, far.address)
    assert apart(nic(blue), nic(near), nic(far))


class BadServer(BaseHTTPRequestHandler):
    """Accepts a registration, and then gives each kind of answer that is not a state."""

    nothing = msgspec.json.encode(update(complete=True))
    answers = (
        (500, nothing, 0),
        (401, b"{}", 0),
        (200, nothing, 10),
        (200, b'{"complete": true}', 0),
        (200, msgspec.json.encode(update(complete=False)), 0),
    )

    def do_GET(self):
        self.server.asked += 1
        self.answer(*self.answers[self.server.asked % len(self.answers)])

    def do_PUT(self):
        body = msgspec.json.decode(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.told += [*body.get("ports", []), *body.get("released", [])]
        self.answer(200, b'{"heartbeat_seconds": 1}', 0)

    do_POST = do_PUT

    def answer(self, status, body, missing):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *words):
        pass


def test_with_a_damaged_state_and_bad_answers_nothing_is_removed(lab, host, near, far, undo):
    server = undo.enter_context(host.call(HTTPServer, ("127.0.0.1", 0), BadServer))
    server.asked, server.told = 0, []
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    undo.callback(server.shutdown)
    config, before = host.config.read_text(), wiring(lab, host)
    undo.callback(host.agent.stop)
    undo.callback(host.config.write_text, config)
    with Stream(near, far.address) as stream:
        host.agent.stop(signal.SIGKILL)
        (host.state_dir / "state.jsonl").write_text("")
        address = f"127.0.0.1:{server.server_port}"
        host.config.write_text(config.replace(f"{lab.server.address}:9696", address))
        complained = logged(host.agent, "state.jsonl cannot be read")
        retried = logged(host.agent, "will keep trying")
        host.agent.start()
        wait_for(lambda: server.asked > len(BadServer.answers), "every bad answer")
    assert (stream.lost, server.told) == (0, [])
    assert wiring(lab, host) == before
    assert (complained(), retried()) == (True, True)


@pytest.mark.vlans
def test_a_vlan_is_released_only_once_its_leftovers_are_gone(lab, host, far, tap, nic):
    wait_for(lambda: "tap" not in str(wiring(lab, host)), "earlier guests to go")
    wait_for(lambda: not any(word in str(wiring(lab, host)) for word in ("qb", "dl_vlan")))
    before, rules = wiring(lab, host), ruleset(host)
    provider = {
        "provider:network_type": "vlan",
        "provider:physical_network": "physnet1",
        "provider:segmentation_id": 177,
    }
    old = lab.network(**provider)
    port = lab.port(old, host)
    forgotten = tap(host, tap_name(port["id"]))
    lab.wait_for_port(port["id"], "ACTIVE")
    host.agent.stop()
    lab.api.delete("port", port["id"])
    lab.api.delete("network", old["id"])

    def reuse():
        try:
            return lab.network("10.7.0.0/24", **provider)
        except VlanIdInUse:
            return None

    assert not reuse()
    host.agent.start()
    new = wait_for(reuse, "the release")
    a, b = (lab.guest(new, each) for each in lab.hosts)
    assert ping(a, b.address)
    assert apart(forgotten, nic(a), nic(b))
    forgotten.close()
    a.remove()
    wait_for(lambda: wiring(lab, host) == before, "the host to be as it was")
    wait_for(lambda: ruleset(host) <= rules, "its rules to go")


def test_an_evicted_host_registers_again(lab, host, near):
    lab.api.delete("agent", lab.api.list("agent", host=host.name)[0]["id"])
    near.stop()
    wait_for(lambda: lab.api.list("agent", host=host.name), "the host")
    wait_for_reason(lab, near.port_id, "No device")
    near.start()


def test_lost_events_and_interrupted_listings_unplug_nothing(lab, host, red, near, far, tap, nic):
    port = lab.port(red, host)
    wait_for_reason(lab, port["id"], "No device")
    overflowed = logged(host.agent, "some were lost")
    went_down = logged(host.agent, f"Port {near.port_id}")
    host.ip(*(f"tuntap add idle{n} mode tap" for n in range(60)))
    host.ip(*(f"link set idle{n} group 7" for n in range(60)))
    with Stream(near, far.address) as stream:
        host.agent.signal(signal.SIGSTOP)
        host.ip(*(f"link set idle0 mtu {1300 + n % 2}" for n in range(3000)))
        guest = tap(host, tap_name(port["id"]))
        churn = "tuntap add churn mode tap\nlink del churn\n" * 30
        with host.popen("ip", "-batch", "-", stdin=subprocess.PIPE, text=True) as storm:
            with closing(storm.stdin):
                storm.stdin.write(churn)
            host.agent.signal(signal.SIGCONT)
        lab.wait_for_port(port["id"], "ACTIVE")
    host.ip("link del group 7")
    assert joined(guest, nic(far))
    assert (stream.lost, overflowed(), went_down()) == (0, True, False)


def test_a_deleted_bridge_comes_back_with_its_devices(lab, host, red, near, far, tap, nic):
    blue = lab.guest(lab.network(), host)
    port = lab.port(red, host)
    vnet = tap(host, "vnet0", None if lab.switch == "ovs" else "fe" + port["mac_address"][2:])
    attach(lab, host, "vnet0", bridge := near.vif.bridge, iface_id=port["id"])
    lab.wait_for_port(port["id"], "ACTIVE")
    if lab.switch == "ovs":
        delete = ["ovs-vsctl", "del-br", bridge]
        make = ["ovs-vsctl", "add-br", bridge, "--", "set", "bridge", bridge]
        make.append(f"datapath_type={lab.datapath}")
    else:
        delete, make = (
            ["ip", "link", "del", bridge],
            ["ip", "link", "add", bridge, "type", "bridge"],
        )
    peer = nic(far)
    for commands in ([delete], [delete, make]):
        host.agent.signal(signal.SIGSTOP)
        for command in commands:
            host.run(*command)
        host.agent.signal(signal.SIGCONT)
        assert ping(near, far.address)
        assert joined(vnet, peer)
        assert apart(nic(blue), vnet, peer)
    stray = tap(host, "vnet1")
    attach(lab, host, stray.name, bridge)
    assert apart(stray, peer)
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "del-port", stray.name)
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")


def test_a_restart_keeps_the_tables_that_are_right_and_no_others(lab, host):
    def tables():
        listing = host.run("nft", "--handle", "list", "ruleset").stdout
        return dict(re.findall(r"table (\w+ quantum_(?!latch)\w+) { # handle (\d+)", listing))

    # The next agent knows nothing of what came and went.
    lab.guest(lab.network("10.0.0.0/24"), host).remove()
    wait_for(lambda: not [name for name in links(host) if name.startswith("qb")], "it to go")
    lab.guest(lab.network("10.0.0.0/24"), host)
    before = tables()
    host.agent.restart()
    assert tables() == before
    host.agent.stop()
    meddled = min(before)
    host.run("nft", f"add chain {meddled} theirs")
    host.agent.start()
    assert {name for name, _ in tables().items() - before.items()} == {meddled}


def test_flushed_rules_and_flows_come_back(lab, host, red, near, far):
    assert ping(near, far.address)

    rules, before = ruleset(host), wiring(lab, host)
    doomed = lab.guest(red, host, static=True)
    repaired = logged(host.agent, "Restoring")
    host.run("nft", "flush ruleset; add table bridge theirs")
    if lab.switch == "ovs":
        host.run("ovs-ofctl", "del-flows", "br-int", "table=60")
        host.run("ovs-ofctl", "add-flow", "br-int", "priority=99,actions=normal")
    doomed.remove()
    wait_for(lambda: rules <= ruleset(host), "the rules")
    wait_for(lambda: doomed.device not in str(ruleset(host)), "the deleted port's to go")
    wait_for(lambda: wiring(lab, host) == before, "the flows")
    host.run("nft", "delete table bridge theirs")
    assert ping(near, far.address)
    assert repaired()


@pytest.mark.ovs
def test_an_audit_leaves_sound_flows_alone(lab, host, red):
    lab.guest(lab.port(red, host, port_security_enabled=True), host)
    complained = logged(host.agent, "changed the flows")
    rules = host.run("nft", "list", "ruleset").stdout
    host.run("nft", "flush ruleset")
    wait_for(lambda: rules == host.run("nft", "list", "ruleset").stdout, "an audit")
    assert not complained()


@pytest.mark.ovs
@pytest.mark.parametrize("daemon", ["ovs-vswitchd", "ovsdb-server"])
def test_the_agent_outlasts_open_vswitch(lab, host, red, near, far, nic, daemon):
    blue = lab.guest(lab.network(), host)
    went_down = logged(host.agent, f"Port {near.port_id}")
    host.part(daemon).stop(signal.SIGKILL)
    wait_for_problem(lab, host, daemon)
    late = lab.guest(red, host, static=True, wait=False)
    assert apart(nic(blue), nic(near), nic(far))
    host.part(daemon).start()
    lab.wait_for_port(late.port_id, "ACTIVE")
    assert ping(near, far.address)
    assert ping(late, far.address)
    assert apart(nic(blue), nic(near), nic(far))
    assert not went_down()
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")


@pytest.mark.ovs
@pytest.mark.parametrize(
    "in_use", ["ip address add 10.9.0.1/24 dev br0", "ovs-ofctl add-flow br0 arp,actions=drop"]
)
def test_someone_elses_bridge_is_not_taken(lab, host, undo, in_use):
    settings = ["set", "bridge", "br0", f"datapath_type={lab.datapath}", "fail_mode=secure"]
    host.run("ovs-vsctl", "add-br", "br0", "--", *settings)
    undo.callback(host.run, "ovs-vsctl", "del-br", "br0")
    host.run("ovs-ofctl", "add-flow", "br0", "priority=0,actions=normal")
    host.run(*in_use.split())
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")
    host.agent.stop()
    other = host.folder / "other.conf"
    moved = host.config.read_text().replace("/state", "/other")
    other.write_text(moved.replace("[ovs]", "[ovs]\nbridge = br0"))
    command = [*host.agent.command[:-1], str(host.inside / other.name)]
    with host.popen(*command, stderr=subprocess.DEVNULL) as agent:
        try:
            wait_for_problem(lab, host, "someone else's")
        finally:
            agent.terminate()
    assert agent.returncode == 0
    assert "NORMAL" in host.run("ovs-ofctl", "dump-flows", "br0").stdout


@pytest.mark.ovs
def test_a_dead_database_is_noticed_at_the_first_look(host):
    """Or the agent would go on to ovs-vswitchd, which answers nobody until it is back."""
    database = Database(host.holder.proc / "root/run/openvswitch/db.sock", "br-int")
    host.agent.stop()
    database.catch_up()
    host.part("ovsdb-server").stop(signal.SIGKILL)
    try:
        with pytest.raises(SwitchUnavailable, match="Start ovsdb-server"):
            database.catch_up()
    finally:
        host.part("ovsdb-server").start()
        host.agent.start()


@pytest.mark.ovs
def test_a_listing_that_never_comes_unplugs_nothing(lab, host, undo, near, far):
    database = host.part("ovsdb-server")
    undo.callback(database.signal, signal.SIGCONT)
    with Stream(near, far.address) as stream:
        host.agent.stop()
        database.signal(signal.SIGSTOP)
        with host.popen(*host.agent.command, stderr=subprocess.DEVNULL) as agent:
            try:
                wait_for_problem(lab, host, "ovsdb-server")
                stream.wait(5)
            finally:
                agent.terminate()
    assert (stream.lost, lab.api.get("port", near.port_id)["status"]) == (0, "ACTIVE")


@pytest.mark.ovs
def test_a_wrong_and_jumping_clock_changes_nothing(lab, host, red):
    """Each reading of the agent's wall clock is another hour behind the last."""
    began = time.time()
    clock = "itertools.count(time.time() + 600, -3600).__next__"
    code = f"import itertools, time; time.time = {clock}; import quantum.__main__"
    host.agent.stop()
    command = [sys.executable, "-c", code, "agent", "--config", host.agent.command[-1]]
    with host.popen(*command, stderr=subprocess.DEVNULL) as agent:
        try:
            lab.guest(red, host)
            (seen,) = lab.api.list("agent", host=host.name, alive=True)
            heard = datetime.fromisoformat(seen["heartbeat_timestamp"]).timestamp()
            assert began - 300 < heard <= time.time()
        finally:
            agent.terminate()


@pytest.mark.ovs
def test_systemd_hears_that_the_agent_is_ready(host):
    host.agent.stop()
    with host.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0notify")
        systemd.settimeout(30)
        command = ["env", "NOTIFY_SOCKET=@notify", *host.agent.command]
        with host.popen(*command, stdout=subprocess.PIPE, text=True) as agent:
            try:
                assert systemd.recv(99) == b"READY=1"
                assert agent.stdout.readline() == "Quantum's agent is ready on host1\n"
            finally:
                agent.terminate()


@pytest.mark.ovs
def test_a_second_agent_is_refused(host):
    same_folder = host.run(*host.agent.command, check=False)
    assert same_folder.returncode == 1
    assert "Another agent is using" in same_folder.stderr

    other = host.folder / "other.conf"
    other.write_text(host.config.read_text().replace("/state", "/other"))
    same_host = host.run(*host.agent.command[:-1], str(host.inside / other.name), check=False)
    assert same_host.returncode == 1
    assert "Another agent is running on this host" in same_host.stderr
