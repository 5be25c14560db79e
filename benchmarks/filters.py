"""What security groups cost: TCP beside a bare bridge, and a new member beside a small group's.

Run as root: `python -m benchmarks.filters SWITCH`. It prints one `FilterCost` as JSON.
"""

import platform
import select
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import click
import msgspec

from benchmarks.first_packet import (
    GIVE_UP_SECONDS,
    HAND_BRIDGE,
    PROBE_SECONDS,
    add_by_hand,
    strip,
    udp_frame,
)
from benchmarks.labs import OnSwitch, on_each_switch, temporary_lab
from benchmarks.measuring import BenchError, Timing, cpu_seconds, first_process
from benchmarks.report import Report, Table, Verdict, number
from quantum.client import Json
from quantum.lab.cloud import Lab
from quantum.lab.guests import Guest

TARGET_SHARE, TARGET_RATIO = 0.8, 1.5
OPTIONS: list[click.Option] = []
SMALL, LARGE = 10, 1000
ROUNDS, STREAM_SECONDS = 5, 0.4
JOINS = 30
AUDITED = 3  # The dearest joins are left out: the agent's periodic audit falls in about so many.
REST_SECONDS = 0.04  # For the host to finish with one change before the next.
TCP_PORT, BULK = 5001, 100


class Throughput(msgspec.Struct, frozen=True):
    """Medians, in Mbit/s."""

    bare: float
    one_filter: float
    two_filters: float


class Join(msgspec.Struct, frozen=True):
    cpu_ms: float
    until_heard: Timing


class FilterCost(OnSwitch, frozen=True):
    tcp: Throughput
    small: Join
    large: Join


def run() -> Report:
    costs = on_each_switch(FilterCost, "Measuring security groups")
    verdicts = []
    for cost in costs:
        share, target = cost.tcp.one_filter / cost.tcp.bare, f"{TARGET_SHARE:.0%} of bare"
        what = f"Filtered TCP, {cost.label}"
        verdicts.append(Verdict(what, target, f"{share:.0%}", share >= TARGET_SHARE))
    for cost in costs:
        ratio = cost.large.cpu_ms / cost.small.cpu_ms
        what = f"Join a group of {LARGE:,}, {cost.label}"
        target = f"at most {TARGET_RATIO}x one of {SMALL}"
        verdicts.append(Verdict(what, target, f"{ratio:.2f}x", ratio <= TARGET_RATIO))
    return Report(verdicts, [_stream_table(costs), _join_table(costs)])


def _stream_table(costs: list[FilterCost]) -> Table:
    linux = next(cost.tcp.bare for cost in costs if cost.switch == "linuxbridge")
    rows = []
    for cost in costs:
        tcp = cost.tcp
        figures = (tcp.bare, tcp.one_filter, tcp.two_filters)
        rows.append([cost.label, *map(number, figures), f"{tcp.one_filter / linux:.0%}"])
    header = ["Switch", "Bare", "One filtered", "Both filtered", "One, of a bare Linux bridge"]
    return Table("TCP between two guests of a host, in Mbit/s.", header, rows)


def _join_table(costs: list[FilterCost]) -> Table:
    rows = []
    for cost in costs:
        both = (cost.small, cost.large)
        figures = (*(join.cpu_ms for join in both), *(join.until_heard.median_ms for join in both))
        rows.append([cost.label, *map(number, figures)])
    sizes = (f"{what}: {size:,}" for what in ("CPU", "Until let in") for size in (SMALL, LARGE))
    caption = "A port joins a remote group: what it costs a host, in ms."
    return Table(caption, ["Switch", *sizes], rows)


def measure(switch: str) -> FilterCost:
    with temporary_lab(switch, hosts=1) as lab:
        network, host = lab.network("10.0.0.0/16"), lab.hosts[0]
        group = lab.api.create("security_group", name="bench")["id"]
        rule = {"security_group_id": group, "direction": "ingress"}
        ports = {"port_range_min": TCP_PORT, "port_range_max": TCP_PORT}
        lab.api.create("security_group_rule", rule | ports, protocol="tcp")
        lab.api.create("security_group_rule", rule, protocol="udp", remote_group_id=group)
        receiver, filtered = (
            lab.guest(lab.port(network, host, security_groups=[group]), host, static=True)
            for _ in range(2)
        )
        plain = lab.guest(lab.port(network, host, port_security_enabled=False), host, static=True)
        with temporary_lab(switch, hosts=1) as other:
            pairs = [_bare_pair(other), (plain, receiver), (filtered, receiver)]
            # In turns, so that whatever else the machine is doing falls on all alike.
            rounds = [[_stream(*pair) for pair in pairs] for _ in range(ROUNDS)]
        tcp = Throughput(*map(statistics.median, zip(*rounds, strict=True)))
        small, large = (_joins(lab, network, group, n, plain, receiver) for n in (SMALL, LARGE))
        return FilterCost(switch, lab.datapath, platform.release(), tcp, small, large)


