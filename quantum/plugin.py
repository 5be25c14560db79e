"""The plugin and listener contracts. Public. docs/plugins.md is the guide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from msgspec import Struct

from quantum import model
from quantum.errors import BindingFailed
from quantum.model import Binding, Event, Host, HostBridge, Network, Port, Segment, Subnet

if TYPE_CHECKING:
    from sqlalchemy import CursorResult, Executable

__all__ = [
    "Call",
    "Extension",
    "Holds",
    "IdRange",
    "Listener",
    "Placement",
    "Plugin",
    "Resync",
    "Route",
    "SegmentRequest",
    "Snapshot",
    "Transaction",
]


class Transaction(Protocol):
    """A plugin's handle on the request's transaction. It acts with an admin's rights.

    The core may run a request again after a deadlock, so a plugin does no other I/O.
    """

    def lowest_free_id(
        self, network_type: str, physical_network: str | None, low: int, high: int
    ) -> int | None:
        """The lowest segmentation id from `low` to `high` that nothing holds.

        No other request can take an id until this one ends.
        """

    def networks(self, project_id: str) -> Sequence[Network]:
        """The project's own networks, and those that are shared."""

    def auto_allocate(self, project_id: str) -> Network:
        """The project's auto-allocated network, built with its subnets and router if need be.

        Of any number of racing requests, one builds it and the rest wait.
        """

    def find(self, kind: str, filters: Mapping[str, object]) -> Sequence[Mapping[str, Any]]:
        """As a `GET` of the list of a kind, such as "router", with these filters."""

    def create(self, kind: str, project_id: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """As a `POST` of any kind that a project owns. The answer is as the API shows it.

        A network is served by this plugin, unless its fields name another.
        """

    def update(self, kind: str, id: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """As a `PUT`."""

    def add_router_interface(self, router_id: str, subnet_id: str) -> None:
        """Make the router the subnet's gateway."""

    def execute(self, statement: "Executable") -> "CursorResult[*tuple[Any, ...]]":
        """Run a SQLAlchemy statement on the plugin's own tables."""

    def lock(self, name: str) -> None:
        """Hold a name of this plugin's, against every server, until the request ends."""


class SegmentRequest(Struct, frozen=True, kw_only=True):
    """The `provider:*` fields of a new network. None leaves the choice to the plugin."""

    network_type: str | None = None
    physical_network: str | None = None
    segmentation_id: int | None = None


class Call(Struct, frozen=True, kw_only=True):
    """A request to one of a plugin's own routes."""

    project_id: str
    is_admin: bool
    path: Mapping[str, str]
    """The values of the route's `{placeholders}`."""
    query: Mapping[str, Sequence[str]]
    body: Any


@dataclass(frozen=True)
class Route:
    """The handler's result is sent as JSON, with 201 for a POST; None gives 204."""

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    """Below /v2.0, such as `/racks/{name}`."""
    handler: Callable[[Transaction, Call], object]
    _: KW_ONLY
    role: Literal["admin", "member", "reader"] = "admin"
    """The least role that may call it."""
    summary: str = ""
    """This and the rest only describe the route, in the OpenAPI document."""
    body: Any = Any
    """The type of the body that the handler expects, such as a record's. None means no body."""
    reply: Any = Any
    """The type of the handler's result."""


@dataclass(frozen=True)
class Extension:
    """An entry of `/v2.0/extensions`, and the routes that it stands for."""

    alias: str
    name: str
    description: str
    _: KW_ONLY
    routes: Sequence[Route] = ()


class IdRange(Struct, frozen=True, kw_only=True):
    """Segmentation ids that a plugin chooses from. Both ends are included."""

    network_type: str
    physical_network: str | None
    low: int
    high: int


class Plugin(ABC):
    """Decides what networks are made of and how their ports bind. The core stores the answers."""

    Settings: ClassVar[type[model.Settings]] = model.Settings
    """The keys of the config section that has the plugin's name."""
    network_types: ClassVar[frozenset[str]] = frozenset()
    """A request that names one of these in `provider:network_type`, and no plugin, comes here."""
    migrations: ClassVar[Path | None] = None
    """A folder of Alembic revisions, if the plugin has tables of its own."""
    routed: ClassVar[bool] = False
    """If true, a network's segments are not joined, so each subnet must belong to one."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        """Choose a new network's segments, or raise an `ApiError`.

        It is asked again for each segment that an admin adds. Then `network.segments` is not
        empty, and only the first of the answer is used.
        The core refuses a segment that is in use, and an answer that does not match `wanted`.
        """

    def release(self, tx: Transaction, segment: Segment) -> None:
        """A segment is free again: it or its network is deleted, and no host carries it."""
        return

    def id_ranges(self) -> Sequence[IdRange]:
        """The ids that `allocate` chooses from, so that operators can see how many are left."""
        return ()

    def default_mtu(self) -> int:
        """The MTU of a network that asks for none, and the most that a member may ask for."""
        return 1500

    def max_mtu(self, segment: Segment) -> int | None:
        """The most that even an admin may ask for, if the segment has such a limit."""
        return None

    def segments_for(
        self, tx: Transaction, network: Network, hosts: Sequence[str]
    ) -> Mapping[str, Sequence[Segment]]:
        """The segments that new guests may join on each host. By default, all.

        `bind` is shown only these, less those where the port could have no address. A service's
        port, such as a router's, is not held to them.
        """
        return dict.fromkeys(hosts, network.segments)

    def bind(self, tx: Transaction, port: Port, network: Network, host: Host) -> Binding:
        """Say how the port attaches on the host, or raise `BindingFailed`.

        By default: the first segment that the host can reach, by its hypervisor's driver.
        """
        for segment in network.segments:
            if host.reaches(segment):
                return Binding(
                    segment=segment,
                    driver=host.hypervisor,
                    vif_type=host.vif_type,
                    bridge=host.bridge_for(segment),
                    details=host.vif_details,
                )
        if all(segment.physical_network is None for segment in network.segments):
            raise BindingFailed(
                f"Host {host.name} has no end for tunnels. Set [agent] tunnel_address in its "
                "agent's config. Xen and ESX hosts cannot carry this network."
            )
        needed = " or ".join(sorted({str(each.physical_network) for each in network.segments}))
        raise BindingFailed(
            f"Host {host.name} has no uplink to {needed}. Add one to its agent's config: in "
            "[agent] uplinks or, for a remote hypervisor, in its driver's section."
        )

    def host_bridge(self, segment: Segment) -> HostBridge | None:
        """A bridge that agents must make as the uplink of a flat segment. By default, none."""
        return None

    def prepare(self, tx: Transaction) -> None:
        """Called as each server starts. Raise `ConfigError` to stop it."""
        return

    def choose_networks(self, tx: Transaction, project_id: str, host: Host) -> Sequence[Network]:
        """The candidates for an instance that names no network.

        By default: the project's own networks; or else the shared ones; or else one that is built
        for it. External networks do not count.
        """
        usable = [network for network in tx.networks(project_id) if not network.external]
        own = [network for network in usable if network.project_id == project_id]
        return own or usable or [tx.auto_allocate(project_id)]

    def subnet_pool(self, tx: Transaction) -> str | None:
        """The id of the pool for auto-allocated networks' IPv4 subnets.

        While the first plugin overrides this, the auto-allocation defaults take no IPv4 range.
        """
        return None

    def extensions(self) -> Sequence[Extension]:
        """What the plugin adds to the API."""
        return ()


class Placement(Struct, frozen=True, kw_only=True):
    """A port that is bound on a host."""

    port: Port
    host: str
    segment: Segment


class Snapshot(Struct, frozen=True, kw_only=True):
    """Everything, at one moment. The next event is the first change after it."""

    networks: Sequence[Network]
    subnets: Sequence[Subnet]
    ports: Sequence[Port]
    placements: Sequence[Placement]


class Holds(Protocol):
    """Lets a listener keep a bound port out of `ACTIVE`. A hold ends when the port leaves."""

    def hold(self, port_id: str, reason: str) -> None: ...

    def release(self, port_id: str) -> None: ...


class Resync(Exception):
    """Raised by a listener to be given everything again."""


class Listener(ABC):
    """Hears committed changes: in order, at least once, on one server at a time.

    Its methods run in a thread of their own, outside any transaction, and may be slow. One that
    raises is called again, after a pause, until it returns.
    """

    Settings: ClassVar[type[model.Settings]] = model.Settings
    """The keys of the config section that has the listener's name."""
    gates_ports: ClassVar[bool] = False
    """If true, no port is `ACTIVE` until this listener has handled its arrival."""
    check_seconds: ClassVar[float] = 10

    def __init__(self, settings: Any) -> None:
        """Keeps the settings. It must do no I/O: every server makes one, and only one runs it."""
        self.settings = settings

    @abstractmethod
    def resync(self, snapshot: Snapshot, holds: Holds) -> None:
        """Bring your world into line with the snapshot. It comes first, and again when asked."""

    @abstractmethod
    def handle(self, event: Event, holds: Holds) -> None:
        """Act on one event. Ignore kinds that you do not know: more will come."""

    def check(self, holds: Holds) -> None:
        """Called every `check_seconds`. Raise `Resync` here if your world has lost its state."""
        return
