"""The agent protocol's messages. docs/architecture.md describes the exchange."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

from msgspec import Struct, field

from quantum.model.binding import HostBridge, Vif
from quantum.model.filters import Group, Member, MemberKey, Members
from quantum.model.hostrouter import HostRouter, RouterReport, Surrender
from quantum.model.questions import Answer, Question
from quantum.model.resources import AddressPair, DhcpOption, FixedIp, HostRoute, Segment

PROTOCOL = 2
"""The version of these messages. A server also serves every earlier one.

Raise it when an agent comes to rely on something that an older server would ignore.
Version 1 sends no header, and does not number its reports.
"""
PROTOCOL_HEADER = "Quantum-Agent-Protocol"

MAX_WAIT_SECONDS = 25  # Under the 30 s after which some proxies drop a silent request.
MAX_REPORT_ITEMS = 5000  # In each list of one report. An agent with more sends several.

Role = Literal["guest", "dhcp", "router", "gateway", "edge"]
"""What a port is on a host: a guest's NIC, or the leg of a service that the agent runs."""


class HostSubnet(Struct, frozen=True, kw_only=True):
    id: str
    ip_version: int
    cidr: str
    gateway_ip: str | None = None
    host_routes: tuple[HostRoute, ...] = ()
    dns_nameservers: tuple[str, ...] = ()
    enable_dhcp: bool = True
    ipv6_ra_mode: str | None = None
    ipv6_address_mode: str | None = None


class DhcpService(Struct, frozen=True, kw_only=True):
    """The one identity under which every host serves a segment's DHCP, DNS and metadata."""

    mac_address: str
    fixed_ips: tuple[FixedIp, ...] = ()
    """A subnet that had no address to spare has none here."""
    distributed: bool = True
    """Whether each host serves its own guests. If not, the network host serves them all."""
    has_network_host: bool = False
    """Whether one has been chosen. It has a port with the role `dhcp`."""

    @property
    def spare_address(self) -> str:
        """What it serves such a subnet from. It is well clear of metadata services' addresses."""
        mac = bytes.fromhex(self.mac_address.replace(":", ""))
        return f"169.254.{1 + mac[4] % 128}.{1 + mac[5] % 254}"


class HostNetwork(Struct, frozen=True, kw_only=True):
    """A network, as one segment brings it to this host. A router's host may carry several."""

    id: str
    """The segment's."""
    network_id: str
    segment: Segment
    mtu: int
    admin_state_up: bool
    subnets: tuple[HostSubnet, ...] = ()
    dhcp: DhcpService | None = None
    dns_domain: str = ""
    """With no final dot."""
    metadata_address: str = ""
    """Empty if the metadata service is off."""
    host_bridge: HostBridge | None = None
    """If set, it is the segment's uplink, whatever the agent's config says."""


class Endpoint(Struct, frozen=True, kw_only=True):
    """What a host needs to know of a port in order to serve it."""

    id: str
    network_id: str
    mac_address: str
    admin_state_up: bool
    fixed_ips: tuple[FixedIp, ...] = ()
    dns_name: str = ""
    extra_dhcp_opts: tuple[DhcpOption, ...] = ()
    preferred_gateway: bool = False
    allowed_address_pairs: tuple[AddressPair, ...] = ()

    @property
    def mac_addresses(self) -> set[str]:
        """Its own, and its pairs'. Another port may have the same pair."""
        return {self.mac_address.lower(), *(p.mac_address for p in self.allowed_address_pairs)}


class HostPort(Endpoint, frozen=True, kw_only=True):
    """A port that is bound on this host."""

    binding_id: str
    """New each time the port is bound, so that a report about an earlier binding is ignored."""
    segment_id: str
    active: bool = True
    """False where a guest is about to move in, or has just moved out. It is wired all the same."""
    role: Role = "guest"
    central: bool = False
    """Of a service: this host is its network host, and is told of every port of the network."""
    divert_to: str = ""
    """Of a guest: the MAC that is to get its IPv4 frames for beyond its segment's subnets."""
    interface_id: str = ""
    """Of a guest: a device with this id is the port's, as is one with the port's own."""
    port_security_enabled: bool = False
    security_groups: tuple[str, ...] = ()
    request_id: str = ""
    """Of the request that bound it here, for the log."""


class Peer(Endpoint, frozen=True, kw_only=True):
    """A port of a network that this host carries, wherever it is bound, here included.

    A host is told of those that have a `dns_name`. It is told of all if it carries the network in
    a tunnel, or has a `central` port on it.
    """

    service: bool = False
    """It is no guest's."""
    distant: bool = False
    """It is a guest's, and is bound on no host that runs services: a network host serves it."""
    segment_id: str = ""
    """Empty if it is not bound."""
    tunnels: tuple[str, ...] = ()
    """The tunnel address of each host that it is bound on."""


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
    request_id: str = ""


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
    renewed: tuple[str, ...]
    """Networks whose every segment and peer is given afresh. What is not given has gone."""
    networks: tuple[HostNetwork, ...]
    ports: tuple[HostPort, ...]
    peers: tuple[Peer, ...]
    routers: tuple[HostRouter, ...]
    removed_ports: tuple[str, ...]
    removed_peers: tuple[str, ...]
    removed_routers: tuple[str, ...]
    releases: tuple[Release, ...]
    """Always every release that is still unconfirmed."""
    orders: tuple[Order, ...] = ()
    """Always every open order, oldest first. One instance's must be carried out in this order."""
    questions: tuple[Question, ...] = ()
    """Those that are unanswered, whenever there is a new one."""
    groups: tuple[Group, ...] = ()
    """Security groups that this host's ports are in."""
    removed_groups: tuple[str, ...] = ()
    members: tuple[Member, ...] = ()
    """Of the groups that those groups' rules name as their remote."""
    removed_members: tuple[MemberKey, ...] = ()
    renewed_members: tuple[str, ...] = ()
    """Groups whose every member is given afresh. The host forgets any that no rule names."""
    request_ids: tuple[str, ...] = ()
    """Of the requests that made these changes, for the log. A complete update has none."""

    @property
    def names_anything(self) -> bool:
        given = self.renewed or self.ports or self.peers or self.routers or self.groups
        gone = self.removed_ports or self.removed_peers or self.removed_routers
        members = self.members or self.removed_members or self.renewed_members
        return bool(given or gone or self.removed_groups or members)


