"""What listeners hear. The change log stores these, so a field's name is a stored format."""

from typing import Any, Literal

from msgspec import Struct

from quantum.model.resources import FixedIp, Network, Port, Segment, Subnet
from quantum.model.routing import FloatingIp, Router
from quantum.model.security import SecurityGroup, SecurityGroupRule


class _Event(Struct, frozen=True, kw_only=True, tag=True):
    request_id: str = ""


class Change(_Event, frozen=True, kw_only=True):
    """A resource as a request left it or, if the request deleted it, as it last was.

    Exactly one of the fields from `network` down is set.
    """

    action: Literal["created", "updated", "deleted"]
    new_addresses: tuple[FixedIp, ...] = ()
    """Those that this change gave a port."""
    earlier: dict[str, Any] = {}
    """What each field that this update changed was before, as plain JSON."""
    associated: tuple[Port, ...] = ()
    """The ports that this change gave a floating IP to, or took it from."""
    network: Network | None = None
    subnet: Subnet | None = None
    port: Port | None = None
    router: Router | None = None
    floating_ip: FloatingIp | None = None
    security_group: SecurityGroup | None = None
    security_group_rule: SecurityGroupRule | None = None


class PortArrived(_Event, frozen=True, kw_only=True):
    """A port was bound to a host."""

    port: Port
    host: str
    segment: Segment
    first: bool
    """No other port of this segment was on the host."""


class PortLeft(_Event, frozen=True, kw_only=True):
    """A port was unbound from a host, moved or deleted."""

    port: Port
    host: str
    segment: Segment
    last: bool
    """No other port of this segment remains on the host."""


class TargetReady(_Event, frozen=True, kw_only=True):
    """The host that a port's profile names as `migrating_to` lacks nothing but the guest."""

    port: Port
    host: str


Event = Change | PortArrived | PortLeft | TargetReady
