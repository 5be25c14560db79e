"""A Linux bridge for each segment, joined to the uplink by a VLAN device.

Each bridge filters VLANs and gives a new port none, so the kernel itself keeps a device cut off
until the agent admits it to the bridge's one inner VLAN. It forgets that when the device moves.
"""

import errno
import logging
import select
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from quantum.model.hoststate import HostNetwork
from quantum_agents.switch import Changes, Device, Fabric, Offer, Outcome, Plan, Switch, Wiring
from quantum_agents.switches import frames
from quantum_agents.switches.links import GATED, Link, LinkError
from quantum_agents.switches.local import Local, is_own
from quantum_agents.switches.shield import BRIDGE_GROUP, PORT_GROUP, Shield

log = logging.getLogger(__name__)

_INNER_VLAN = 1
_NO_VLANS = (
    "This kernel cannot carry VLANs on a Linux bridge: it lacks the 8021q module or bridge VLAN "
    "filtering. Run `modprobe 8021q`, or use `switch = ovs` with `datapath_type = netdev`."
)


class LinuxBridge(Switch):
    """A Linux bridge and a VLAN device for each segment."""

    network_types = frozenset({"vlan"})

    def __init__(self, settings: Any, uplinks: Mapping[str, str], tunnel_address: str = "") -> None:
        super().__init__(settings, uplinks, tunnel_address)
        self._local = Local(uplinks, Shield("bridge", "input"))
        self._links = self._local.links
        self._seen: dict[str, Link] = {}
        """Each device as it was last shown. A plan is for that one, not for a later namesake."""

    def offer(self) -> Offer:
        return Offer(vif_type="tap")

    def start(self) -> None:
        self._local.start()

    def wait(self, wakeup: int, seconds: float) -> None:
        select.select([self._links.fileno(), self._local.ears.fileno(), wakeup], [], [], seconds)

    def audit(self) -> None:
        self._local.shield.audit()

    def observe(self) -> Changes:
        self._links.catch_up()
        changed = self._links.take_changes()
        names = {link.name for link in changed} | self._local.newly_heard()
        if adopted := _newly_own(changed):
            names.update(link.name for link in self._members(adopted))
        devices: dict[str, Device | None] = {}
        for name in names:
            if device := self._device(name):
                devices[name], self._seen[name] = device, self._links.by_name[name]
            elif self._seen.pop(name, None):
                devices[name] = None
        fabric = any(self._local.concerns_fabric(link) or link.kind == "bridge" for link in changed)
        return Changes(devices=devices, fabric=fabric or not self._local.shield.raised)

    def apply(self, plan: Plan) -> Outcome:
        self._local.shield.ensure()
        fabric = None if plan.networks is None else self._carry(plan.networks)
        wired, failures = set(), {}
        # All that must be cut off is cut off before anything is joined.
        for name, wiring in sorted(plan.devices.items(), key=lambda item: item[1] is not None):
            if link := self._seen.get(name):
                try:
                    if wiring is None:
                        self._close(link)
                    elif self._wire(link, wiring):
                        wired.add(name)
                except LinkError as error:
                    failures[name] = str(error)
        return Outcome(wired=wired, failures=failures, fabric=fabric)

    def announce(self, device: str, wiring: Wiring) -> None:
        if trunk := self._links.by_name.get(_trunk_name(wiring.segment.bridge)):
            try:
                # No frame can be made to come from a tap, so the bridge floods until one does.
                self._links.forget_mac(trunk, wiring.mac_address, _INNER_VLAN)
                frames.send(trunk, frames.announcement(wiring.mac_address))
            except LinkError as error:
                log.warning("Port %s was not announced. %s", wiring.port_id, error)

    def _device(self, name: str) -> Device | None:
        link = self._links.by_name.get(name)
        if link is None or is_own(link, PORT_GROUP):
            return None
        bridge, master = self._bridge_of(link), self._links.by_index.get(link.master)
        owner = master.name if master and not bridge else None
        device = self._local.device(link, attached=bridge is not None, owner=owner)
        return replace(device, segment_bridge=bridge.name) if device and bridge else device

    def _bridge_of(self, link: Link) -> Link | None:
        master = self._links.by_index.get(link.master)
        return master if master and is_own(master, BRIDGE_GROUP) else None

    def _members(self, bridges: set[int]) -> list[Link]:
        return [link for link in self._links.by_index.values() if link.master in bridges]

    def _close(self, link: Link) -> None:
        if self._bridge_of(link):
            if _INNER_VLAN in link.bridge_vlans:
                self._links.set_bridge_vlan(link, _INNER_VLAN, member=False)
            self._local.quarantine(link)
        else:
            self._local.quarantine_loose(link)

    def _wire(self, link: Link, wiring: Wiring) -> bool:
        bridge = self._links.by_name.get(wiring.segment.bridge)
        if not (bridge and bridge.gated and is_own(bridge, BRIDGE_GROUP)):
            raise LinkError(f"attach {link.name} to {wiring.segment.bridge}", errno.ENODEV)
        ready = self._local.prepare(link, wiring)
        if link.mac_address == wiring.mac_address:
            # A bridge keeps for the host whatever is sent to the MAC of one of its ports.
            first = "fa" if link.mac_address.startswith("fe") else "fe"
            self._links.change(link, address=first + link.mac_address[2:])
            ready = False
        return self._admit(link, bridge) and ready

    def _admit(self, link: Link, bridge: Link) -> bool:
        """Attach, open and raise a device. True if there was nothing to do."""
        attached = link.master == bridge.index
        admitted = attached and _INNER_VLAN in link.bridge_vlans
        if not attached:
            self._links.change(link, master=bridge.index)
        if not admitted:
            self._links.set_bridge_vlan(link, _INNER_VLAN, member=True)
        if not link.up:
            self._links.change(link, state="up")
        return admitted and link.up

    def _carry(self, networks: Mapping[str, HostNetwork]) -> Fabric:
        uplinks = filter(None, map(self._links.by_name.get, self.uplinks.values()))
        refusals, problems = self._local.raise_uplinks(
            {link.name: self._local.enslaved(link) for link in uplinks if self._is_a_part(link)}
        )
        # Removal comes first, as a new network may have been given an old one's VLAN.
        wanted = {network.segment.bridge for network in networks.values()}
        for link in self._own():
            if _bridge_name(link) not in wanted:
                try:
                    self._remove(link)
                except LinkError as error:
                    problems.append(str(error))
        faults = {}
        host_vlans = self._local.host_vlans()
        for network in networks.values():
            uplink, fault = self._local.trunk(network, refusals, host_vlans)
            try:
                self._join(self._bridge(network), network, uplink)
            except LinkError as error:
                fault = _NO_VLANS if error.code == errno.EOPNOTSUPP else str(error)
            if fault:
                faults[network.id] = fault
        if _NO_VLANS in faults.values():
            problems.append(_NO_VLANS)
        self._links.catch_up()
        carried = frozenset(map(_bridge_name, self._own()))
        return Fabric(carried=carried, faults=faults, problems=tuple(problems))

    def _is_a_part(self, link: Link) -> bool:
        """A VLAN device on a bridge's or a bond's port would take that VLAN away from it."""
        master = self._links.by_index.get(link.master)
        return master is not None and master.kind != "vrf"

    def _own(self) -> list[Link]:
        return [
            *(link for link in self._links.of_kind("vlan") if is_own(link, PORT_GROUP)),
            *(link for link in self._links.of_kind("bridge") if is_own(link, BRIDGE_GROUP)),
        ]

    def _remove(self, link: Link) -> None:
        if link.kind == "bridge":
            # Off the bridge, a guest's device would lead to the host itself.
            for member in self._members({link.index}):
                if member.up and not self._local.bar(member):
                    self._links.change(member, state="down")
        self._links.remove(link)

    def _bridge(self, network: HostNetwork) -> Link:
        name = network.segment.bridge
        # A bridge that is given no MAC takes its lowest port's, which changes with the guests.
        mac = "fe:" + bytes.fromhex(name[-10:]).hex(":")
        bridge = self._links.by_name.get(name) or self._links.add(
            name, "bridge", group=BRIDGE_GROUP, address=mac, br_mcast_snooping=0, **GATED
        )
        # No one else would choose this name, so a bare bridge that has it was made to be ours.
        if bridge.kind != "bridge" or (bridge.addressed and not is_own(bridge, BRIDGE_GROUP)):
            raise LinkError(f"make the bridge {name}, whose name is taken", errno.EEXIST)
        if not bridge.gated:
            self._links.change(bridge, kind="bridge", **GATED)
        more = {} if bridge.mac_address == mac else {"address": mac}
        self._local.hush(bridge, BRIDGE_GROUP, network.mtu, **more)
        if not bridge.up:
            self._links.change(bridge, state="up")
        return bridge

    def _join(self, bridge: Link, network: HostNetwork, uplink: Link | None) -> None:
        name = _trunk_name(bridge.name)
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
            self._admit(link, bridge)


def _trunk_name(bridge: str) -> str:
    return "qv" + bridge[2:]


def _bridge_name(own: Link) -> str:
    return "qb" + own.name[2:]


def _newly_own(changed: list[Link]) -> set[int]:
    """Bridges that became the agent's, or ceased to be, which their ports' events do not show."""
    bridges = [link for link in changed if link.kind == "bridge"]
    own = {link.index for link in bridges if is_own(link, BRIDGE_GROUP)}
    return own & {link.index for link in bridges if not is_own(link, BRIDGE_GROUP)}
