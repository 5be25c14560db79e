"""The agent protocol's messages. docs/architecture.md describes the exchange."""

from msgspec import Struct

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


class Release(Struct, frozen=True, kw_only=True):
    """A segment that the host must stop carrying. Its VLAN is not reused until the host says so."""

    id: str
    segment: Segment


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


class Stray(Struct, frozen=True, kw_only=True):
    """A device on one of the agent's bridges that matches no port, or several."""

    device: str
    mac_address: str
    reason: str


class Report(Struct, frozen=True, kw_only=True):
    """What an agent has observed. Any report, even an empty one, is also a heartbeat."""

    ports: tuple[PortReport, ...] = ()
    """Ports that are not named keep their status."""
    released: tuple[str, ...] = ()
    """The ids of releases whose segment the host no longer carries."""
    strays: tuple[Stray, ...] | None = None
    """All of them, replacing the last list; None leaves that list as it is."""
    problems: tuple[str, ...] | None = None
    """Faults of the host as a whole, such as a missing uplink. Replaced like `strays`."""


class Receipt(Struct, frozen=True, kw_only=True):
    """The answer to a registration or a report."""

    heartbeat_seconds: float
    """Report at least this often."""
