"""Wires devices on Linux bridges: one for each segment, or the operator's own for a flat one.

The gate decides what passes. Where the kernel can filter VLANs, the agent's own bridges also give
a new port none until it is admitted, which holds even if the gate is flushed.
"""

import errno
import logging
import math
import select
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from quantum.model.filters import PortFilter
from quantum.model.hoststate import HostNetwork
from quantum_agents.findings import Finding, judged
from quantum_agents.placement import PORT_TAP
from quantum_agents.service import LEG_NAME
from quantum_agents.switch import Changes, Device, Offer, Outcome, Plan, Switch, Wiring
from quantum_agents.switches import frames, programs
from quantum_agents.switches.fdb import Entry, Fdb
from quantum_agents.switches.firewalls import Firewalls
from quantum_agents.switches.links import HOOKED, Link, LinkError
from quantum_agents.switches.linuxbridge import latch, marks, tracking
from quantum_agents.switches.linuxbridge.bridges import INNER_VLAN, Bridges, keeps_nic
from quantum_agents.switches.linuxbridge.filter import Filter
from quantum_agents.switches.linuxbridge.gate import Gate
from quantum_agents.switches.local import Local, is_nameable, is_own, metadata_addresses
from quantum_agents.switches.ruleset import Deletions
from quantum_agents.switches.shield import BRIDGE_GROUP, NIC_GROUP, PORT_GROUP
from quantum_agents.switches.tunnels import Tunnels
from quantum_agents.switches.ways import examine_ways

log = logging.getLogger(__name__)

_RESUMING_SECONDS = 300  # TCP sends again at least every two minutes.