class HostState(Struct, frozen=True, kw_only=True):
    """What a host should look like. Every port's `segment_id` is a key of `networks`."""

    cursor: str = ""
    networks: dict[str, HostNetwork] = {}
    ports: dict[str, HostPort] = {}
    peers: dict[str, Peer] = {}
    routers: dict[str, HostRouter] = {}
    releases: tuple[Release, ...] = ()
    groups: dict[str, Group] = {}
    members: Members = field(default_factory=Members)

    def updated(self, update: HostUpdate) -> "HostState":
        old = HostState() if update.complete else self
        stale_networks = _within(old.networks, update.renewed)
        stale_peers = [*_within(old.peers, update.renewed), *update.removed_peers]
        groups = _merged(old.groups, update.removed_groups, update.groups)
        stale = {*update.renewed_members}
        if groups is not old.groups:
            stale |= _remotes(old.groups) - _remotes(groups)
        stale_members = [key for key in old.members if key[0] in stale] if stale else []
        members: dict[MemberKey, Member | None] = {
            **dict.fromkeys([*stale_members, *update.removed_members]),
            **{member.key: member for member in update.members},
        }
        return HostState(
            cursor=update.cursor,
            networks=_merged(old.networks, stale_networks, update.networks),
            ports=_merged(old.ports, update.removed_ports, update.ports),
            peers=_merged(old.peers, stale_peers, update.peers),
            routers=_merged(old.routers, update.removed_routers, update.routers),
            releases=update.releases,
            groups=groups,
            members=old.members.changed(members),
        )

    def as_update(self) -> HostUpdate:
        return HostUpdate(
            cursor=self.cursor,
            complete=True,
            renewed=(),
            networks=tuple(self.networks.values()),
            ports=tuple(self.ports.values()),
            peers=tuple(self.peers.values()),
            routers=tuple(self.routers.values()),
            removed_ports=(),
            removed_peers=(),
            removed_routers=(),
            releases=self.releases,
            groups=tuple(self.groups.values()),
            members=tuple(self.members.values()),
        )


T = TypeVar("T", HostNetwork, HostPort, Peer, HostRouter, Group)


def _remotes(groups: Mapping[str, Group]) -> set[str]:
    return {r.remote_group for group in groups.values() for r in group.rules if r.remote_group}


def _within(items: Mapping[str, HostNetwork | Peer], network_ids: Sequence[str]) -> list[str]:
    named = set(network_ids)
    return [id for id, item in items.items() if item.network_id in named] if named else []


def _merged(items: dict[str, T], gone: Sequence[str], given: Sequence[T]) -> dict[str, T]:
    if not (gone or given):
        return items
    merged = dict(items)
    for id in gone:
        merged.pop(id, None)
    merged.update((item.id, item) for item in given)
    return merged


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
    interface_id: str = ""
    """The id that the device's maker gave it, in lower case."""


class Lease(Struct, frozen=True, kw_only=True):
    """A guest's latest from DHCP. Times are relative, as hosts' clocks may be off."""

    port_id: str
    mac_address: str
    ip_address: str
    seconds_ago: float = 0
    """When the guest asked, or gave the address back."""
    lifetime: float = 0
    """For how long from then it has the address. 0 is a release."""


class Report(Struct, frozen=True, kw_only=True):
    """What an agent has observed. Any report, even an empty one, is also a heartbeat."""

    number: int = 0
    """Higher each time. A server that was frozen may get to a report long after later ones."""
    ports: tuple[PortReport, ...] = ()
    """Ports that are not named keep their status."""
    released: tuple[str, ...] = ()
    """The ids of releases whose segment the host no longer carries."""
    outcomes: tuple[Outcome, ...] = ()
    leases: tuple[Lease, ...] = ()
    routers: tuple[RouterReport, ...] = ()
    surrenders: tuple[Surrender, ...] = ()
    answers: tuple[Answer, ...] = ()
    strays: tuple[Stray, ...] | None = None
    """All of them, replacing the last list; None leaves that list as it is."""
    problems: tuple[str, ...] | None = None
    """Faults of the host as a whole, such as a missing uplink. Replaced like `strays`."""
    lag: float = 0
    """Seconds since the watch began to fail, or since the oldest unapplied update came."""


class Receipt(Struct, frozen=True, kw_only=True):
    """The answer to a registration or a report."""

    heartbeat_seconds: float
    """Report at least this often."""
    last_report: int = 0
    """The number of the latest that was taken before. One that is no higher is not taken."""
