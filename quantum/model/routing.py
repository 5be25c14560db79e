"""Routers and floating IPs."""

from quantum.model.resources import HostRoute, Owned


class Router(Owned, frozen=True, kw_only=True):
    admin_state_up: bool = True
    distributed: bool = True
    ha: bool = False
    routes: tuple[HostRoute, ...] = ()


class FloatingIp(Owned, frozen=True, kw_only=True):
    floating_network_id: str
    floating_ip_address: str
    port_id: str | None = None
    fixed_ip_address: str | None = None
    router_id: str | None = None