def _bare_pair(lab: Lab) -> tuple[Guest, Guest]:
    """Two guests on a bridge with no rules, on a host with no agent."""
    network, host = lab.network("10.0.0.0/16"), lab.hosts[0]
    strip(lab, host)
    if lab.switch != "ovs":
        host.ip(f"link add {HAND_BRIDGE} up type bridge")
    one, other = (
        lab.guest(lab.port(network, host), host, static=True, wait=False) for _ in range(2)
    )
    for guest in (one, other):
        add_by_hand(lab, host, guest.device)
    return one, other


def _stream(sender: Guest, receiver: Guest) -> float:
    """Mbit/s of one TCP connection, as its receiver counts them."""

    def send() -> None:
        block, end = bytes(1 << 17), time.perf_counter() + STREAM_SECONDS
        while time.perf_counter() < end:
            client.sendall(block)
        client.shutdown(socket.SHUT_WR)

    with receiver.socket() as listener, sender.socket() as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((receiver.address, TCP_PORT))
        listener.listen()
        client.settimeout(GIVE_UP_SECONDS)
        client.connect(listener.getsockname())
        with listener.accept()[0] as server, ThreadPoolExecutor(1) as pool:
            server.settimeout(GIVE_UP_SECONDS)
            room, total, began = bytearray(1 << 20), 0, time.perf_counter()
            sending = pool.submit(send)
            while size := server.recv_into(room):
                total += size
            sending.result()
            return total * 8 / 1e6 / (time.perf_counter() - began)


def _joins(lab: Lab, network: Json, group: str, size: int, sender: Guest, receiver: Guest) -> Join:
    """Ports of no host join the receiver's group, one at a time. The sender speaks for each."""
    members = len(lab.api.list("port", security_groups=group))
    member = {"network_id": network["id"], "security_groups": [group]}
    for done in range(members, size, BULK):
        body = {"ports": [member] * min(BULK, size - done)}
        lab.api.request("POST", "/ports", body, reply=dict)
    pids = [first_process(lab.hosts[0].agent.proc)]
    cpu, seconds = [], []
    with sender.socket(socket.AF_PACKET, socket.SOCK_RAW) as line:
        line.bind(("eth0", 0))
        for _ in range(1 + JOINS):  # The first waits for the host to hear of all the members.
            port = lab.port(network, security_groups=[])
            with receiver.socket(socket.AF_INET, socket.SOCK_DGRAM) as ear:
                ear.bind((receiver.address, 0))
                posing = port | {"mac_address": sender.mac}
                frame = udp_frame(posing, receiver.mac, *ear.getsockname())
                if _heard(line, frame, ear, REST_SECONDS):
                    raise BenchError("The filter let in a port that is not in the group.")
                used, began = cpu_seconds(pids), time.perf_counter()
                lab.api.update("port", port["id"], security_groups=[group])
                if not _heard(line, frame, ear, GIVE_UP_SECONDS):
                    raise BenchError(f"A new member was not let in within {GIVE_UP_SECONDS} s.")
                seconds.append(time.perf_counter() - began)
            time.sleep(REST_SECONDS)
            cpu.append(cpu_seconds(pids) - used)
            lab.api.delete("port", port["id"])
    # Not the median, as ended programs' time is counted in ticks.
    usual = sorted(cpu[1:])[:-AUDITED]
    return Join(statistics.mean(usual) * 1000, Timing.of(seconds[1:]))


def _heard(line: socket.socket, frame: bytes, ear: socket.socket, seconds: float) -> bool:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        line.send(frame)
        if select.select([ear], [], [], PROBE_SECONDS)[0]:
            return True
    return False


if __name__ == "__main__":
    print(msgspec.json.encode(measure(sys.argv[1])).decode())
