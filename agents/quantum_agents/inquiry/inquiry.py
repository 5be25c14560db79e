"""One question, from its coming to its answer. It has a thread, and one more for each probe."""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address

from msgspec.structs import replace

from quantum.model.hoststate import HostState
from quantum.model.questions import (
    Answer,
    Chain,
    Crossing,
    CrossingSeen,
    GuestProbe,
    GuestSeen,
    Neighbour,
    Question,
    RouterSeen,
    Trouble,
)
from quantum_agents.gateway.rules import OUT
from quantum_agents.inquiry import lines, probes
from quantum_agents.inquiry.lines import Line
from quantum_agents.inquiry.looks import RouterLook
from quantum_agents.inquiry.packets import mac_bytes
from quantum_agents.service import leg_name
from quantum_agents.spaces import Space, SpaceError
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import firewalls

log = logging.getLogger(__name__)

# Shares of the time that the server waits. The rest is for the question's and the answer's way.
_SETTLING, _LISTENING, _ALL = 0.4, 0.35, 0.75
_LEAST_LISTENING_SECONDS = 0.3  # A silence that is shorter proves nothing.
_FAILURES = (OSError, SpaceError, SwitchUnavailable)


@dataclass
class Look:
    """What the loop saw, once it had done all that it had to."""

    outage: str = ""
    guests: dict[str, GuestSeen] = field(default_factory=dict)
    routers: dict[str, RouterLook] = field(default_factory=dict)
    segments: dict[str, Trouble] = field(default_factory=dict)
    bridges: dict[str, bool] = field(default_factory=dict)
    wired: set[str] = field(default_factory=set)
    """The segments on which the inquiry's own leg works."""


