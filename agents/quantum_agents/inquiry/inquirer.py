"""Takes up the server's questions. It is a service, so that the switch wires its probes' legs."""

import threading
from collections.abc import Sequence

from msgspec.structs import replace

from quantum.model import Host
from quantum.model.hoststate import HostState
from quantum.model.questions import Answer, Question
from quantum_agents import repairs
from quantum_agents.dhcp import Dhcp
from quantum_agents.gateway import Gateways
from quantum_agents.inquiry import looks
from quantum_agents.inquiry.inquiry import Inquiry, Look
from quantum_agents.reconciler import Reconciler
from quantum_agents.service import Leg, Service, Surroundings

_MOST_AT_ONCE = 32


class Inquirer(Service):
    def __init__(
        self, around: Surroundings, host: Host, reconciler: Reconciler, others: Sequence[Service]
    ) -> None:
        super().__init__(around)
        self._host = host
        self._sources = looks.Sources(
            reconciler,
            next(each for each in others if isinstance(each, Dhcp)),
            next(each for each in others if isinstance(each, Gateways)),
        )
        self._repairs = repairs.Memory()
        self._inquiries: dict[str, Inquiry] = {}
        self._state = HostState()

    def start(self) -> None:
        repairs.log.addHandler(self._repairs)

    def ask(self, state: HostState, questions: Sequence[Question]) -> bool:
        """Call it before the services are given this state. True if it took any up."""
        self._state = state
        before = len(self._inquiries)
        for question in [each for each in questions if each.id not in self._inquiries]:
            if sum(not each.done for each in self._inquiries.values()) >= _MOST_AT_ONCE:
                self.around.tell(Answer(question_id=question.id, busy=True))
                continue
            inquiry = self._inquiries[question.id] = Inquiry(question, self._host.name, state)
            self.legs.update((name, Leg(segment_id=id)) for id, name in inquiry.legs.items())
            threading.Thread(target=inquiry.run, args=[self._tell], daemon=True).start()
        return len(self._inquiries) > before

    def audit(self) -> None:
        for id, inquiry in list(self._inquiries.items()):
            if inquiry.done:
                for name in self._inquiries.pop(id).legs.values():
                    del self.legs[name]

    def look(self, outage: str) -> None:
        """Call it whenever the loop has done some work."""
        for inquiry in self._inquiries.values():
            if not inquiry.settled.is_set():
                look = Look(outage=outage)
                whole = bool(outage) or self._fill(look, inquiry)
                inquiry.look = look
                if whole:
                    inquiry.settled.set()

    def _tell(self, answer: Answer) -> None:
        self.around.tell(replace(answer, repairs=self._repairs.recent))

    def _fill(self, look: Look, inquiry: Inquiry) -> bool:
        """False if something is still on its way."""
        question, state, whole = inquiry.question, self._state, True
        segment_ids = set(inquiry.legs)
        for probe in question.guests:
            port = state.ports.get(probe.port_id)
            if port and port.role == "guest" and port.id in inquiry.state.ports:
                segment_ids.add(port.segment_id)
                if seen := looks.guest(self._sources, port):
                    look.guests[port.id] = seen
                whole &= seen is not None
        for id in {each.router_id for each in question.routers} & state.routers.keys():
            if router := looks.router(self._sources, state, id):
                look.routers[id] = router
                segment_ids.update([router.outer.network.id] if router.outer else [])
            whole &= router is not None
        for id in segment_ids & state.networks.keys():
            look.bridges.update(looks.bridges(self._host, state.networks[id]))
            if fault := self._sources.reconciler.fault_of(id):
                look.segments[id] = looks.segment(self._host, state.networks[id], fault)
        faults = {id: self.around.leg_fault(name) for id, name in inquiry.legs.items()}
        look.wired = {id for id, fault in faults.items() if fault == ""}
        return whole and None not in faults.values()
