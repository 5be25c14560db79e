"""What the status page and `quantum status` show. docs/monitoring.md describes it.

A field that may be None for no other reason is None for all but an admin.
"""

from typing import Literal, get_args

from msgspec import Struct

State = Literal["down", "unknown", "active", "disabled", "unplugged"]
STATES: tuple[State, ...] = get_args(State)
"""In the order in which ports are listed."""
NEARLY_FULL = 0.9


class RangeUsage(Struct, frozen=True, kw_only=True):
    network_type: str
    physical_network: str | None
    low: int
    high: int
    used: int

    @property
    def size(self) -> int:
        return self.high - self.low + 1

    @property
    def label(self) -> str:
        where = f" on {self.physical_network}" if self.physical_network else ""
        return f"{self.network_type.upper()} {self.low}-{self.high}{where}"


class SubnetUsage(Struct, frozen=True, kw_only=True):
    id: str
    cidr: str
    network_id: str
    network_name: str
    project_id: str
    size: int
    used: int

    @property
    def label(self) -> str:
        return f"{self.cidr} of {self.network_name or self.network_id}"


def fullness(usage: RangeUsage | SubnetUsage) -> float:
    return usage.used / usage.size if usage.size else 0


class HostHealth(Struct, frozen=True, kw_only=True):
    name: str
    alive: bool
    enabled: bool
    silent_seconds: int
    hypervisor: str
    switch: str
    network_host: bool
    ports: int
    ports_down: int
    problems: list[str]
    strays: list[str]


class Overview(Struct, frozen=True, kw_only=True):
    role: str
    project_id: str | None
    """None is every project."""
    projects: list[str]
    attention: list[str]
    networks: int
    routers: int
    ports: dict[str, int]
    subnets: list[SubnetUsage]
    hosts: list[HostHealth] | None
    ranges: list[RangeUsage] | None


class GuestPort(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    instance: str
    project_id: str
    network_id: str
    network_name: str
    mac_address: str
    addresses: list[str]
    floating_ips: list[str]
    state: State
    host: str | None
    reason: str | None


class GuestPorts(Struct, frozen=True, kw_only=True):
    total: int
    ports: list[GuestPort]


class DrawnNetwork(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    project_id: str
    enabled: bool
    shared: bool
    external: bool
    cidrs: list[str]
    segments: list[str] | None
    guests: GuestPorts


class DrawnRouter(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    status: str
    status_reason: str
    external_network_id: str | None
    network_ids: list[str]


class Picture(Struct, frozen=True, kw_only=True):
    total: int
    """How many `networks` there are on all pages."""
    networks: list[DrawnNetwork]
    routers: list[DrawnRouter]
    outside: list[DrawnNetwork]
    """Where those routers' gateways are."""
