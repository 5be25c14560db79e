"""The time from making a tap to its first packet on another host: by the agent, and by hand.

Run as root: `python -m benchmarks.first_packet SWITCH TAPS`. It prints one `FirstPacket` as JSON.
"""

import fcntl
import os
import platform
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import click
import msgspec
from pyroute2 import IPRoute

from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError, Timing
from benchmarks.report import Report, Table, Verdict, number
from quantum.client import Json
from quantum.lab.cloud import Lab
from quantum.lab.guests import Guest
from quantum.lab.machines import Host
from quantum.model.resources import tap_name

TARGET_MS = 50
OPTIONS = [click.Option(["--taps"], type=click.IntRange(1, 400), default=50, help="Taps a switch.")]
PROBE_SECONDS = 0.001
REST_SECONDS = 0.1  # Between taps, so that none is timed against the work that the last one left.
GIVE_UP_SECONDS = 10
UPLINK, HAND_BRIDGE, HAND_VLAN = "eth1", "byhand", 4000
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000

Wire = Callable[[IPRoute, str], None]


class FirstPacket(OnSwitch, frozen=True):
    tunnelled: bool
    by_agent: Timing
    by_hand: Timing


def run(taps: int) -> Report:
    verdicts, rows = [], []
    for each in on_each_switch(FirstPacket, f"Timing {taps} new taps", taps):
        agent, hand = each.by_agent, each.by_hand
        label = each.label + ", over VXLAN" * each.tunnelled
        what, target = f"First packet, {label}", f"{TARGET_MS} ms, median"
        met = agent.median_ms <= TARGET_MS
        verdicts.append(Verdict(what, target, f"{agent.median_ms:.1f} ms", met))
        figures = (agent.median_ms, agent.p99_ms, hand.median_ms, hand.p99_ms)
        rows.append([label, str(agent.samples), *map(number, figures)])
    header = ["Switch", "Taps", "Agent: median", "p99", "By hand: median", "p99"]
    return Report(verdicts, [Table("A new tap's first packet, in ms.", header, rows)])


def measure(switch: str, taps: int) -> FirstPacket:
    with temporary_lab(switch) as lab:
        by_agent = _by_agent(lab, taps)
    with temporary_lab(switch) as lab:
        by_hand = _by_hand(lab, taps)
    return FirstPacket(switch, lab.datapath, platform.release(), not lab.vlans, by_agent, by_hand)


def _by_agent(lab: Lab, taps: int) -> Timing:
    near, far = lab.hosts
    network = lab.network("10.0.0.0/16")
    ports = [lab.port(network, near) for _ in range(taps)]
    # Once this later port is ACTIVE, its agent has heard of all the earlier ones.
    lab.guest(network, near)
    return _time_taps(near, ports, lab.guest(network, far), wire=lambda links, tap: None)


def _by_hand(lab: Lab, taps: int) -> Timing:
    """The least that joins a tap to a network: no event to wait for, no filter and no report."""
    near, far = lab.hosts
    for host in lab.hosts:
        strip(lab, host)
        _build_trunk(lab, host)
    network = lab.network("10.0.0.0/16")
    listener = lab.guest(lab.port(network, far), far, static=True, wait=False)
    add_by_hand(lab, far, listener.device)
    return _time_taps(near, [lab.port(network) for _ in range(taps)], listener, _wire_for(lab))


def strip(lab: Lab, host: Host) -> None:
    """Stop the agent and remove its rules. Open vSwitch is left one bridge, with a NORMAL flow."""
    host.agent.stop()
    host.run("nft", "flush", "ruleset")
    if lab.switch == "ovs":
        for bridge in host.run("ovs-vsctl", "list-br").stdout.split():
            host.run("ovs-vsctl", "del-br", bridge)
        datapath = ("set", "bridge", HAND_BRIDGE, f"datapath_type={lab.datapath}")
        host.run("ovs-vsctl", "add-br", HAND_BRIDGE, "--", *datapath)


