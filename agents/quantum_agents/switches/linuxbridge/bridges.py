"""Each segment's bridge, and its trunk: a VLAN device, a VXLAN device, or the uplink itself."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass

from quantum.model.hoststate import HostNetwork
from quantum_agents.switch import Fabric
from quantum_agents.switches.links import GATED, Link, LinkError
from quantum_agents.switches.local import Local, bridge_name, is_nameable, is_own, own_name
from quantum_agents.switches.shield import BRIDGE_GROUP, NIC_GROUP, PORT_GROUP
from quantum_agents.switches.tunnels import Tunnels

INNER_VLAN = 1
# Unless a bridge forwards LLDP's address, it hands the host all that is sent there, unfiltered.
_PLAIN = {"br_mcast_snooping": 0, "br_group_fwd_mask": 1 << 0x0E}
NO_VLANS = (
    "This kernel has no VLAN devices. Run `modprobe 8021q`, or use `switch = ovs` with "
    "`datapath_type = netdev`."
)


@dataclass
class Site:
    """Where a segment is on this host."""

    bridge: str
    trunk: Link | None = None
    shared: bool = False
    """Whether the bridge is the operator's."""


class Bridges:
    def __init__(self, local: Local, tunnels: Tunnels) -> None:
        self._local, self._links, self._tunnels = local, local.links, tunnels
        self.sites: dict[str, Site] = {}
        """By `Segment.bridge`."""
        self._can_filter = True
        self._faults: dict[str, str] = {}
        self._problems: list[str] = []

    def prepare(self, networks: Mapping[str, HostNetwork]) -> None:
        """Remove what is not wanted and make what is, but join no trunk to its bridge yet."""
        refusals, problems = self._local.raise_uplinks(self.objections())
        host_vlans = self._local.host_vlans()
        ways = self._tunnels.carry(networks.values())
        sites, faults = {}, {}
        for id, network in networks.items():
            way, faults[id] = ways.get(id) or self._local.trunk(network, refusals, host_vlans)
            name = network.segment.bridge
            site = sites[name] = Site(name, way)
            if way and network.segment.network_type == "flat":
                if way.kind == "bridge":
                    sites[name] = Site(way.name, shared=True)
                elif objection := keeps_nic(way):
                    site.trunk, faults[id] = None, objection
        # Removal comes first, as a new network may have been given an old one's VLAN.
        problems += self._clear(sites)
        for id, network in networks.items():
            site = sites[network.segment.bridge]
            way, site.trunk = site.trunk, None
            try:
                if not site.shared:
                    self._bridge(network)
                is_vlan = network.segment.network_type == "vlan"
                site.trunk = self._vlan_device(network, way) if is_vlan else way
            except LinkError as error:
                faults[id] = NO_VLANS if error.code == errno.EOPNOTSUPP else str(error)
        if NO_VLANS in faults.values():
            problems.append(NO_VLANS)
        self._links.catch_up()
        self.sites, self._faults, self._problems = sites, faults, problems

    def objections(self) -> dict[str, str]:
        """Why each of these devices cannot be an uplink."""
        uplinks = filter(None, map(self._links.by_name.get, self._local.uplinks.values()))
        return {link.name: self._local.enslaved(link) for link in uplinks if self._is_a_part(link)}

    def join(self, networks: Mapping[str, HostNetwork]) -> Fabric:
        for id, network in networks.items():
            site = self.sites[network.segment.bridge]
            bridge = self._links.by_name.get(site.bridge)
            if bridge and site.trunk and (trunk := self._links.by_index.get(site.trunk.index)):
                try:
                    if network.segment.network_type == "flat" and trunk.group != NIC_GROUP:
                        self._links.change(trunk, group=NIC_GROUP)
                    self.admit(trunk, bridge)
                except LinkError as error:
                    self._faults[id] = str(error)
        self._links.catch_up()
        return Fabric(
            carried=frozenset(map(bridge_name, self._local.own_devices())).union(self.sites),
            faults={id: fault for id, fault in self._faults.items() if fault},
            problems=(*self._problems, *self._tunnels.problems()),
        )

    def admit(self, link: Link, bridge: Link) -> bool:
        """Attach, open and raise a device. True if there was nothing to do."""
        attached = link.master == bridge.index
        filters = bridge.gated and is_own(bridge, BRIDGE_GROUP)
        admitted = attached and (INNER_VLAN in link.bridge_vlans or not filters)
        if not attached:
            self._links.change(link, master=bridge.index)
        if filters and not admitted:
            self._links.set_bridge_vlan(link, INNER_VLAN, member=True)
        if not link.up:
            self._links.change(link, state="up")
        return admitted and link.up

    def own_bridge_of(self, link: Link) -> Link | None:
        master = self._links.by_index.get(link.master)
        return master if master and is_own(master, BRIDGE_GROUP) else None

    def members(self, bridges: set[int]) -> list[Link]:
        return [link for link in self._links.by_index.values() if link.master in bridges]

    def _is_a_part(self, link: Link) -> bool:
        """A VLAN device on a bridge's or a bond's port would take that VLAN away from it."""
        master = self._links.by_index.get(link.master)
        return master is not None and master.kind != "vrf" and not is_own(master, BRIDGE_GROUP)

    def _clear(self, sites: Mapping[str, Site]) -> list[str]:
        unwanted = []
        for nic in self._links.in_group(NIC_GROUP):
            bridge = self.own_bridge_of(nic)
            site = sites.get(bridge.name) if bridge else None
            if not (site and site.trunk and site.trunk.index == nic.index):
                unwanted.append(nic)
        for link in self._local.own_devices():
            site = sites.get(bridge_name(link))
            if link.kind != "vxlan" and (site is None or site.shared):
                unwanted.append(link)
        problems = []
        for link in unwanted:
            try:
                self._remove(link)
            except LinkError as error:
                problems.append(str(error))
        return problems

    def _remove(self, link: Link) -> None:
        if link.group == NIC_GROUP:
            if self.own_bridge_of(link):
                self._links.change(link, master=0)
            self._links.change(link, group=0)
            return
        if link.kind == "bridge":
            # Off the bridge, a guest's device would lead to the host itself.
            for member in self.members({link.index}):
                if member.up and member.group != NIC_GROUP and not self._local.bar(member):
                    self._links.change(member, state="down")
        self._links.remove(link)

    def _bridge(self, network: HostNetwork) -> None:
        name = network.segment.bridge
        # A bridge that is given no MAC takes its lowest port's, which changes with the guests.
        mac = "fe:" + bytes.fromhex(name[-10:]).hex(":")
        bridge = self._links.by_name.get(name) or self._links.add(
            name, "bridge", group=BRIDGE_GROUP, address=mac, **_PLAIN
        )
        if not is_own(bridge, BRIDGE_GROUP):
            # No one else would choose this name, so a bare bridge that has it was made to be ours.
            if bridge.kind != "bridge" or bridge.addressed:
                raise LinkError(f"make the bridge {name}, whose name is taken", errno.EEXIST)
            self._links.change(bridge, kind="bridge", **_PLAIN)
        if self._can_filter and not bridge.gated:
            try:
                self._links.change(bridge, kind="bridge", **GATED)
            except LinkError as error:
                if error.code != errno.EOPNOTSUPP:
                    raise
                self._can_filter = False
        more = {} if bridge.mac_address == mac else {"address": mac}
        self._local.hush(bridge, BRIDGE_GROUP, network.mtu, **more)
        if not bridge.up:
            self._links.change(bridge, state="up")

    def _vlan_device(self, network: HostNetwork, uplink: Link | None) -> Link | None:
        name = own_name("qv", network.segment)
        tag = network.segment.segmentation_id
        link = self._links.by_name.get(name)
        if link and not is_own(link, PORT_GROUP):
            raise LinkError(f"make the VLAN device {name}, whose name is taken", errno.EEXIST)
        if link and (uplink is None or link.vlan != (uplink.index, tag)):
            self._links.remove(link)
            link = None
        if uplink:
            link = link or self._links.add(
                name, "vlan", group=PORT_GROUP, link=uplink.index, vlan_id=tag
            )
            self._local.hush(link, PORT_GROUP, min(network.mtu, uplink.mtu))
        return link


def keeps_nic(nic: Link) -> str:
    """Why a NIC must not become a port of a flat network's bridge."""
    if nic.addressed:
        return (
            f"The uplink {nic.name} has an address of the host's, which would stop working on a "
            "bridge. Move it to a bridge over that NIC, and name the bridge in [agent] uplinks."
        )
    if not is_nameable(nic.name):
        return f"The uplink {nic.name} has a name that nftables cannot match. Rename it."
    return ""
