"""What a host is told of a router that it runs, and what it says of it."""

from typing import Literal

from msgspec import Struct

from quantum.model.resources import HostRoute
from quantum.model.routing import Mode


class HostFloatingIp(Struct, frozen=True, kw_only=True):
    id: str
    address: str
    fixed_address: str
    port_id: str
    """The guest's port."""
    diverted: bool = False
    """Its subnet's gateway is not this router, and its host sends its frames here all the same."""
    masqueraded: bool = False
    """The same, but no host can do that. Clients must seem to be the router, to get replies."""


class HostRouter(Struct, frozen=True, kw_only=True):
    """Each port that it names is among the host's ports, with its MAC, addresses and segment."""

    id: str
    mode: Mode
    admin_state_up: bool = True
    interfaces: tuple[str, ...] = ()
    """Ports with the role `router`. For a distributed one, `central` on the port says that this
    host also serves that segment's distant guests. The other modes' are always `central`."""
    gateway: str = ""
    """The port on the external network: the router's own, with the role `gateway`, or for a
    distributed router the host's, with the role `edge`, which its routers share."""
    enable_snat: bool = True
    routes: tuple[HostRoute, ...] = ()
    floating_ips: tuple[HostFloatingIp, ...] = ()
    """Those that live on this host."""
    hosts: tuple[str, ...] = ()
    """For `ha`: every host that runs it, sorted."""
    routed: tuple[str, ...] = ()
    """For `distributed`: the only prefixes that the edge may route to it, untranslated. They
    overlap neither another router's nor the external network's."""
    serial: str = ""
    """New whenever the server wants a report, even one that is the same as the last. If nothing
    else is new, the floating IPs are announced again."""


class RouterReport(Struct, frozen=True, kw_only=True):
    router_id: str
    state: Literal["active", "standby", "failed"]
    reason: str = ""
    floating_ips: tuple[str, ...] = ()
    """The ids of those that work on this host now."""
    serial: str = ""
    """That of the `HostRouter` that it is about."""


class Surrender(Struct, frozen=True):
    """A host has stopped answering for a floating IP, perhaps long after it was moved."""

    floating_ip_id: str
