"""How a port meets a host."""

from typing import Any, ClassVar

from msgspec import Struct

from quantum.model.resources import HostRoute, Segment


class Host(Struct, frozen=True, kw_only=True):
    """A host, as its agent registered it."""

    name: str
    hypervisor: str
    """What runs the guests. By default it is also the name of the VIF driver."""
    other_drivers: tuple[str, ...] = ()
    """VIF drivers that a request may name in place of the hypervisor's."""
    switch: str
    vif_type: str
    """What a compute service must do to reach this switch, in Nova's terms: `ovs` or `tap`."""
    uplinks: dict[str, str] = {}
    """The device that leads to each physical network."""
    bridge: str | None = None
    """The one bridge that all guests join, or None where each segment has its own."""
    vif_details: dict[str, Any] = {}
    """What the switch adds to `binding:vif_details`, such as `datapath_type`."""
    bridges: dict[str, str] = {}
    """By physical network, the operator's own bridge that guests of its flat segment join."""
    tunnel_address: str = ""
    """Its end of the tunnels that carry segments with no physical network."""
    runs_services: bool = False
    """Whether its agent can run DHCP and gateways. On Xen and ESX none can."""
    network_host: bool = False
    """Whether it also runs them for other hosts' guests."""
    port_filter: bool = False
    """Whether its switch enforces port security and security groups."""

    _internal: ClassVar = ("other_drivers", "network_host", "port_filter")

    def reaches(self, segment: Segment) -> bool:
        if segment.network_type == "vxlan":
            return bool(self.tunnel_address)
        return segment.physical_network is None or segment.physical_network in self.uplinks

    def bridge_for(self, segment: Segment) -> str:
        flat = segment.network_type == "flat" and self.bridges.get(segment.physical_network or "")
        return self.bridge or flat or segment.bridge


class HostBridge(Struct, frozen=True, kw_only=True):
    """A bridge that each agent makes over one of its host's interfaces, and uses as the uplink.

    The interface's addresses and routes move to the bridge.
    """

    name: str
    interface: str


class Binding(Struct, frozen=True, kw_only=True):
    """A plugin's answer to "how does this port attach on this host?"."""

    segment: Segment
    driver: str
    vif_type: str
    bridge: str
    details: dict[str, Any] = {}


class Address(Struct, frozen=True, kw_only=True):
    """One of a NIC's addresses, with all that a guest needs to use it."""

    ip_address: str
    prefix_length: int
    gateway_ip: str | None = None
    host_routes: tuple[HostRoute, ...] = ()
    dns_nameservers: tuple[str, ...] = ()


class Vif(Struct, frozen=True, kw_only=True):
    """All that a VIF driver needs to know about one NIC."""

    port_id: str
    network_id: str
    host: str
    mac_address: str
    mtu: int
    segment: Segment
    driver: str
    vif_type: str
    bridge: str
    """Empty, like `host`, `driver` and `vif_type`, if the port is not bound."""
    device: str
    """The name of the NIC's end on the host."""
    addresses: tuple[Address, ...] = ()
    locked_to: tuple[str, ...] | None = None
    """The only addresses that the guest may send from, and only with `mac_address`. None if
    port security is off, or if no short list can say what its allowed address pairs permit."""
    details: dict[str, Any] = {}
