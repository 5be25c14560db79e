"""A host that no one has meddled with is cheap to audit, and one that has been is still mended."""

import math
import socket
import subprocess

import pytest

from quantum_agents import spaces
from quantum_agents.switches import fdb, links, programs
from quantum_agents.switches.firewalls import Firewalls
from quantum_agents.switches.local import Local
from quantum_agents.switches.nftables import Table
from quantum_agents.switches.ovs import openflow
from quantum_agents.switches.ovs.layout import Layout
from quantum_agents.switches.ovs.patches import Patches
from quantum_agents.switches.ovs.tables import LEARNED
from tests.support.waiting import wait_for


@pytest.fixture
def started(monkeypatch):
    """The programs that the agent's code has run."""
    commands, start = [], programs.Started

    def noting(*command):
        commands.append(command)
        return start(*command)

    monkeypatch.setattr(programs, "Started", noting)
    return commands


@pytest.fixture
def shell():
    """The test is in a network namespace of its own. This runs a command there."""
    with spaces.nameless():
        yield lambda line: subprocess.check_output(line, shell=True, text=True)


def test_nftables_is_listed_only_after_someone_elses_change(shell, started):
    table, other = (Table("inet", name, "set s { type mark; }") for name in ("one", "other"))
    firewalls = Firewalls()
    firewalls.problems(["qb*"])

    def audit():
        table.audit()
        firewalls.audit(hooked=True)

    table.commit()
    other.commit()
    audit()
    started.clear()
    for member in ("1", "2"):
        for each in (table, other):
            each.put("port", [("s", member)])
            each.commit()
        audit()
    assert started == []
    assert "elements = { 0x00000002 }" in shell("nft list table inet one")

    shell("nft flush set inet one s")
    table.put("another", [("s", "3")])
    table.commit()
    audit()
    assert not table.raised, "the agent's own change must not hide the one before it"
    shell("nft 'add chain inet other f { type filter hook forward priority 0; policy drop; }'")
    audit()
    assert len(firewalls.problems(["qb*"])) == 1


def test_a_rule_that_is_swapped_for_another_is_noticed(shell):
    table = Table("inet", "one", "set s { type mark; }")
    for chains in ({}, {"group": ["tcp dport 22 accept"]}):
        table.shape({}, chains)
        table.commit()
        table.audit()
    assert table.raised
    shell("nft 'flush chain inet one group; add rule inet one group accept'")
    table.audit()
    assert not table.raised


def test_a_small_change_that_fails_restores_the_table(shell):
    table = Table("inet", "one", "set s { type mark; }")
    table.commit()
    shell("nft flush ruleset")
    table.put("port", [("s", "1")])
    table.commit()
    assert "elements = { 0x00000001 }" in shell("nft list table inet one")


def test_an_earlier_agents_table_is_removed_and_then_costs_nothing(shell, started):
    shell("nft add table bridge quantum_patches")
    patches = Patches(Local({}), userspace=False)
    patches.commit()
    assert shell("nft list tables") == ""
    started.clear()
    patches.commit()
    assert started == []


def test_only_the_devices_that_have_pins_are_asked_for_their_entries(shell, monkeypatch):
    shell("ip link add switch up type bridge")
    for name in ("leg", "guest"):
        shell(f"ip link add {name} up master switch type veth")
        shell(f"bridge fdb add 02:00:00:00:00:0{len(name)} dev {name} master static sticky")
    leg, listed = links.Link(index=socket.if_nametoindex("leg"), name="leg"), []

    def noting(*request):
        listed.extend(messages := links.dump(*request))
        return messages

    monkeypatch.setattr(fdb, "dump", noting)
    entries = fdb.Fdb(links.Links())
    assert entries.read([leg]) == {leg.index}
    assert entries.held[leg.index] == {fdb.Entry("02:00:00:00:00:03")}
    assert {fdb._parsed(message)[0] for message in listed} == {leg.index}


@pytest.fixture
def path(lab, host, undo):
    """The OpenFlow socket of a bridge that no agent keeps."""
    settings = ("set", "bridge", "br0", f"datapath_type={lab.datapath}", "fail_mode=secure")
    host.run("ovs-vsctl", "add-br", "br0", "--", *settings)
    undo.callback(host.run, "ovs-vsctl", "del-br", "br0")
    return host.holder.proc / "root/run/openvswitch/br0.mgmt"


@pytest.mark.wire
@pytest.mark.ovs
@pytest.mark.parametrize("killed", [False, True])
def test_a_change_of_flows_starts_a_program_only_if_none_waits(host, path, started, killed):
    flows, layout = openflow.OpenFlow(path), Layout(userspace=False)
    flows.send(layout)
    waiting = flows.get_ready()
    assert flows.get_ready() is waiting
    if killed:
        with waiting._process as process:
            process.kill()
    started.clear()
    layout.set_metadata(["198.19.0.1"])
    flows.send(layout)
    assert len(started) == killed
    assert "198.19.0.1" in host.run("ovs-ofctl", "dump-flows", "br0").stdout


@pytest.mark.wire
@pytest.mark.ovs
def test_flows_are_compared_only_after_someone_elses_change(host, path, started, monkeypatch):
    monkeypatch.setattr(openflow, "_AUDIT_SHARE", math.inf)
    layout = Layout(userspace=False)
    openflow.OpenFlow(path).send(layout)
    flows = openflow.OpenFlow(path)

    def audit_is_free():
        started.clear()
        flows.audit(layout)
        return flows.in_step and not started

    def audit_finds_damage():
        flows.audit(layout)
        return not flows.in_step

    def mend():
        flows.send(layout)
        wait_for(audit_is_free, "an audit that runs no program")

    assert flows.connected()
    mend()
    host.run("ovs-ofctl", "add-flow", "br0", f"table={LEARNED},actions=drop")
    for addresses in (["198.19.0.1", "198.19.0.2"], ["198.19.0.3"]):
        layout.set_metadata(addresses)
        flows.send(layout)
    wait_for(lambda: flows.connected() and flows._monitor.as_expected, "word of its own changes")
    assert audit_is_free()

    for verb, flow in (
        ("add-flow", "table=200,actions=drop"),
        ("mod-flows", "ip,nw_dst=198.19.0.3,table=10,actions=normal"),
        ("del-flows", "ip,nw_dst=198.19.0.3"),
    ):
        host.run("ovs-ofctl", verb, "br0", flow)
        wait_for(audit_finds_damage, f"{verb} to be noticed")
        mend()
