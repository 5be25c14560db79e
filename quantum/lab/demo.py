"""The demo: two networks with the same addresses, a way in from outside, and real packets."""

import tempfile
import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from quantum.client import Json
from quantum.lab import folder, kernel, probes, shell, views
from quantum.lab.cloud import Lab
from quantum.lab.guests import Guest

_CIDR = "10.0.0.0/24"
# Both networks use the first two addresses. The last of each is in that network alone.
_GUESTS = {
    "red": [("host1", "10.0.0.11"), ("host2", "10.0.0.12"), ("host2", "10.0.0.13")],
    "blue": [("host1", "10.0.0.11"), ("host2", "10.0.0.12"), ("host1", "10.0.0.14")],
}
_OTHER = {"red": "blue", "blue": "red"}

Guests = dict[str, list[Guest]]


class Narrator:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._marks = "✓✗" if self._console.encoding.startswith("utf") else ("ok", "FAILED")
        self.results: list[bool] = []

    def heading(self, text: str, style: str = "bold") -> None:
        self._console.print(Text(f"\n{text}", style))

    def say(self, text: str, mark: Text | None = None) -> None:
        line = Text(text)
        line.highlight_regex(r"\bred\d?\b", "bright_red")
        line.highlight_regex(r"\bblue\d?\b", "bright_blue")
        self._console.print(Text.assemble("  ", mark or "", line))

    def command(self, line: str) -> None:
        self._console.print(Text(f"  {line}", "cyan"))

    def check(self, passed: bool, claim: str) -> None:
        self.results.append(passed)
        self.say(claim, Text(f"{self._marks[not passed]} ", "green" if passed else "bold red"))


def run(switch: str | None, datapath: str | None) -> bool:
    """Whether every check passed."""
    kernel.require("ping")
    out = Narrator()
    out.heading("Starting a server and two hosts, each in namespaces of its own")
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="quantum-demo-") as path,
        Lab.up(Path(path), switch=switch, datapath=datapath, public=True) as lab,
    ):
        out.say(f"Up in {time.monotonic() - began:.1f} s, with the API at {lab.url}")
        joined = "share one trunk" if lab.vlans else "use VXLAN, as this kernel has no VLANs"
        out.say(f"host1 and host2 run {views.switch_name(lab)}, and {joined}")
        show(lab, out)
    if failed := out.results.count(False):
        out.heading(f"{failed} of {len(out.results)} checks failed. The lab is gone.", "bold red")
        return False
    out.heading(f"All {len(out.results)} checks passed. The lab is gone.", "bold green")
    options = [f"--switch {switch}"] * bool(switch) + [f"--datapath {datapath}"] * bool(datapath)
    if (own := Lab.find(folder.chosen())) and own.running:
        out.heading("To keep playing, in the lab that you have up:")
        steps = [f"{shell.lab()} status", f"{shell.lab()} --help"]
    else:
        out.heading("To keep playing, in a lab that stays up:")
        steps = shell.next_steps(hosts=2, up=" ".join(options))
    for line in steps:
        out.command(line)
    return True


def show(lab: Lab, out: Narrator) -> None:
    out.heading("Making two networks with the same CIDR")
    networks = {name: lab.network(_CIDR, name=name) for name in _GUESTS}
    ids = {name: network["provider:segmentation_id"] for name, network in networks.items()}
    kind = "VLAN" if lab.vlans else "VXLAN"
    for name, id in ids.items():
        out.say(f"{name:<5} {_CIDR}  {kind} {id}")
    out.heading("Booting guests, which ask their own hosts for addresses by DHCP")
    guests = {name: _boot(lab, network, out) for name, network in networks.items()}
    with probes.Capture(lab.trunk if lab.vlans else lab.management, "host1") as frames:
        _show_reach(guests, out)
        _show_isolation(guests, out)
    _show_tags(guests, kind, ids, frames, out)
    _show_gateway(lab, networks["red"], guests["red"][0], out)


