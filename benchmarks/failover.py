"""How long a guest's floating IP is silent when the active host of its `ha` router loses power.

Run as root: `python -m benchmarks.failover SWITCH KILLS`. It prints one `Outage` as JSON.
"""

import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import IO

import click
import msgspec

from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError, Timing
from benchmarks.report import Report, Table, Verdict, number
from quantum.client import Json
from quantum.lab.cloud import Lab
from quantum.lab.processes import wait_until

TARGET_MS = 1000
OPTIONS = [
    click.Option(["--kills"], type=click.IntRange(1, 100), default=10, help="Failovers a switch.")
]
PROBE_SECONDS = 0.005
GIVE_UP_SECONDS = 60
STEADY_SECONDS = 3  # Of replies, after each event. A host that returns has stood by for 2 of them.


class Outage(OnSwitch, frozen=True):
    on_death: Timing
    longest_ms: float
    on_return_ms: float


def run(kills: int) -> Report:
    verdicts, rows = [], []
    for each in on_each_switch(Outage, f"Killing a router's active host {kills} times", kills):
        worst, target = each.longest_ms, f"under {TARGET_MS:,} ms, longest"
        what = f"Failover, {each.label}"
        verdicts.append(Verdict(what, target, f"{number(worst)} ms", worst < TARGET_MS))
        figures = (each.on_death.median_ms, worst, each.on_return_ms)
        rows.append([each.label, str(each.on_death.samples), *map(number, figures)])
    header = ["Switch", "Kills", "Host dies: median", "longest", "Returns: longest"]
    return Report(verdicts, [Table("How long traffic stops, in ms.", header, rows)])


def measure(switch: str, kills: int) -> Outage:
    with temporary_lab(switch, hosts=3, network_hosts=["host2", "host3"]) as lab:
        lab.allow("icmp", source="0.0.0.0/0")
        network = lab.network("10.0.0.0/24")
        router = lab.router(network, distributed=False, ha=True)
        address = lab.floating_ip(lab.guest(network, lab.hosts[0]))
        deaths, returns = [], []
        for _ in range(kills):
            active = lab.host(_active_host(lab, router))
            deaths.append(_longest_silence(lab, address, active.stop))
            returns.append(_longest_silence(lab, address, active.start))
    longest = (max(deaths) * 1000, max(returns) * 1000)
    return Outage(switch, lab.datapath, platform.release(), Timing.of(deaths), *longest)


def _active_host(lab: Lab, router: Json) -> str:
    """Once the other is standing by."""
    hosts: dict[str, str] = {}

    def settled() -> bool:
        agents = lab.api.request("GET", f"/routers/{router['id']}/l3-agents", reply=dict)["agents"]
        hosts.clear()
        hosts.update((agent["ha_state"], agent["host"]) for agent in agents)
        return hosts.keys() == {"active", "standby"}

    if not wait_until(settled, GIVE_UP_SECONDS):
        raise BenchError(f"The router has no active host with a standby, but {hosts}.")
    return hosts["active"]


def _longest_silence(lab: Lab, address: str, event: Callable[[], None]) -> float:
    """The longest time between two replies to outside's pings, around the event."""
    command = ["ping", "-nD", "-i", str(PROBE_SECONDS), "-w", str(3 * GIVE_UP_SECONDS), address]
    with (
        tempfile.NamedTemporaryFile() as output,
        lab.outside.popen(*command, stdout=output) as ping,
    ):
        try:
            _await_replies(output, 0.2)
            event()
            return max(b - a for a, b in pairwise(_await_replies(output, STEADY_SECONDS)))
        finally:
            ping.kill()


def _await_replies(output: IO[bytes], seconds: float) -> list[float]:
    """When each reply came, once they have gone on for so much longer."""

    def times() -> list[float]:
        text = Path(output.name).read_bytes()
        return [float(stamp) for stamp in re.findall(rb"\[([\d.]+)\] \d+ bytes from", text)]

    goal = time.time() + seconds
    for _ in range(GIVE_UP_SECONDS):
        time.sleep(1)  # Reading more often would take the CPU from what is being measured.
        if (seen := times()) and seen[-1] > goal:
            return seen
    raise BenchError(f"The floating IP did not answer for {GIVE_UP_SECONDS} s.")


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1], int(sys.argv[2]))).decode())
