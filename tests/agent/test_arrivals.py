"""How guests come to a host: plugged by order, found unasked, or moved."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.errors import VifPlugFailed
from quantum.lab.probes import ping
from quantum.model.resources import tap_name
from tests.agent.devices import configurations, frame, joined, links, misses, reaches
from tests.lab.users import guest_ports
from tests.support.waiting import wait_for

pytestmark = pytest.mark.wire

RARP = 0x8035


@pytest.fixture
def plug(lab, host, undo):
    def make(network, **fields):
        vif = lab.api.create("vif", fields, instance="vm", host=host.name, network_id=network["id"])
        undo.callback(lab.api.delete, "vif", vif["id"])
        return vif

    return make


def test_noop_answers_when_the_host_is_ready(lab, host, red, far, plug, tap, nic):
    vif = plug(red, hypervisor="noop")
    described = json.loads(vif["nic_description"])
    assert (vif["live"], described["mac_address"]) == (False, vif["mac_address"])
    assert described["bridge"] in links(host)
    assert joined(tap(host, vif["device"]), nic(far))


@pytest.mark.vlans
def test_a_host_that_cannot_be_ready_fails_the_plug_with_its_reason(lab, plug):
    with pytest.raises(VifPlugFailed, match="MTU, 9000, is above"):
        plug(lab.network(mtu=9000), hypervisor="noop")
    assert (guest_ports(lab), lab.api.list("vif")) == ([], [])


def test_an_order_outlasts_its_agent_but_is_never_saved(lab, host, red, far, plug, undo):
    host.run("ip", "netns", "add", "vm")
    undo.callback(host.run, "ip", "netns", "del", "vm")
    host.agent.stop(signal.SIGKILL)
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(plug, red)
        wait_for(lambda: lab.api.list("vif"), "the order")
        host.agent.start()
        assert ping(far, request.result()["fixed_ips"][0]["ip_address"])
    plug(red)
    assert "instance" not in (host.state_dir / "state.jsonl").read_text()


def heard_from(lab, host, guest, mac):
    def reported():
        guest.send(frame(bytes(46), source=mac))
        return mac in [stray["mac_address"] for stray in configurations(lab, host)["strays"]]

    wait_for(reported, f"the agent to hear {mac}")


def test_plain_qemus_guest_is_adopted_by_its_first_frame(lab, host, red, near, far, vnet, nic):
    port, peer = lab.port(red), nic(far)
    lab.api.update("network", red["id"], adoptable=True)
    guest = vnet(host, "tap0", near.vif.bridge)
    assert reaches(guest, peer, source=port["mac_address"])
    assert lab.wait_for_port(port["id"], "ACTIVE")["binding:host_id"] == host.name
    assert joined(guest, peer)

    host.agent.restart()
    assert joined(guest, peer)
    guest.close()
    again = vnet(host, "tap1", near.vif.bridge)
    assert reaches(again, peer, source=port["mac_address"])


def test_a_guest_cannot_talk_its_way_into_a_port(lab, host, red, near, vnet, nic):
    blue = lab.guest(lab.network(), host)
    idle, peers = lab.port(red, host), (nic(near), nic(blue))
    lab.api.wait_for(idle["id"], "ready")
    for name, bridge, mac in [
        ("tap0", blue.vif.bridge, idle["mac_address"]),
        ("tap1", near.vif.bridge, near.mac),
    ]:
        heard_from(lab, host, guest := vnet(host, name, bridge), mac)
        assert misses(guest, *peers, source=mac)
    statuses = [lab.api.get("port", id)["status"] for id in (idle["id"], near.port_id)]
    assert statuses == ["DOWN", "ACTIVE"]


@pytest.mark.vlans
def test_frames_follow_a_silent_guest_when_its_binding_is_activated(lab, red, near, far, tap, nic):
    source, target = lab.hosts
    port = lab.port(red, source)
    mac, bindings = port["mac_address"], f"/ports/{port['id']}/bindings"
    peers, trunk = (nic(near), nic(far)), nic(lab.trunk, target.name)
    lab.api.request("POST", bindings, {"binding": {"host": target.name}}, reply=dict)
    old, new = (tap(host, tap_name(port["id"])) for host in lab.hosts)
    for host in lab.hosts:
        lab.api.wait_for(port["id"], "active", host=host.name)

    def announcements():
        return [
            seen.vlan for seen in trunk.frames() if (seen.ethertype, seen.source) == (RARP, mac)
        ]

    for peer in peers:
        assert reaches(old, peer, source=mac)
        assert reaches(peer, old, to=mac)
    assert not announcements()
    lab.api.request("PUT", f"{bindings}/{target.name}/activate", reply=dict)
    assert all(reaches(peer, new, to=mac) for peer in peers)
    assert announcements() == [red["provider:segmentation_id"]]