class LinuxBridge(Switch):
    """A Linux bridge for each segment."""

    network_types = frozenset({"flat", "vlan", "vxlan"})
    filters = True
    devices = ("veth", "bridge", "vlan")

    def __init__(self, settings: Any, uplinks: Mapping[str, str], tunnel_address: str = "") -> None:
        super().__init__(settings, uplinks, tunnel_address)
        self._local = Local(uplinks)
        self._links = self._local.links
        self._fdb = Fdb(self._links)
        self._tunnels = Tunnels(self._local, tunnel_address)
        self._bridges = Bridges(self._local, self._tunnels)
        self._deletions = Deletions()
        self._gate = Gate()
        self._filter = Filter()
        self._filtered: dict[str, tuple[str, PortFilter]] = {}
        """Each filtered device's bridge and filter."""
        self._newcomers: dict[str, float] = {}
        """When each device that is a moving guest's, or lately was, stops counting as one."""
        self._obstacle = ""
        """Why this kernel can enforce no filter."""
        self._seen: dict[str, Link] = {}
        """Each device as it was last shown. A plan is for that one, not for a later namesake."""
        self._again: set[str] = set()
        """Devices that need another look, though no event will say so."""
        self._firewalls = Firewalls()

    def offer(self) -> Offer:
        return Offer(vif_type="tap", bridges=self._local.uplink_bridges())

    def examine(self, networks: Collection[HostNetwork]) -> Iterator[Finding]:
        if programs.lack("nft"):
            yield Finding("switch", "not checked", "It takes `nft`.")
        else:
            yield from judged("switch", [tracking.obstacle()], "Linux bridges can filter ports.")
        self._links.open()
        self._links.catch_up()
        objections = self._bridges.objections()
        yield from examine_ways(self._local, self._tunnels, networks, objections, keeps_nic)

    def linux_bridges(self) -> Mapping[str, bool]:
        return dict.fromkeys(["qb*", *self._local.uplink_bridges().values()], True)

    def start(self) -> None:
        self._local.start()
        self._deletions.open()
        self._obstacle = tracking.obstacle()

    def wait(self, wakeup: int, seconds: float) -> None:
        sources = (self._links, self._local.ears, self._deletions)
        select.select([*(each.fileno() for each in sources), wakeup], [], [], seconds)

    def audit(self) -> None:
        self._audit_rules()
        settled = [name for name, end in self._newcomers.items() if end < time.monotonic()]
        for name in settled:
            del self._newcomers[name]
            self._filter.welcome(name, None)
        if self._obstacle:
            self._obstacle = tracking.obstacle()
        self._tunnels.audit()
        self._firewalls.audit(hooked=any(link.hooked for link in self._links.of_kind("bridge")))
        legs = [link for name, link in self._links.by_name.items() if LEG_NAME.fullmatch(name)]
        altered = self._fdb.read(legs)
        self._again.update(leg.name for leg in legs if leg.index in altered)

    def observe(self) -> Changes:
        if self._deletions.lost_a_table():
            self._audit_rules()
        self._links.catch_up()
        changed = self._links.take_changes()
        names = {link.name for link in changed} | self._local.newly_heard() | self._again
        self._again = set()
        if adopted := _newly_own(changed):
            names.update(link.name for link in self._bridges.members(adopted))
        if unhooked := self._unhooked(changed):
            names.update(link.name for link in self._bridges.members(unhooked))
        devices: dict[str, Device | None] = {}
        for name in names:
            if device := self._device(name):
                devices[name], self._seen[name] = device, self._links.by_name[name]
            elif self._seen.pop(name, None):
                devices[name] = None
        fabric = self._tunnels.damaged or self._firewalls.changed or not self._gate.raised
        fabric |= not self._obstacle and (not self._filter.raised or self._filter.pending)
        fabric |= any(map(self._local.concerns_fabric, changed))
        return Changes(devices=devices, fabric=fabric or any(map(self._tunnels.concerns, changed)))

    def apply(self, plan: Plan) -> Outcome:
        self._tunnels.note(plan.peers)
        if plan.networks is None:
            self._tunnels.commit()
        else:
            self._prepare(plan.networks)
        self._filter.note(plan.groups, plan.members)
        refused = {n for n, each in plan.devices.items() if self._obstacle and each and each.filter}
        devices = {name: None if name in refused else each for name, each in plan.devices.items()}
        for name, wiring in devices.items():
            self._set_rules(name, wiring)
        self._filter.settle()
        # The gate comes first: a namesake must have lost its name's place before it gets the group.
        self._gate.commit(*([] if self._obstacle else [self._filter]))
        latch.hold()
        fabric = None
        if plan.networks is not None:
            fabric = self._bridges.join(plan.networks)
            names = {site.bridge if site.shared else "qb*" for site in self._bridges.sites.values()}
            fabric = replace(fabric, problems=(*fabric.problems, *self._firewalls.problems(names)))
        wired, failures = set(), dict.fromkeys(refused, self._obstacle)
        # All that must be cut off is cut off before anything is joined.
        for name, wiring in sorted(devices.items(), key=lambda item: item[1] is not None):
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
        site = self._bridges.sites[wiring.segment.bridge]
        way = self._links.by_name.get(site.bridge) if site.shared else site.trunk
        if way is None:
            return
        ports = self._bridges.members({way.index}) if site.shared else [way]
        try:
            # No frame can be made to come from a tap, so the bridge floods until one does.
            for port in ports:
                if not site.shared or port.group != PORT_GROUP:
                    self._fdb.unlearn(port, wiring.mac_address)
            frames.send(way, frames.announcement(wiring.mac_address))
        except LinkError as error:
            log.warning("Port %s was not announced. %s", wiring.port_id, error)

    def _audit_rules(self) -> None:
        self._gate.audit()
        self._filter.audit()

    def _set_rules(self, name: str, wiring: Wiring | None) -> None:
        site = wiring and self._bridges.sites.get(wiring.segment.bridge)
        if not (wiring and site and (link := self._seen.get(name))):
            self._gate.close(name)
            self._unfilter(name)
            return
        mark = marks.of_port(link.index)
        self._gate.open(name, wiring, site.bridge, mark, exposed=site.shared)
        if wiring.filter and site.bridge in self._filter.zones:
            if not (wiring.resident or name in self._filtered):
                beside = (port for at, port in self._filtered.values() if at == site.bridge)
                tracking.forget(self._filter.zones[site.bridge], wiring.filter, beside)
            if not wiring.resident:
                self._newcomers[name] = math.inf
            elif self._newcomers.get(name) == math.inf:
                self._newcomers[name] = time.monotonic() + _RESUMING_SECONDS
            self._filter.welcome(name, mark if name in self._newcomers else None)
            self._filtered[name] = site.bridge, wiring.filter
            self._filter.open(name, mark, wiring.filter, site.bridge)
        else:
            self._unfilter(name)

    def _unfilter(self, name: str) -> None:
        self._filter.close(name)
        self._filter.welcome(name, None)
        self._filtered.pop(name, None)
        self._newcomers.pop(name, None)

    def _unhooked(self, changed: list[Link]) -> set[int]:
        """Bridges that someone has taken out of br_netfilter's sight."""
        now = (self._links.by_index.get(link.index) for link in changed if link.hooked)
        return {link.index for link in now if link and not link.hooked}

    def _prepare(self, networks: Mapping[str, HostNetwork]) -> None:
        before = self._bridges.sites
        self._bridges.prepare(networks)
        sites = self._bridges.sites
        ways = ((site.bridge, site.trunk.name if site.trunk else "") for site in sites.values())
        self._gate.set_networks(ways, metadata_addresses(networks))
        found = ((self._links.by_name.get(site.bridge), site.shared) for site in sites.values())
        self._filter.set_bridges(
            {link.name: (link.index, shared) for link, shared in found if link}
        )
        old, new = ({site.bridge for site in each.values()} for each in (before, sites))
        if bridges := {link.index for link in map(self._links.by_name.get, old ^ new) if link}:
            self._again.update(link.name for link in self._bridges.members(bridges))
        # A device that is on no bridge, and was meant for one that has been replaced.
        if any(before[key].bridge != sites[key].bridge for key in before.keys() & sites.keys()):
            self._again.update(self._seen)

    def _device(self, name: str) -> Device | None:
        link = self._links.by_name.get(name)
        if link is None or is_own(link, PORT_GROUP) or link.group == NIC_GROUP:
            return None
        bridge, master = self._bridge_of(link), self._links.by_index.get(link.master)
        owner = master.name if master and not bridge else None
        device = self._local.device(link, attached=bridge is not None, owner=owner)
        if device and not (device.barred or is_nameable(name)):
            device = replace(device, barred="has a name that nftables cannot match")
        if device and bridge:
            physical = next((key for key, each in self.uplinks.items() if each == bridge.name), "")
            return replace(device, segment_bridge=bridge.name, physical_network=physical)
        return device

    def _bridge_of(self, link: Link) -> Link | None:
        """The bridge that a device is on, if that makes it the agent's business.

        The operator's bridge has the operator's own guests too, and users choose MACs. So there
        only a name, or having been wired before, counts.
        """
        master = self._links.by_index.get(link.master)
        if master is None or master.kind != "bridge":
            return None
        if is_own(master, BRIDGE_GROUP) or link.group == PORT_GROUP:
            return master
        if not (PORT_TAP.fullmatch(link.name) or LEG_NAME.fullmatch(link.name)):
            return None
        in_use = (site.bridge for site in self._bridges.sites.values())
        return master if master.name in self.uplinks.values() or master.name in in_use else None

    def _close(self, link: Link) -> None:
        if self._bridge_of(link):
            self._pin(link, "")
            if self._bridges.own_bridge_of(link) and INNER_VLAN in link.bridge_vlans:
                self._links.set_bridge_vlan(link, INNER_VLAN, member=False)
            self._local.quarantine(link)
        else:
            self._local.quarantine_loose(link)

    def _wire(self, link: Link, wiring: Wiring) -> bool:
        site = self._bridges.sites.get(wiring.segment.bridge)
        bridge = self._links.by_name.get(site.bridge) if site else None
        if not (site and bridge and (site.shared or is_own(bridge, BRIDGE_GROUP))):
            raise LinkError(f"attach {link.name} to {wiring.segment.bridge}", errno.ENODEV)
        if wiring.filter and not bridge.hooked:
            self._links.change(bridge, kind="bridge", **HOOKED)
        # Unless they were set, a bridge takes the lowest MTU and the lowest MAC of its ports.
        ready = self._local.prepare(link, wiring, bridge.mtu if site.shared else 0)
        lower = site.shared and link.mac_address <= min(bridge.mac_address, "fe")
        # And it keeps for the host whatever is sent to the MAC of one of them.
        if lower or link.mac_address == wiring.mac_address:
            first = "fa" if link.mac_address.startswith("fe") else "fe"
            self._links.change(link, address=first + link.mac_address[2:])
            ready = False
        if not self._bridges.admit(link, bridge):
            self._fdb.held.pop(link.index, None)
            ready = False
        if wiring.leg:
            self._pin(link, wiring.mac_address)
        return ready

    def _pin(self, link: Link, mac_address: str) -> None:
        wanted = {Entry(mac_address)} if mac_address else set()
        if LEG_NAME.fullmatch(link.name):
            self._fdb.settle(link, wanted | self._fdb.held[link.index], wanted)


def _newly_own(changed: list[Link]) -> set[int]:
    """Bridges that became the agent's, or ceased to be, which their ports' events do not show."""
    bridges = [link for link in changed if link.kind == "bridge"]
    own = {link.index for link in bridges if is_own(link, BRIDGE_GROUP)}
    return own & {link.index for link in bridges if not is_own(link, BRIDGE_GROUP)}