def _boot(lab: Lab, network: Json, out: Narrator) -> list[Guest]:
    guests = []
    for number, (host, address) in enumerate(_GUESTS[network["name"]], 1):
        port = lab.port(network, lab.host(host), fixed_ips=[{"ip_address": address}])
        guest = lab.guest(port, lab.host(host), f"{network['name']}{number}")
        leased = guest.eth0.lease().get("ip", "nothing")
        out.check(leased == address, f"{guest.name:<5} on {host}  {guest.mac}  leased {leased}")
        guests.append(guest)
    return guests


def _show_reach(guests: Guests, out: Narrator) -> None:
    out.heading("Inside each network, packets cross between the hosts")
    for first, second, _ in guests.values():
        address = second.address
        out.check(probes.ping(first, address), f"{first} pings {second} at {address}")
        arrived = probes.tcp(first, second, address)
        out.check(arrived, f"{first} sends {second} 256 KiB over TCP, intact")


def _show_isolation(guests: Guests, out: Narrator) -> None:
    out.heading("Between the networks, nothing passes")
    for name, (first, *peers) in guests.items():
        target, strangers = peers[-1], guests[_OTHER[name]]
        address = target.address
        out.check(probes.ping(first, address), f"{address} is {target}, and answers {first}")
        reached = probes.ping(strangers[0], address, seconds=1)
        out.check(not reached, f"{address} does not answer {strangers[0]}")
        heard = probes.broadcast(first, among=peers + strangers, expect=peers)
        hearers = " and ".join(sorted(place.name for place in heard)) or "nobody"
        out.check(heard == set(peers), f"{first}'s broadcast reaches {hearers}, and no one else")


def _show_tags(
    guests: Guests, kind: str, ids: dict[str, int], frames: list[probes.Frame], out: Narrator
) -> None:
    out.heading("Meanwhile, a capture between the hosts saw each network keep to its id")
    carried = frames if kind == "VLAN" else list(filter(None, map(probes.tunnelled, frames)))
    for name, members in guests.items():
        macs = {guest.mac for guest in members}
        tags = Counter(frame.vlan for frame in carried if frame.source in macs)
        seen = ", ".join(f"{count} frames on {kind} {id}" for id, count in tags.items())
        claim = f"From {name}: {seen or 'no frames'}. The API says {kind} {ids[name]}"
        out.check(set(tags) == {ids[name]}, claim)


def _show_gateway(lab: Lab, network: Json, guest: Guest, out: Narrator) -> None:
    out.heading(f"Giving {network['name']} a router, and {guest} a floating IP")
    lab.router(network)
    address, outside = lab.floating_ip(guest), lab.outside
    out.check(probes.ping(guest, outside.beyond), f"{guest} pings outside, at {outside.beyond}")
    _open_ports(lab, guest, address, out)

    (other,) = set(lab.hosts) - {guest.host}
    out.heading(f"Cutting {other}'s power, while outside pings {address} every 10 ms")
    with probes.Stream(outside, address) as stream:
        other.stop()
    out.check(not stream.lost, f"{stream.lost} pings were lost: {guest.host} is its own gateway")
    reached = probes.tcp(outside, guest, address, port=80)
    out.check(reached, f"outside still reaches {guest} at {address}")


def _open_ports(lab: Lab, guest: Guest, address: str, out: Narrator) -> None:
    def reaches(port: int, seconds: float) -> bool:
        return probes.tcp(lab.outside, guest, address, port=port, seconds=seconds)

    if not lab.filters:
        out.say("Security groups are left out: they need the kernel module br_netfilter")
        out.check(reaches(80, 10), f"outside reaches {guest} at {address}, on port 80")
        return
    out.heading("Opening ping and port 80 in the default security group, which admits only its own")
    out.check(not reaches(80, 0.5), f"At first, outside cannot reach {guest} at {address}")
    out.command(f"{shell.lab()} allow icmp")
    lab.allow("icmp")
    out.command(f"{shell.lab()} allow tcp 80")
    lab.allow("tcp", (80, 80))
    out.check(reaches(80, 10), f"Now outside reaches {guest} on port 80")
    out.check(not reaches(22, 0.5), "Port 22 is still shut")
