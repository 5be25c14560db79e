"""Routers and floating IPs."""

from typing import Any, ClassVar, Literal

from quantum.model.resources import FixedIp, HostRoute, Owned

Mode = Literal["distributed", "single", "ha"]


class Router(Owned, frozen=True, kw_only=True):
    admin_state_up: bool = True
    distributed: bool = True
    ha: bool = False
    routes: tuple[HostRoute, ...] = ()
    external_network_id: str | None = None
    enable_snat: bool = True
    gateway_port_id: str | None = None
    """Its own port on the external network. A distributed router uses its hosts' instead."""
    external_fixed_ips: tuple[FixedIp, ...] = ()
    """Those of its own port."""
    status: str = "DOWN"
    status_reason: str = ""
    """For its owner, so it names no host."""
    status_detail: str = ""
    """For an admin: the host, and its own words."""
    source_addresses: tuple[str, ...] = ()
    """What outside sees its guests come from. Only the API's answers have these."""

    _internal: ClassVar = ("gateway_port_id", "status_detail", "source_addresses", "mode")

    @property
    def mode(self) -> Mode:
        return "distributed" if self.distributed else "ha" if self.ha else "single"


class FloatingIp(Owned, frozen=True, kw_only=True):
    floating_network_id: str
    floating_ip_address: str
    floating_port_id: str = ""
    """The port that holds its address."""
    subnet_id: str = ""
    port_id: str | None = None
    fixed_ip_address: str | None = None
    router_id: str | None = None
    status: str = "DOWN"
    status_reason: str = ""
    host: str = ""
    """The one that it lives on, if its router is distributed."""
    divert_to: str = ""
    """The MAC of the router's interface, if the guest's host must send the guest's frames there."""
    masqueraded: bool = False
    port_details: dict[str, Any] | None = None
    """Only the API's answers have these."""

    _internal: ClassVar = ("floating_port_id", "host", "divert_to", "masqueraded", "port_details")
