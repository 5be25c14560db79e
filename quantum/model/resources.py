"""Networks, subnets and ports."""

import re
from typing import Any, ClassVar

from msgspec import Struct


class Segment(Struct, frozen=True, kw_only=True):
    """The piece of a physical network that carries a virtual one."""

    network_type: str
    physical_network: str | None = None
    segmentation_id: int | None = None
    id: str = ""
    """Empty until the core has stored the segment."""
    name: str = ""

    @property
    def bridge(self) -> str:
        """The segment's own bridge, on hosts that make one for each. Nova keeps 14 characters."""
        return "qb" + self.id.replace("-", "")[:12]


class Owned(Struct, frozen=True, kw_only=True):
    """What every resource of a project has. Times are RFC 3339, in UTC."""

    id: str
    project_id: str
    name: str = ""
    description: str = ""
    tags: tuple[str, ...] = ()
    created_at: str = ""
    updated_at: str = ""
    revision_number: int = 1


class Network(Owned, frozen=True, kw_only=True):
    plugin: str
    mtu: int = 1500
    admin_state_up: bool = True
    shared: bool = False
    external: bool = False
    adoptable: bool = False
    """An unbound port is bound to whichever host finds a guest with its MAC."""
    is_default: bool = False
    """The external network to use when none is named."""
    port_security_enabled: bool = True
    """What its new ports get, unless they say otherwise."""
    dns_domain: str = ""
    """Empty leaves it to the server's setting."""
    segments: tuple[Segment, ...] = ()
    subnet_ids: tuple[str, ...] = ()


class Pool(Struct, frozen=True, kw_only=True):
    """A run of addresses to hand out, both ends included."""

    start: str
    end: str


class HostRoute(Struct, frozen=True, kw_only=True):
    destination: str
    nexthop: str


class Subnet(Owned, frozen=True, kw_only=True):
    network_id: str
    ip_version: int
    cidr: str
    gateway_ip: str | None = None
    allocation_pools: tuple[Pool, ...] = ()
    host_routes: tuple[HostRoute, ...] = ()
    dns_nameservers: tuple[str, ...] = ()
    enable_dhcp: bool = True
    ipv6_ra_mode: str | None = None
    ipv6_address_mode: str | None = None
    segment_id: str | None = None
    """None for a subnet that spans all of its network's segments."""
    subnetpool_id: str | None = None
    distributed: bool = True
    """Whether each host serves its own guests' DHCP. If not, a network host serves them all."""

    _internal: ClassVar = ("is_autoconfigured",)

    @property
    def is_autoconfigured(self) -> bool:
        """Whether guests derive their address from their MAC (EUI-64)."""
        return (self.ipv6_address_mode or self.ipv6_ra_mode) in ("slaac", "dhcpv6-stateless")


class FixedIp(Struct, frozen=True, kw_only=True):
    subnet_id: str
    ip_address: str


class DhcpOption(Struct, frozen=True, kw_only=True):
    opt_name: str
    opt_value: str
    ip_version: int = 4


class AddressPair(Struct, frozen=True, kw_only=True):
    ip_address: str
    """An address, or a CIDR."""
    mac_address: str


class Port(Owned, frozen=True, kw_only=True):
    network_id: str
    mac_address: str
    fixed_ips: tuple[FixedIp, ...] = ()
    ip_allocation: str = "immediate"
    """Or `none`, or `deferred` for one that gets its addresses, or got them, with its host."""
    admin_state_up: bool = True
    device_id: str = ""
    device_owner: str = ""
    vouched: bool = False
    """Whether an admin or a compute service set `device_id`. Only then is it an instance's id."""
    interface_id: str = ""
    """The interface that v1 has plugged into it, in lower case, if hosts are to wire that."""
    dns_name: str = ""
    dns_domain: str = ""
    """That of its network. Only the API's answers are sure to have it."""
    extra_dhcp_opts: tuple[DhcpOption, ...] = ()
    preferred_gateway: bool = False
    """A guest with several NICs sends by this one, unless it chooses another."""
    port_security_enabled: bool = False
    security_groups: tuple[str, ...] = ()
    allowed_address_pairs: tuple[AddressPair, ...] = ()
    """What else its guest may send from."""
    dhcp_asked_at: str | None = None
    dhcp_expires_at: str | None = None
    """None if the guest never had a lease, or gave it back."""
    status: str = "DOWN"
    status_reason: str = ""
    host: str = ""
    """The host that was asked for. `vif_type` says whether the port could be bound there."""
    host_ready: bool = False
    """The host has all in place for the port, though its device may not be there yet."""
    vnic_type: str = "normal"
    profile: dict[str, Any] = {}
    vif_type: str = "unbound"
    vif_details: dict[str, Any] = {}

    _internal: ClassVar = ("interface_id", "dns_domain", "dhcp_asked_at", "dhcp_expires_at")


def tap_name(port_id: str) -> str:
    """The name that Nova, libvirt's users and the agent all give a port's device."""
    return "tap" + port_id[:11]


def interface_tap(interface_id: str) -> str:
    """The same for a v1 interface. Empty unless its id starts as a UUID does."""
    return tap_name(interface_id) if re.match(r"[0-9a-f]{8}-[0-9a-f]{2}", interface_id) else ""
