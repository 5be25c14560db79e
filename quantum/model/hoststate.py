"""The agent protocol's messages. docs/architecture.md describes the exchange."""

from typing import Literal

from msgspec import Struct

from quantum.model.binding import Vif
from quantum.model.resources import FixedIp, Segment

MAX_WAIT_SECONDS = 25  # Under the 30 s after which some proxies drop a silent request.
MAX_REPORT_ITEMS = 5000  # In each list of one report. An agent with more sends several.


class HostNetwork(Struct, frozen=True, kw_only=True):
    """A network that has a port on this host, and the segment that brings it there."""

    id: str
    segment: Segment
    mtu: int
    admin_state_up: bool


class HostPort(Struct, frozen=True, kw_only=True):
    id: str
    binding_id: str
    """New each time the port is bound, so that a report about an earlier binding is ignored."""
    network_id: str
    mac_address: str
    admin_state_up: bool
    fixed_ips: tuple[FixedIp, ...] = ()
    active: bool = True
    """False where a guest is about to move in, or has just moved out. It is wired all the same."""


class Release(Struct, frozen=True, kw_only=True):
    """A segment that the host must stop carrying. Its VLAN is not reused until the host says so."""

    id: str
    segment: Segment


class Order(Struct, frozen=True, kw_only=True):
    """A NIC that the host's agent must plug or unplug. It stays until its outcome is reported.

    A NIC has one order at a time, and an unplug may replace a plug that is still running.
    """

    id: str
    action: Literal["plug", "unplug"]
    instance: str
    vif: Vif
    """Its `driver` is the one to run."""


class Outcome(Struct, frozen=True, kw_only=True):
    """After a failed unplug the order stays, and the agent tries again."""

    order_id: str
    error: str = ""
    """Empty if it worked."""
    uncertain: bool = False
    """The failed plug may have left the NIC behind, so an unplug must follow."""
    live: bool = False
    description: str = ""
    device: str = ""
    """The hypervisor's name for the NIC, where that is not the VIF's `device`."""


class HostUpdate(Struct, frozen=True, kw_only=True):
    """The server's answer to a watch: everything, or what changed since the cursor it was given."""

    cursor: str
    complete: bool
    networks: tuple[HostNetwork, ...]
    ports: tuple[HostPort, ...]
    removed_networks: tuple[str, ...]
    removed_ports: tuple[str, ...]
    releases: tuple[Release, ...]
    """Always every release that is still unconfirmed."""
    orders: tuple[Order, ...] = ()
    """Always every open order, oldest first. One instance's must be carried out in this order."""


class HostState(Struct, frozen=True, kw_only=True):
    """What a host should look like. Every port's network is in `networks`."""

    cursor: str = ""
    networks: dict[str, HostNetwork] = {}
    ports: dict[str, HostPort] = {}
    releases: tuple[Release, ...] = ()

    def updated(self, update: HostUpdate) -> "HostState":
        networks = {} if update.complete else dict(self.networks)
        ports = {} if update.complete else dict(self.ports)
        networks.update((network.id, network) for network in update.networks)
        ports.update((port.id, port) for port in update.ports)
        for network_id in update.removed_networks:
            networks.pop(network_id, None)
        for port_id in update.removed_ports:
            ports.pop(port_id, None)
        return HostState(
            cursor=update.cursor, networks=networks, ports=ports, releases=update.releases
        )


class PortReport(Struct, frozen=True, kw_only=True):
    port_id: str
    binding_id: str
    wired: bool
    reason: str = ""
    """Why the port is not wired, and the mend."""
    ready: bool = False
    """Nothing is missing but the guest's device. A wired port counts as ready."""


class Stray(Struct, frozen=True, kw_only=True):
    """A guest's device that matches no port, or several. The server may adopt its port."""

    device: str
    mac_address: str
    """The guest's, if the agent has learnt it; else the device's own."""
    reason: str
    moved_from: str = ""
    """Another of this agent's hosts, to which this NIC's port is bound and which it has left."""


class Report(Struct, frozen=True, kw_only=True):
    """What an agent has observed. Any report, even an empty one, is also a heartbeat."""

    ports: tuple[PortReport, ...] = ()
    """Ports that are not named keep their status."""
    released: tuple[str, ...] = ()
    """The ids of releases whose segment the host no longer carries."""
    outcomes: tuple[Outcome, ...] = ()
    strays: tuple[Stray, ...] | None = None
    """All of them, replacing the last list; None leaves that list as it is."""
    problems: tuple[str, ...] | None = None
    """Faults of the host as a whole, such as a missing uplink. Replaced like `strays`."""


class Receipt(Struct, frozen=True, kw_only=True):
    """The answer to a registration or a report."""

    heartbeat_seconds: float
    """Report at least this often."""