class Inquiry:
    def __init__(self, question: Question, host: str, state: HostState) -> None:
        self.question = question
        self.state = state
        self.look: Look | None = None
        """The loop keeps it current, and sets `settled` once nothing in it is on its way."""
        self.settled = threading.Event()
        self.done = False
        self._host = host
        self._came = time.monotonic()
        self._own_port = random.randrange(49152, 65536)
        self._lock = threading.Lock()
        self._open = ExitStack()
        self._errors: list[str] = []
        self._lines: dict[object, Line] = {}
        self._guests: dict[str, GuestSeen] = {}
        self._routers: dict[str, RouterSeen] = {}
        self._crossed: dict[str, probes.Crossed] = {}
        self._neighbours: dict[str, bool] = {}
        self._chains: list[Chain] = []
        wanted: dict[object, str] = {
            **{each: each.segment_id for each in question.crossings},
            **{each: each.segment_id for each in question.neighbours},
            **{
                each.port_id: state.ports[each.port_id].segment_id
                for each in question.guests
                if each.port_id in state.ports
            },
        }
        self._needs = {probe: id for probe, id in wanted.items() if id in state.networks}
        self.legs = {id: leg_name("probe", question.id, id) for id in self._needs.values()}
        """By segment."""

    def run(self, tell: Callable[[Answer], None]) -> None:
        """A probe that cannot be sent is left out of the answer, which then says why."""
        with self._open:
            self._open.callback(setattr, self, "done", True)
            self._attempt(self._make_legs)
            self.settled.wait(self._came + self.question.seconds * _SETTLING - time.monotonic())
            self.settled.set()
            if look := self.look:
                self._probe(look)
                tell(self._answer(look))

    def _make_legs(self) -> None:
        if self.legs:
            with lines.legs({name: self.state.networks[id].mtu for id, name in self.legs.items()}):
                for probe, segment_id in self._needs.items():
                    self._lines[probe] = self._line(self.legs[segment_id])

    def _probe(self, look: Look) -> None:
        question = self.question
        self._guests = dict(look.guests)
        ready = {probe for probe in self._lines if self._needs[probe] in look.wired}
        tasks: list[Callable[[], None]] = [
            *(partial(self._cross, each) for each in question.crossings if each in ready),
            *(partial(self._seek, each) for each in question.neighbours if each in ready),
            *(partial(self._guest, each, each.port_id in ready) for each in question.guests),
            *(partial(self._router, id, seen) for id, seen in look.routers.items()),
            partial(self._firewalls, look.bridges),
        ]
        with ThreadPoolExecutor(len(tasks), "probe") as pool:
            list(pool.map(self._attempt, tasks))

    def _answer(self, look: Look) -> Answer:
        now = time.monotonic()
        return Answer(
            question_id=self.question.id,
            outage=look.outage,
            error=" ".join(dict.fromkeys(self._errors))[:500],
            segments=look.segments,
            chains=tuple(self._chains),
            guests=self._guests,
            crossings={
                key: CrossingSeen(
                    largest=each.largest,
                    met=each.met,
                    began_ago=now - each.began,
                    ended_after=each.ended - self._came,
                )
                for key, each in self._crossed.items()
            },
            neighbours=self._neighbours,
            routers={id: each.seen for id, each in look.routers.items()} | self._routers,
        )

    def _cross(self, probe: Crossing) -> None:
        own, peer = (
            probes.mac_of(self.question.id, probe.segment_id, one, other)
            for one, other in ((self._host, probe.peer), (probe.peer, self._host))
        )
        mtu = self.state.networks[probe.segment_id].mtu
        self._crossed[probe.key] = probes.cross(self._lines[probe], own, peer, mtu, self._seconds())

    def _seek(self, probe: Neighbour) -> None:
        line, address = self._lines[probe], ip_address(probe.address)
        self._neighbours[probe.key] = probes.neighbour(line, address, self._mac, self._seconds())

    def _guest(self, probe: GuestProbe, has_leg: bool) -> None:
        seen = self._guests.get(id := probe.port_id)
        if not (seen and seen.carrier and probe.address):
            return
        tap = self._line(seen.device, self._own_port)
        guest = mac_bytes(self.state.ports[id].mac_address), ip_address(probe.address)
        held = probes.addresses(tap, guest[1], self._mac, self._seconds())
        uses = tuple(map(str, sorted(held.keys() - {guest[1]}, key=int)[:3]))
        its_mac = held.get(guest[1], guest[0])
        other_mac = "" if its_mac == guest[0] else its_mac.hex(":")
        seen = replace(seen, answers=guest[1] in held, uses=uses, other_mac=other_mac)
        self._guests[id] = seen
        if other_mac or not (has_leg and seen.answers):  # A MAC that it chose may be anyone's.
            return
        switched = probes.switched(self._lines[id], tap, guest, self._mac, self._seconds())
        seen = self._guests[id] = replace(seen, switched=switched)
        knock = next((each for each in self.question.knocks if each.port_id == id), None)
        if knock and switched:
            own = self._mac, self._own_port
            found = probes.knock(self._lines[id], tap, knock, guest, own, self._seconds())
            self._guests[id] = replace(seen, **found._asdict())

    def _router(self, id: str, look: RouterLook) -> None:
        if look.seen.state != "active":
            return
        chains = (
            replace(chain, command=("ip", "netns", "exec", name, *chain.command))
            for name in look.spaces
            for chain in Space(name).call(firewalls.forwarding)
        )
        seen = self._routers[id] = replace(look.seen, chains=tuple(chains))
        asked = {each.gateway for each in self.question.routers if each.router_id == id}
        for text, subnet in look.outer.homes if look.outer else ():
            # Only ever the external network's own gateway, and as the router itself would ask.
            if look.outer and (gateway := subnet.gateway_ip) and gateway in asked:
                line = Space(look.spaces[-1]).call(self._line, OUT, 0)
                mac, own = mac_bytes(look.outer.port.mac_address), ip_address(text)
                found = probes.neighbour(line, ip_address(gateway), mac, self._seconds(), own)
                seen = self._routers[id] = replace(seen, gateways={**seen.gateways, gateway: found})

    def _firewalls(self, bridges: Mapping[str, bool]) -> None:
        for name, hooked in bridges.items():
            self._chains += firewalls.bridging(name, hooked=hooked)

    @property
    def _mac(self) -> bytes:
        return probes.mac_of(self.question.id, self._host)

    def _seconds(self) -> float:
        """For how long a probe may listen."""
        given = self.question.seconds
        seconds = min(given * _LISTENING, self._came + given * _ALL - time.monotonic())
        if seconds < _LEAST_LISTENING_SECONDS:
            raise TimeoutError("there was no time left")
        return seconds

    def _line(self, device: str, only: int | None = None) -> Line:
        line = Line(device, only=only)
        with self._lock:
            return self._open.enter_context(closing(line))

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except _FAILURES as error:
            log.warning("A probe was not sent: %s", error)
            self._errors.append(f"a probe was not sent: {str(error).rstrip('.')}.")
