"""What hosts have said. It notes each probe that the walk looks up, which is how they are asked."""

from collections import defaultdict
from collections.abc import Mapping

from quantum.core.why.case import HostFacts
from quantum.core.why.questions import Heard
from quantum.model.questions import (
    Answer,
    Crossing,
    GuestProbe,
    Knock,
    Neighbour,
    Probe,
    Question,
    RouterProbe,
)


class Evidence:
    """Which probes the walk looks up must not depend on any answer."""

    def __init__(self, hosts: Mapping[str, HostFacts], heard: Mapping[str, Heard]) -> None:
        self.heard = heard
        self._hosts = hosts
        self._probes: defaultdict[str, dict[Probe, None]] = defaultdict(dict)

    def can_ask(self, host: str) -> bool:
        return host in self._hosts and self._hosts[host].linux and self._hosts[host].alive

    def ask(self, host: str, probe: Probe) -> Answer | None:
        if self.can_ask(host):
            self._probes[host][probe] = None
        return self.of(host)

    def of(self, host: str) -> Answer | None:
        return self.heard[host].answer if host in self.heard else None

    def carried_ip(self, host: str) -> bool:
        """Whether a probe has shown that IP crosses the host's switch."""
        answer = self.of(host)
        return answer is not None and (
            any(each.largest for each in answer.crossings.values())
            or any(each.switched for each in answer.guests.values())
        )

    def questions(self, id: str, seconds: float) -> dict[str, Question]:
        return {
            host: Question(
                id=id,
                seconds=seconds,
                guests=tuple(each for each in probes if isinstance(each, GuestProbe)),
                knocks=tuple(each for each in probes if isinstance(each, Knock)),
                crossings=tuple(each for each in probes if isinstance(each, Crossing)),
                neighbours=tuple(each for each in probes if isinstance(each, Neighbour)),
                routers=tuple(each for each in probes if isinstance(each, RouterProbe)),
            )
            for host, probes in self._probes.items()
        }
