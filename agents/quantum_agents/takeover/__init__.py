"""Makes a bridge over an interface that the host itself is using.

A bridge stays when its network leaves the host. It does no harm there, and moving the host's
addresses once more would be a risk for nothing.
"""

import logging
import threading

from quantum.errors import ApiError, Unreachable
from quantum.model import HostBridge
from quantum.model.hoststate import HostPort, HostState
from quantum_agents.service import Delta, Service, Surroundings
from quantum_agents.takeover.keeper import Keeper

log = logging.getLogger(__name__)

_FIRST_WAIT_SECONDS = 2


class Takeover(Service):
    """A thread does the work, as it waits on the server."""

    def __init__(self, around: Surroundings) -> None:
        super().__init__(around)
        self._keeper = Keeper(around.folder / "takeover", self._server_answers)
        self._thread = threading.Thread(target=self._work, name="takeover", daemon=True)
        self._due = threading.Event()
        self._looked = threading.Event()
        self._state = HostState()
        self._wanted: dict[str, HostBridge] = {}
        self._found: dict[HostBridge, str] = {}
        """The thread replaces it whole."""
        self._faults: dict[HostBridge, str] = {}
        self._starting = True

    def start(self) -> None:
        self._keeper.recover()

    def want(self, state: HostState, delta: Delta) -> None:
        self._state = state
        if delta.networks:
            networks = state.networks.items()
            self._wanted = {id: net.host_bridge for id, net in networks if net.host_bridge}
            self.audit()

    def audit(self) -> None:
        if self._wanted:
            self._due.set()
            if self._thread.ident is None:
                self._thread.start()

    def step(self) -> bool:
        # Guests that start at boot, once the agent is ready, must find their bridge.
        if self._starting and self._wanted:
            self._looked.wait(_FIRST_WAIT_SECONDS)
        self._starting = False
        found = self._found
        if found == self._faults:
            return False
        self._faults = found
        ports = self._state.ports.values()
        self.reconsidered.update(port.id for port in ports if port.segment_id in self._wanted)
        return True

    def verdict(self, port: HostPort) -> str | None:
        bridge = self._wanted.get(port.segment_id)
        return self._faults.get(bridge) if bridge else ""

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(filter(None, map(self._faults.get, dict.fromkeys(self._wanted.values()))))

    def _work(self) -> None:
        while self._due.wait():
            self._due.clear()
            wanted = [*dict.fromkeys(self._wanted.values())]
            found = {bridge: self._settle(bridge, wanted) for bridge in wanted}
            changed, self._found = found != self._found, found
            self._looked.set()
            if changed:
                self.around.wake()

    def _settle(self, bridge: HostBridge, wanted: list[HostBridge]) -> str:
        for other in wanted:
            if (other.name == bridge.name) != (other.interface == bridge.interface):
                return (
                    f"One network wants {bridge.name} over {bridge.interface}, and another "
                    f"{other.name} over {other.interface}. Delete one of them."
                )
        try:
            return self._keeper.settle(bridge)
        except Exception as error:
            log.exception("Cannot make %s", bridge.name)
            return f"Cannot make {bridge.name} over {bridge.interface}: {error!r}."

    def _server_answers(self) -> bool:
        try:
            self.around.client.request("GET", "/hosts", reply=object)
        except Unreachable:
            return False
        except ApiError:  # A refusal has come just as far.
            pass
        return True
