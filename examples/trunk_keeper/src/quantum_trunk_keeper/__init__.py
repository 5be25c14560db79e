"""An example listener: each host's switch port carries just the VLANs that have guests there.

    [server]
    listeners = trunk_keeper

    [trunk_keeper]
    url = http://127.0.0.1:8700
    switch_ports = host1:Ethernet1, host2:Ethernet2

`python -m quantum_trunk_keeper.switch 8700` runs the pretend switch.
"""

from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit
from xmlrpc.client import ServerProxy, Transport

from quantum import model
from quantum.model import Event, PortArrived, PortLeft, Segment
from quantum.plugin import Holds, Listener, Resync, Snapshot


class TrunkKeeper(Listener):
    """Keeps a hardware switch's trunks in step with the ports on each host."""

    class Settings(model.Settings, frozen=True):
        url: str
        switch_ports: dict[str, str]
        physical_network: str = "physnet1"

        def __post_init__(self) -> None:
            if urlsplit(self.url).scheme != "http":
                raise ValueError("url must look like http://HOST:PORT")

    settings: Settings
    gates_ports = True  # A guest whose VLAN is not on the trunk yet is not ACTIVE.
    check_seconds = 1

    def resync(self, snapshot: Snapshot, holds: Holds) -> None:
        trunks: dict[str, set[int]] = {port: set() for port in self.settings.switch_ports.values()}
        for placed in snapshot.placements:
            vlan = self._vlan(placed.segment)
            if vlan and (switch_port := self._locate(placed.port.id, placed.host, holds)):
                trunks[switch_port].add(vlan)
        self._call("configure", {port: sorted(vlans) for port, vlans in trunks.items()})

    def handle(self, event: Event, holds: Holds) -> None:
        """If the switch is away this raises, and Quantum brings the same event again."""
        if not isinstance(event, PortArrived | PortLeft) or not (vlan := self._vlan(event.segment)):
            return
        if isinstance(event, PortLeft):
            if event.last and (switch_port := self.settings.switch_ports.get(event.host)):
                self._call("forbid", switch_port, vlan)
        elif switch_port := self._locate(event.port.id, event.host, holds):
            self.check(holds)  # Even a port that is not the first needs the VLAN to be there.
            if event.first:
                self._call("allow", switch_port, vlan)

    def check(self, holds: Holds) -> None:
        if not self._call("is_configured"):  # It has restarted, and forgotten its trunks.
            raise Resync

    def _vlan(self, segment: Segment) -> int | None:
        ours = ("vlan", self.settings.physical_network)
        on_this_switch = (segment.network_type, segment.physical_network) == ours
        return segment.segmentation_id if on_this_switch else None

    def _locate(self, port_id: str, host: str, holds: Holds) -> str | None:
        """A host that we cannot find holds up its own ports, and not the queue."""
        switch_port = self.settings.switch_ports.get(host)
        if switch_port:
            holds.release(port_id)
        else:
            mend = "Add it, and run `quantum listener resync trunk_keeper`."
            holds.hold(port_id, f"Host {host} is not in [trunk_keeper] switch_ports. {mend}")
        return switch_port

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            with ServerProxy(self.settings.url, _Impatient()) as switch:
                return getattr(switch, method)(*arguments)
        except OSError as error:
            raise ConnectionError(f"the switch at {self.settings.url} is away: {error}") from error


class _Impatient(Transport):
    """With no time-out, a silent switch would hold the listener for ever."""

    def make_connection(self, host: Any) -> HTTPConnection:
        connection = super().make_connection(host)
        connection.timeout = 5
        return connection
