"""The switch contract: all that the agent's loop knows of a host's devices."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from quantum import model
from quantum.errors import QuantumError
from quantum.model.filters import Group, Member, MemberKey, PortFilter
from quantum.model.hoststate import HostNetwork, Peer
from quantum_agents.findings import Finding

HEARTBEAT_PREFIX = "0e:51:48"
"""Frames from a MAC that starts so pass only between legs. No guest can send or hear one."""


class SwitchUnavailable(QuantumError):
    """The switch cannot be read or changed just now. It says nothing of what is wired."""


class Offer(Struct, frozen=True, kw_only=True):
    """How a compute service reaches this switch. The fields are those of `Host`."""

    vif_type: str
    bridge: str | None = None
    bridges: dict[str, str] = {}
    vif_details: dict[str, Any] = {}


class Device(Struct, frozen=True, kw_only=True):
    """Something that is on one of the switch's bridges, or may be a guest's NIC."""

    name: str
    mac_address: str = ""
    iface_id: str = ""
    last_port: str = ""
    """The port that this very device was last wired for."""
    hearsay: bool = False
    """Whether it was given that port on its guest's word alone."""
    heard_mac: str = ""
    """The source of its first frame, where nothing else says whose it is. The guest chose it."""
    attached: bool = False
    """Whether it is on one of the switch's bridges."""
    segment_bridge: str = ""
    """That bridge, on a switch that has one for each segment."""
    physical_network: str = ""
    """The one whose uplink that bridge is, if it is the operator's."""
    barred: str = ""
    """Why it must not be wired, as words that follow its name."""


class Wiring(Struct, frozen=True, kw_only=True):
    """What one device should be joined to."""

    port_id: str
    mac_address: str
    segment: model.Segment
    mtu: int
    hearsay: bool = False
    leg: bool = False
    """It is a service's, not a guest's. Its `mac_address`, if it has one, is pinned to it."""
    divert_to: str = ""
    """The MAC that is to get the guest's unicast IPv4 frames for addresses not `undiverted`."""
    undiverted: tuple[str, ...] = ()
    """IPv4 CIDRs that do not overlap."""
    resident: bool = True
    """Whether the guest runs here, so that a frame from elsewhere with its MAC is forged."""
    filter: PortFilter | None = None
    """None for a leg, and where port security is off. The device passes nothing until it is in."""


class Changes(Struct, frozen=True, kw_only=True):
    devices: dict[str, Device | None] = {}
    """Each device that needs another look, by name. None is one that has gone."""
    fabric: bool = False
    """Whether the networks need one too."""


class Plan(Struct, frozen=True, kw_only=True):
    """What should be. The first plan, and the first after any error, names everything."""

    networks: Mapping[str, HostNetwork] | None
    """Every network to carry, or None to leave them as they are."""
    devices: Mapping[str, Wiring | None]
    """None cuts a device off, or cleans up after one that has gone. Others are left alone."""
    peers: Mapping[str, Peer | None] = {}
    """The ports, by id, that have come, changed or gone. Tunnels follow from them."""
    groups: Mapping[str, Group | None] = {}
    """Likewise the security groups. A device's are in the plan that wires it, or an earlier one."""
    members: Mapping[MemberKey, Member | None] = {}
    """Likewise the members of each group that a rule names as its remote."""


class Fabric(Struct, frozen=True, kw_only=True):
    """The networks' side of a switch, as observed."""

    carried: frozenset[str] = frozenset()
    """`Segment.bridge` of each segment of which anything is left on this host."""
    faults: dict[str, str] = {}
    """Why a network does not reach other hosts as it should, by its id."""
    problems: tuple[str, ...] = ()


class Outcome(Struct, frozen=True, kw_only=True):
    """A device that is neither wired nor failed is on its way, and will show up in `Changes`."""

    wired: set[str]
    """The devices that were observed to be as planned."""
    failures: dict[str, str]
    fabric: Fabric | None
    """Given whenever the plan named the networks."""


class Switch(ABC):
    """Observes and wires local devices. One thread calls it.

    A device on its bridges passes nothing until a plan wires it, and nothing changes when the
    agent stops. Once started, any method may raise `SwitchUnavailable`, and is called again later.
    """

    Settings: ClassVar[type[model.Settings]] = model.Settings
    """The keys of the config section that has the switch's name."""
    network_types: ClassVar[frozenset[str]]
    """The kinds of segment that it can carry. No plan holds any other."""
    filters: ClassVar[bool] = False
    """Whether it enforces `Wiring.filter`. If not, bindings say so and no plan holds a group."""
    programs: ClassVar[tuple[str, ...]] = ()
    """Those that it runs, beyond what every agent does."""
    devices: ClassVar[tuple[str, ...]] = ("veth",)
    """The kinds of kernel device that it and the services make, but for tunnels."""

    def __init__(self, settings: Any, uplinks: Mapping[str, str], tunnel_address: str = "") -> None:
        """Keeps its arguments. It must not touch the host."""
        self.settings = settings
        self.uplinks = uplinks
        self.tunnel_address = tunnel_address

    @abstractmethod
    def offer(self) -> Offer: ...

    @abstractmethod
    def start(self) -> None:
        """Begin to listen. Raises `ConfigError` if this host can never work as it is set up."""

    @abstractmethod
    def wait(self, wakeup: int, seconds: float) -> None:
        """Sleep until there may be something to observe, or the descriptor can be read."""

    @abstractmethod
    def observe(self) -> Changes:
        """What has changed since the last call that returned; at first, everything."""

    @abstractmethod
    def apply(self, plan: Plan) -> Outcome:
        """Change what differs from the plan. One device's failure holds up no other."""

    @abstractmethod
    def announce(self, device: str, wiring: Wiring) -> None:
        """Tell this switch, and those beyond the uplink, that a wired guest is now here."""

    @abstractmethod
    def audit(self) -> None:
        """Look for damage that raises no event, such as flushed rules, for `observe` to tell."""

    def examine(self, networks: Collection[HostNetwork]) -> Iterable[Finding]:
        """What would keep it from carrying these. It is called without `start`, and only looks."""
        return [Finding("switch", "not checked", "This switch has no checks of its own.")]

    def linux_bridges(self) -> Mapping[str, bool]:
        """Those that guests' frames cross, and whether it shows each to br_netfilter.

        A name may end in `*`.
        """
        return {}
