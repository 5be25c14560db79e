"""Tells Nova what becomes of its instances' ports. docs/nova.md is the guide."""

from functools import cached_property

from quantum.errors import LoadError
from quantum.model import Event
from quantum.plugin import Holds, Listener, Snapshot
from quantum_plugins.nova import notices
from quantum_plugins.nova.sender import Sender, is_installed
from quantum_plugins.nova.settings import NovaSettings

_BATCH = 100


class Nova(Listener):
    """Sends Nova its network events, so that instances boot and their addresses stay current."""

    Settings = NovaSettings

    def __init__(self, settings: NovaSettings) -> None:
        super().__init__(settings)
        if not is_installed():
            raise LoadError(
                "The nova listener needs keystoneauth1: pip install 'quantum-net[nova]'"
            )

    def resync(self, snapshot: Snapshot, holds: Holds) -> None:
        """An instance may be waiting for an event that came while nobody listened."""
        plugged = [notice for port in snapshot.ports for notice in notices.of_port(None, port)]
        for start in range(0, len(plugged), _BATCH):
            self._sender.send(plugged[start : start + _BATCH])

    def handle(self, event: Event, holds: Holds) -> None:
        if found := notices.of_event(event):
            self._sender.send(found)

    @cached_property
    def _sender(self) -> Sender:
        return Sender(self.settings)
