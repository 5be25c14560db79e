"""From one call that gives a namespace a NIC to its first packet: by Quantum, and by CNI.

Run as root: `python -m benchmarks.plug SWITCH PLUGS`. It prints one `Plugs` as JSON.
"""

import json
import platform
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import click
import msgspec

from benchmarks.first_packet import GIVE_UP_SECONDS, PROBE_SECONDS, REST_SECONDS
from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError, Timing
from benchmarks.report import Report, Table, Verdict, number
from quantum.client import Json
from quantum.lab import linux
from quantum.lab.cloud import Lab
from quantum.lab.guests import Guest
from quantum.lab.places import Place

T = TypeVar("T")

TARGET_RATIO = 5
OPTIONS = [
    click.Option(["--plugs"], type=click.IntRange(1, 400), default=30, help="Plugs a switch.")
]
CNI_PLUGINS = Path("/usr/lib/cni")
NEWCOMER = "newcomer"
WARM_UP = 2


class Plugs(OnSwitch, frozen=True):
    by_quantum: Timing
    by_cni: Timing


class Neighbour(NamedTuple):
    """A guest that is on the network already."""

    address: str
    open_socket: Callable[[], socket.socket]


class QuantumHost:
    def __init__(self, lab: Lab, network: Json, neighbour: Guest) -> None:
        self._api, self._host = lab.api, neighbour.host
        self._vif = {"instance": NEWCOMER, "host": self._host.name, "network_id": network["id"]}
        self._neighbour = Neighbour(
            neighbour.address, lambda: neighbour.socket(socket.AF_INET, socket.SOCK_DGRAM)
        )

    def time_one(self) -> float:
        """Afterwards the host is as it was."""
        made: Json = {}
        with _newcomer(self._host, self._neighbour) as ends:
            seconds = _until_heard(lambda: made.update(self._api.create("vif", self._vif)), *ends)
            self._api.delete("vif", made["id"])
        time.sleep(seconds)  # The switch may take as long to finish removing it.
        return seconds


class CniHost:
    """A place of its own, where no agent or switch spends time on the plugin's devices."""

    def __init__(self, lab: Lab) -> None:
        if not (CNI_PLUGINS / "bridge").exists():
            raise BenchError(f"{CNI_PLUGINS} has no bridge plugin. Run `scripts/setup.sh bench`.")
        self._place = place = Place(lab.management.folder.with_name("cni"), lab.management)
        place.open()
        ipam = {"type": "host-local", "subnet": "10.0.0.0/16", "dataDir": str(place.inside)}
        config = {"cniVersion": "1.0.0", "name": "bench", "type": "bridge", "ipam": ipam}
        self._config = json.dumps(config)
        place.run("ip", "netns", "add", "neighbour")
        (given,) = json.loads(_from(place, lambda: self._run("ADD", "neighbour")))["ips"]
        address = given["address"].partition("/")[0]
        self._neighbour = Neighbour(address, lambda: place.call(_socket_in, "neighbour"))

    def time_one(self) -> float:
        with _newcomer(self._place, self._neighbour) as ends:
            add = partial(self._run, "ADD", NEWCOMER)
            seconds = _from(self._place, partial(_until_heard, add, *ends))
            _from(self._place, lambda: self._run("DEL", NEWCOMER))
        return seconds

    def _run(self, command: str, guest: str) -> str:
        settings = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": guest,
            "CNI_NETNS": f"/run/netns/{guest}",
            "CNI_IFNAME": "eth0",
            "CNI_PATH": str(CNI_PLUGINS),
        }
        done = subprocess.run(
            CNI_PLUGINS / "bridge", input=self._config, env=settings, capture_output=True, text=True
        )
        if done.returncode:
            raise BenchError(f"CNI's {command} failed: {done.stdout}{done.stderr}")
        return done.stdout


def run(plugs: int) -> Report:
    verdicts, rows = [], []
    for each in on_each_switch(Plugs, f"Plugging {plugs} guests, beside CNI,", plugs):
        ours, theirs = each.by_quantum, each.by_cni
        ratio, target = ours.median_ms / theirs.median_ms, f"within {TARGET_RATIO}x CNI's bridge"
        what = f"One-call plug, {each.label}"
        verdicts.append(Verdict(what, target, f"{ratio:.1f}x", ratio <= TARGET_RATIO))
        figures = (ours.median_ms, ours.p99_ms, theirs.median_ms, theirs.p99_ms)
        rows.append([each.label, str(ours.samples), *map(number, figures)])
    header = ["Switch", "Plugs", "Quantum: median", "p99", "CNI: median", "p99"]
    return Report(verdicts, [Table("From the call to the first packet, in ms.", header, rows)])


def measure(switch: str, plugs: int) -> Plugs:
    with temporary_lab(switch, hosts=1) as lab:
        network = lab.network("10.0.0.0/16")
        ours, theirs = QuantumHost(lab, network, lab.guest(network, lab.hosts[0])), CniHost(lab)
        turns = [(ours.time_one(), theirs.time_one()) for _ in range(WARM_UP + plugs)]
    by_quantum, by_cni = map(Timing.of, zip(*turns[WARM_UP:], strict=True))
    return Plugs(switch, lab.datapath, platform.release(), by_quantum, by_cni)


@contextmanager
def _newcomer(host: Place, neighbour: Neighbour) -> Iterator[tuple[socket.socket, socket.socket]]:
    """Makes an empty namespace. Gives a socket there, and one of the neighbour's."""
    host.run("ip", "netns", "add", NEWCOMER)
    with host.call(_socket_in, NEWCOMER) as mouth, neighbour.open_socket() as ear:
        ear.bind((neighbour.address, 0))
        time.sleep(REST_SECONDS)
        yield mouth, ear
    host.run("ip", "netns", "del", NEWCOMER)


def _socket_in(name: str) -> socket.socket:
    with Path("/run/netns", name).open("rb") as namespace:
        linux.setns(namespace.fileno())
    return socket.socket(socket.AF_INET, socket.SOCK_DGRAM)


def _from(host: Place, work: Callable[[], T]) -> T:
    """Programs that the work starts are the host's."""

    def enter_and_work() -> T:
        host.enter(children=True)
        return work()

    return linux.on_own_thread(enter_and_work)


def _until_heard(plug: Callable[[], object], mouth: socket.socket, ear: socket.socket) -> float:
    """As a runtime does, it lets the guest speak once the call has returned."""
    heard = select.poll()  # On a full host, descriptors are too high for `select`.
    heard.register(ear, select.POLLIN)
    began = time.perf_counter()
    plug()
    while time.perf_counter() - began < GIVE_UP_SECONDS:
        mouth.sendto(b"", ear.getsockname())
        if heard.poll(PROBE_SECONDS * 1000):
            return time.perf_counter() - began
    raise BenchError(f"No packet from a new guest arrived in {GIVE_UP_SECONDS} s.")


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1], int(sys.argv[2]))).decode())
