"""How long `quantum why` takes, on a healthy path and on the faults that only silence shows.

Run as root: `python -m benchmarks.why SWITCH`. It prints one `Answers` as JSON.
"""

import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIGKILL

import click
import msgspec

from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError
from benchmarks.report import Report, Table, Verdict, number
from quantum.lab.cloud import Lab
from quantum.lab.places import Place
from quantum.model.diagnosis import Step

TARGET_SECONDS = 5
OPTIONS: list[click.Option] = []


class Answers(OnSwitch, frozen=True):
    seconds: dict[str, float]
    """By what was broken."""


class _Printed(msgspec.Struct):
    steps: list[Step]


def run() -> Report:
    runs = on_each_switch(Answers, "Timing quantum why")
    verdicts = []
    for each in runs:
        worst, target = max(each.seconds.values()), f"within {TARGET_SECONDS} s, longest"
        what = f"quantum why, {each.label}"
        verdicts.append(Verdict(what, target, f"{worst:.2f} s", worst <= TARGET_SECONDS))
    rows = [[fault, *(number(each.seconds[fault]) for each in runs)] for fault in runs[0].seconds]
    header = ["What is broken", *(each.label for each in runs)]
    return Report(verdicts, [Table("From the command's start to its end, in s.", header, rows)])


def measure(switch: str) -> Answers:
    with temporary_lab(switch) as lab:
        seconds = dict(_break_and_ask(lab))
    return Answers(switch, lab.datapath, platform.release(), seconds)


def _break_and_ask(lab: Lab) -> Iterator[tuple[str, float]]:
    lab.allow("tcp", (22, 22), "0.0.0.0/0")
    network = lab.trunk_network("10.0.0.0/24")
    lab.router(network)
    web, db = (lab.guest(network, host) for host in lab.hosts)
    floating = lab.floating_ip(web)
    across = web.port_id, "--from", db.port_id

    with web.socket(socket.AF_INET) as listener:
        listener.bind(("", 22))
        listener.listen()
        yield "Nothing", _time(lab, None, *across)
        with _dropping(web, "inet", "input", "tcp dport 22"):
            yield "The guest ignores the packet", _time(lab, "guest", *across)
        with _dropping(lab.trunk, "bridge", "forward"):
            yield "The trunk passes nothing", _time(lab, "trunk", *across)
        lab.outside.ip("link set eth0 arp off")
        yield "The external gateway is silent", _time(lab, "upstream", floating)
        web.host.agent.stop(SIGKILL)
        yield "The agent has just died", _time(lab, "host", *across)


@contextmanager
def _dropping(place: Place, family: str, hook: str, match: str = "") -> Iterator[None]:
    chain = f"chain c {{ type filter hook {hook} priority 0; {match} drop; }}"
    place.run("nft", f"table {family} cut {{ {chain}; }}")
    yield
    place.run("nft", f"delete table {family} cut")


def _time(lab: Lab, cause: str | None, *words: str) -> float:
    """The whole command, asked once. `cause` is the check that must be the first to fail."""
    command = [str(Path(sys.executable).with_name("quantum")), "why", *words, "--tcp=22", "--json"]
    env = os.environ | {"QUANTUM_URL": lab.url, "QUANTUM_TOKEN": lab.token}
    began = time.perf_counter()
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode != bool(cause):
        raise BenchError(f"quantum why exited with {done.returncode}:\n{done.stdout}")
    steps = msgspec.json.decode(done.stdout, type=_Printed).steps
    first = next((step.check for step in steps if step.result == "failed"), None)
    if first != cause or not (cause or all(step.result == "passed" for step in steps)):
        raise BenchError(f"quantum why should have found {cause or 'all sound'}:\n{done.stdout}")
    return seconds


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1])).decode())