def add_by_hand(lab: Lab, host: Host, device: str) -> None:
    host.call(_wire_once, _wire_for(lab), device)


def _wire_for(lab: Lab) -> Wire:
    return _add_to_ovs if lab.switch == "ovs" else _add_to_linux_bridge


def _build_trunk(lab: Lab, host: Host) -> None:
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "add-port", HAND_BRIDGE, UPLINK)
        return
    trunk = f"link {UPLINK} type vlan id {HAND_VLAN}"
    if not lab.vlans:
        (other,) = (each for each in lab.hosts if each != host)
        trunk = f"type vxlan id {HAND_VLAN} remote {other.address} dstport 4790"
    host.ip(
        f"link add {HAND_BRIDGE} up type bridge",
        f"link set {UPLINK} up",
        f"link add {HAND_BRIDGE}v up master {HAND_BRIDGE} {trunk}",
    )


def _add_to_ovs(links: IPRoute, tap: str) -> None:
    links.link("set", index=socket.if_nametoindex(tap), state="up")
    # The probes tell when ovs-vswitchd has acted, and sooner than ovs-vsctl would.
    command = ["ovs-vsctl", "--no-wait", "add-port", HAND_BRIDGE, tap, f"tag={HAND_VLAN}"]
    subprocess.run(command, check=True)


def _add_to_linux_bridge(links: IPRoute, tap: str) -> None:
    bridge = socket.if_nametoindex(HAND_BRIDGE)
    links.link("set", index=socket.if_nametoindex(tap), master=bridge, state="up")


def _wire_once(wire: Wire, device: str) -> None:
    with IPRoute() as links:
        wire(links, device)


def _time_taps(host: Host, ports: list[Json], listener: Guest, wire: Wire) -> Timing:
    seconds = []
    with ExitStack() as stack:  # The taps stay until the end, as guests' would.
        for port in ports:
            # A socket of its own, so that a straggler from the last tap cannot stop this clock.
            ear = stack.enter_context(listener.socket(socket.AF_INET, socket.SOCK_DGRAM))
            ear.bind((listener.address, 0))
            frame = udp_frame(port, listener.mac, *ear.getsockname())
            time.sleep(REST_SECONDS)
            name = tap_name(port["id"])
            seconds.append(host.call(_time_one_tap, stack, name, wire, frame, ear))
    return Timing.of(seconds)


def _time_one_tap(
    stack: ExitStack, name: str, wire: Wire, frame: bytes, ear: socket.socket
) -> float:
    """Act as a hypervisor and its guest: make the tap, then send until a frame is heard."""
    with IPRoute() as links:
        links.link("get", index=1)  # Its first request sets it up, which is not part of wiring.
        began = time.perf_counter()
        tap = make_tap(stack, name)
        wire(links, name)
        while time.perf_counter() - began < GIVE_UP_SECONDS:
            with suppress(OSError):  # A tap that is still down refuses frames.
                os.write(tap, frame)
            if select.select([ear], [], [], PROBE_SECONDS)[0]:
                return time.perf_counter() - began
    raise BenchError(f"No frame from {name} arrived in {GIVE_UP_SECONDS} s.")


def make_tap(stack: ExitStack, name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    stack.callback(os.close, tap)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    return tap


def udp_frame(port: Json, mac: str, address: str, udp_port: int) -> bytes:
    """An empty datagram from the port's own addresses. It is made here so that no ARP is needed."""
    addresses = socket.inet_aton(port["fixed_ips"][0]["ip_address"]) + socket.inet_aton(address)
    start = struct.pack("!BBHIBB", 0x45, 0, 28, 0, 64, socket.IPPROTO_UDP)
    checksum = -sum(struct.unpack("!9H", start + addresses)) % 0xFFFF
    ethernet = bytes.fromhex(f"{mac}{port['mac_address']}0800".replace(":", ""))
    udp = struct.pack("!4H", udp_port, udp_port, 8, 0)
    return ethernet + start + struct.pack("!H", checksum) + addresses + udp


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1], int(sys.argv[2]))).decode())
