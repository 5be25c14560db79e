"""What one more plug costs on a host that has many guests, and what that host uses when idle.

Run as root: `python -m benchmarks.full_host SWITCH PORTS SECONDS`. It prints a `FullHost` as JSON.
"""

import platform
import resource
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

import click
import msgspec

from benchmarks.first_packet import make_tap
from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError, Timing, cpu_seconds, first_process, running
from benchmarks.plug import WARM_UP, QuantumHost
from benchmarks.report import Report, Table, Verdict, number
from quantum.client import Json
from quantum.lab.cloud import Lab
from quantum.model.resources import tap_name
from quantum_agents.audits import AUDIT_SECONDS
from quantum_agents.switches.shield import PORT_GROUP

TARGET_RATIO, TARGET_SHARE = 1.5, 0.01
OPTIONS = [
    click.Option(
        ["--host-ports"], type=click.IntRange(20, 4000), default=1000, help="Ports on a full host."
    ),
    click.Option(
        ["--idle"], type=click.IntRange(5, 600), default=15, help="Seconds to watch it idle."
    ),
]
FEW, NETWORKS, PLUGS, BULK = 9, 8, 15, 100
WIRING_SECONDS = 300
AGENT = "quantum agent"
OTHERS = ("dnsmasq", "ovs-vswitchd", "ovsdb-server")


class Next(msgspec.Struct, frozen=True):
    timing: Timing
    agent_ms: float
    """Of CPU, for a plug and its unplug."""


class FullHost(OnSwitch, frozen=True):
    few: Next
    many: Next
    idle: dict[str, float]
    """Each program's share of a core."""


def run(host_ports: int, idle: int) -> Report:
    verdicts, plugs, shares = [], [], []
    size = f"{host_ports:,}"
    for each in on_each_switch(FullHost, f"Filling a host with {size} ports", host_ports, idle):
        few, many = each.few, each.many
        ratio, share = many.timing.median_ms / few.timing.median_ms, each.idle[AGENT]
        what, target = f"Plug after {size}, {each.label}", f"at most {TARGET_RATIO}x the tenth"
        verdicts.append(Verdict(what, target, f"{ratio:.2f}x", ratio <= TARGET_RATIO))
        what, target = (
            f"Idle agent with {size}, {each.label}",
            f"under {TARGET_SHARE:.0%} of a core",
        )
        verdicts.append(Verdict(what, target, f"{share:.2%}", share < TARGET_SHARE))
        figures = (few.timing.median_ms, many.timing.median_ms, few.agent_ms, many.agent_ms)
        plugs.append([each.label, *map(number, figures)])
        used = (each.idle.get(name) for name in (AGENT, *OTHERS))
        shares.append([each.label, *("" if one is None else f"{one:.2%}" for one in used)])
    header = ["Switch", "Median: tenth", f"after {size}", "Agent's CPU: tenth", f"after {size}"]
    return Report(
        verdicts,
        [
            Table("One more plug, in ms.", header, plugs),
            Table("Idle, as a share of one core.", ["Switch", "Agent", *OTHERS], shares),
        ],
    )


def measure(switch: str, ports: int, idle_seconds: int) -> FullHost:
    # This process holds every tap, and ovs-vswitchd, which inherits the limit, a socket for each.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as taps, temporary_lab(switch, hosts=1) as lab:
        (host,) = lab.hosts
        networks = [lab.network(f"10.{n}.0.0/16") for n in range(NETWORKS)]
        plugger = QuantumHost(lab, networks[0], lab.guest(networks[0], host))
        _fill(lab, taps, networks, FEW - 1)
        root = first_process(host.agent.proc)
        programs = {name: pids for name in (AGENT, *OTHERS) if (pids := running(name, root))}
        few = _time_plugs(plugger, programs[AGENT])
        _fill(lab, taps, networks, ports - FEW)
        many = _time_plugs(plugger, programs[AGENT])
        time.sleep(AUDIT_SECONDS + 1)  # The first audit after a flood of changes checks them all.
        idle = _shares(programs, idle_seconds)
        if len(active := lab.api.list("port", status="ACTIVE", device_owner="")) != ports:
            raise BenchError(f"Only {len(active)} of the {ports} ports are still ACTIVE.")
        for part in reversed(host.parts):
            part.stop(signal.SIGKILL)
        host.ip(f"link del group {PORT_GROUP}")  # One by one, each would wait for the kernel.
    return FullHost(switch, lab.datapath, platform.release(), few, many, idle)


def _fill(lab: Lab, taps: ExitStack, networks: Sequence[Json], count: int) -> None:
    (host,) = lab.hosts
    for start in range(0, count, BULK):
        wanted = [
            {"network_id": networks[n % len(networks)]["id"], "binding:host_id": host.name}
            for n in range(start, min(start + BULK, count))
        ]
        ports = lab.api.request("POST", "/ports", {"ports": wanted}, reply=dict)["ports"]
        host.call(_make_taps, taps, ports)
        for port in ports:
            lab.wait_for_port(port["id"], "ACTIVE", WIRING_SECONDS)


def _make_taps(taps: ExitStack, ports: Sequence[Json]) -> None:
    for port in ports:
        make_tap(taps, tap_name(port["id"]))


def _time_plugs(plugger: QuantumHost, agent: Sequence[int]) -> Next:
    for _ in range(WARM_UP):
        plugger.time_one()
    before = cpu_seconds(agent)
    timing = Timing.of(plugger.time_one() for _ in range(PLUGS))
    return Next(timing, (cpu_seconds(agent) - before) * 1000 / PLUGS)


def _shares(programs: dict[str, list[int]], seconds: float) -> dict[str, float]:
    before = {name: cpu_seconds(pids) for name, pids in programs.items()}
    time.sleep(seconds)
    return {name: (cpu_seconds(pids) - before[name]) / seconds for name, pids in programs.items()}


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1], *map(int, sys.argv[2:4]))).decode())
