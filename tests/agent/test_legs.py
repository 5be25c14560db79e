"""Services' legs on the switch. The plans are the test's own, so that no service takes part."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from quantum.lab.machines import METADATA_ADDRESS
from quantum.lab.processes import wait_until
from quantum.model import Segment
from quantum.model.hoststate import HostNetwork
from quantum_agents.service import leg_name
from quantum_agents.switch import HEARTBEAT_PREFIX, Plan, Wiring
from tests.agent.devices import BROADCAST, frame, misses, reaches, udp
from tests.agent.samples import uuid

PINNED, FORGED, ROUTER = "fa:16:3f:00:00:01", "02:00:00:00:99:99", "02:00:00:00:00:01"
MINE, NEIGHBOURS = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"


def network(number, physical_network):
    segment = Segment(id=uuid(number), network_type="flat", physical_network=physical_network)
    fields = {"mtu": 1500, "admin_state_up": True, "metadata_address": METADATA_ADDRESS}
    return HostNetwork(id=segment.id, network_id=segment.id, segment=segment, **fields)


RED, BLUE = network(1, "physnet1"), network(2, "public")


def wiring(mac, on=RED, **more):
    return Wiring(port_id="port", mac_address=mac, segment=on.segment, mtu=1500, **more)


@pytest.fixture
def lab(each_lab):
    return each_lab


@pytest.fixture
def wire(host, undo):
    """Takes the agent's place, and wires devices as told."""
    host.agent.stop()
    script = Path(__file__).with_name("obedient.py").read_text()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", script, host.agent.command[-1]]
    switch = undo.enter_context(host.popen(*command, **pipes))
    undo.enter_context(closing(switch.stdin))

    def apply(devices):
        plan = Plan(networks={RED.id: RED, BLUE.id: BLUE}, devices=devices)
        switch.stdin.write(msgspec.json.encode(plan) + b"\n")
        switch.stdin.flush()
        assert switch.stdout.readline() == b"True\n"

    return apply


def carried(sender, receiver, address, seconds=20, **header):
    """The MAC with which an IPv4 packet for `address` arrives, if it does."""
    packet = udp("10.0.0.9", address, 5000)
    packet = packet[:-8] + os.urandom(2) + packet[-6:]  # A source port to know it by.

    def arrived():
        sender.send(frame(packet, ethertype=0x800, **header))
        heard = receiver.heard()
        return packet in heard and heard[heard.index(packet) - 14 :][:6].hex(":")

    found = []
    wait_until(lambda: found.append(arrived()) or found[-1], seconds)
    return found[-1] or None


def test_pins_forgeries_heartbeats_and_diversions(lab, host, tap, nic, wire):
    names = ["tap-mine", "tap-neighbour", "tap-blue", leg_name("pinned"), leg_name("plain")]
    mine, neighbour, blue, pinned, plain = (tap(host, name) for name in names)
    wirings = [wiring(MINE), wiring(NEIGHBOURS), wiring(PINNED, BLUE)]
    wirings += [wiring(PINNED, leg=True), wiring("", leg=True)]
    devices = dict(zip(names, wirings, strict=True))
    wire(devices)
    trunk = nic(lab.trunk, host.name)

    def pin_holds():
        assert reaches(trunk, mine, source=PINNED)  # Another host's, which teaches nothing.
        assert reaches(mine, pinned, source=MINE, to=PINNED)
        return misses(mine, trunk, neighbour, plain, source=MINE, to=PINNED)

    assert pin_holds()
    assert reaches(pinned, trunk, source=FORGED)
    assert misses(mine, trunk, neighbour, pinned, plain, source=PINNED)
    assert reaches(blue, nic(lab.public_switch, host.name), source=PINNED)
    assert misses(blue, pinned, plain, source=PINNED)

    # A guest may use other MACs, but never towards a service, here or on another host.
    assert reaches(mine, plain, source=MINE)
    assert reaches(mine, trunk, source=FORGED)
    for source in (FORGED, NEIGHBOURS):
        for to in (BROADCAST, PINNED):
            assert misses(mine, pinned, plain, source=source, to=to)
    assert carried(mine, neighbour, METADATA_ADDRESS, source=MINE)
    assert not carried(mine, neighbour, METADATA_ADDRESS, 0.2, source=FORGED)
    assert reaches(trunk, plain, source=FORGED)
    assert misses(trunk, pinned, plain, source=MINE)

    heart = f"{HEARTBEAT_PREFIX}:00:00:01"
    assert reaches(plain, trunk, source=heart)
    assert reaches(trunk, plain, source=heart)
    assert misses(trunk, mine, source=heart)
    assert misses(mine, trunk, plain, source=heart)

    if lab.switch == "ovs":
        host.run("ovs-ofctl", "del-flows", "br-int", "table=32")
    else:
        host.run("bridge", "fdb", "del", PINNED, "dev", pinned.name, "master")
    changes = {"divert_to": PINNED, "undiverted": ("10.0.0.0/24",), "resident": False}
    wire(devices | {mine.name: replace(devices[mine.name], **changes)})
    assert reaches(trunk, plain, source=MINE)  # It is about to move here, and runs elsewhere.
    assert pin_holds()
    assert carried(mine, pinned, "198.51.100.1", source=MINE, to=ROUTER) == PINNED
    assert not carried(mine, plain, "198.51.100.2", 0.2, source=MINE, to=ROUTER)
    assert carried(mine, plain, "10.0.0.1", source=MINE, to=ROUTER) == ROUTER
    assert carried(mine, plain, "255.255.255.255", source=MINE) == BROADCAST
    assert carried(neighbour, plain, "198.51.100.3", source=NEIGHBOURS, to=ROUTER) == ROUTER
    assert reaches(mine, plain, source=MINE, to=ROUTER)

    wire(devices | {pinned.name: wiring("", leg=True)})
    assert carried(mine, plain, "198.51.100.4", source=MINE, to=ROUTER) == ROUTER
    assert reaches(mine, trunk, source=MINE, to=PINNED)
    assert reaches(mine, trunk, source=PINNED)
