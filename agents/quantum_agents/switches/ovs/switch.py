"""Wires devices on Open vSwitch.

Flows name only port numbers that the agent requested, from a range that Open vSwitch never hands
out by itself. So a device that someone adds cannot inherit the flows of one that has gone.
"""

import errno
import os
import random
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import field
from msgspec.structs import replace
from ovs.poller import POLLIN, Poller

from quantum import model
from quantum.model.hoststate import HostNetwork
from quantum_agents.findings import Finding, judged
from quantum_agents.settings import DeviceName
from quantum_agents.switch import (
    Changes,
    Device,
    Fabric,
    Offer,
    Outcome,
    Plan,
    Switch,
    SwitchUnavailable,
    Wiring,
)
from quantum_agents.switches import frames, programs
from quantum_agents.switches.firewalls import Firewalls
from quantum_agents.switches.links import Link, LinkError
from quantum_agents.switches.local import Local, bridge_name, is_own, metadata_addresses
from quantum_agents.switches.nftables import Table
from quantum_agents.switches.ovs import offload, pipeline, prerequisites, tracking
from quantum_agents.switches.ovs.cache import Cache
from quantum_agents.switches.ovs.database import Attachment, Database, Interface, Refused
from quantum_agents.switches.ovs.layout import Layout
from quantum_agents.switches.ovs.openflow import OpenFlow
from quantum_agents.switches.ovs.patches import Patches, patch_name
from quantum_agents.switches.ovs.tables import Flows
from quantum_agents.switches.shield import PORT_GROUP
from quantum_agents.switches.tunnels import Tunnels
from quantum_agents.switches.ways import examine_ways

_NUMBERS = range(32768, 65280)
_SOCKET_PATH_BYTES = 107
_LONGEST_SOCKET = "ovs-vswitchd.4194304.ctl"  # With the highest process id.
_START_SECONDS = 3  # How long ovs-vswitchd may take over a bridge before that is a problem.
_SHIELD = f"""
    chain to_host {{ type filter hook prerouting priority -450; iifgroup {PORT_GROUP} drop; }}
    chain from_host {{ type filter hook output priority -450; oifgroup {PORT_GROUP} drop; }}
"""


def _run_dir() -> Path:
    return Path(os.getenv("OVS_RUNDIR") or "/var/run/openvswitch").absolute()


def _in_turn() -> Iterator[int]:
    """A number is reused as late as can be, by when the MACs learned on it are forgotten."""
    while True:
        yield from _NUMBERS


class OpenVSwitch(Switch):
    """One Open vSwitch bridge, with flows that keep its networks apart."""

    class Settings(model.Settings, frozen=True):
        run_dir: Path = field(default_factory=_run_dir)
        bridge: DeviceName = DeviceName("br-int")
        datapath_type: Literal["system", "netdev"] = "system"

        def __post_init__(self) -> None:
            if len(os.fsencode(self.run_dir / _LONGEST_SOCKET)) > _SOCKET_PATH_BYTES:
                raise ValueError("run_dir is too long for a socket's path. Name a short link to it")

    settings: Settings
    network_types = frozenset({"flat", "vlan", "vxlan"})
    filters = True
    programs = ("ovs-ofctl", "ovs-appctl")

    def __init__(
        self, settings: Settings, uplinks: Mapping[str, str], tunnel_address: str = ""
    ) -> None:
        super().__init__(settings, uplinks, tunnel_address)
        self._bridge = str(settings.bridge)
        self._local = Local(uplinks)
        self._links = self._local.links
        self._shield = Table("inet", "quantum_shield", _SHIELD)
        self._tunnels = Tunnels(self._local, tunnel_address)
        self._userspace = settings.datapath_type == "netdev"
        self._patches = Patches(self._local, userspace=self._userspace)
        self._database = Database(settings.run_dir / "db.sock", self._bridge)
        self._openflow = OpenFlow(settings.run_dir / f"{self._bridge}.mgmt")
        self._cache = Cache(settings.run_dir)
        self._layout = Layout(userspace=self._userspace)
        self._known: set[str] = set()
        self._numbers: dict[str, int] = {}
        """The port number that each guest device's flows name."""
        self._turns = _in_turn()
        self._firewalls = Firewalls()
        self._trunks: set[str] = set()

    def offer(self) -> Offer:
        details = {"datapath_type": self.settings.datapath_type, "ovs_hybrid_plug": False}
        return Offer(vif_type="ovs", bridge=self._bridge, vif_details=details)

    def start(self) -> None:
        for program in self.programs:
            programs.require(program)
        self._local.start()

    def examine(self, networks: Collection[HostNetwork]) -> Iterator[Finding]:
        self._links.open()
        self._links.catch_up()
        faults = [prerequisites.datapath_lack(userspace=self._userspace)]
        try:
            self._database.catch_up()
            if not prerequisites.control_socket(self.settings.run_dir):
                faults.append("ovs-vswitchd is not running. Start Open vSwitch.")
            elif self._database.bridge and not self._openflow.connected():
                faults.append(self._why_unserved())
            else:
                self._refuse_anothers_bridge()
        except SwitchUnavailable as error:
            faults.append(str(error))
        yield from judged(
            "switch", faults, f"Open vSwitch runs, and {self._bridge} is no one else's."
        )
        yield from examine_ways(self._local, self._tunnels, networks, self._objections())

    def linux_bridges(self) -> Mapping[str, bool]:
        return dict.fromkeys(self._local.uplink_bridges().values(), False)

    def wait(self, wakeup: int, seconds: float) -> None:
        self._openflow.get_ready()
        poller, sources = Poller(), (self._links, self._openflow, self._local.ears)
        for descriptor in (wakeup, *(source.fileno() for source in sources)):
            poller.fd_wait(descriptor, POLLIN)
        self._database.wait(poller)
        poller.timer_wait(int(seconds * 1000) + 1)
        poller.block()

    def audit(self) -> None:
        self._shield.audit()
        self._patches.audit()
        self._tunnels.audit()
        self._firewalls.audit()
        self._database.catch_up()  # Without its database, ovs-vswitchd keeps callers waiting.
        self._openflow.audit(self._layout)
        if self._userspace and self._openflow.disturbed and self._openflow.in_step:
            self._openflow.disturbed = not self._cache.refresh()

    def observe(self) -> Changes:
        self._links.catch_up()
        self._database.catch_up()
        self._ensure_bridge()
        links = self._links.take_changes()
        names = self._database.take_changes() | {link.name for link in links}
        fabric = not (self._openflow.in_step and self._shield.raised)
        fabric |= self._tunnels.damaged or self._patches.damaged or self._firewalls.changed
        fabric |= any(map(self._tunnels.concerns, links))
        fabric |= any(map(self._local.concerns_fabric, links))
        fabric |= not names.isdisjoint([*self.uplinks.values(), *self._trunks])
        names |= self._local.newly_heard()
        devices: dict[str, Device | None] = {}
        for name in names:
            if device := self._device(name):
                devices[name] = device
                self._known.add(name)
            elif name in self._known or self._here(name):
                devices[name] = None
                self._known.discard(name)
        return Changes(devices=devices, fabric=fabric)

    def apply(self, plan: Plan) -> Outcome:
        self._shield.commit()
        self._tunnels.note(plan.peers)
        self._layout.set_groups(plan.groups)
        self._layout.set_members(plan.members)
        attachments: dict[str, Attachment | None] = {}
        fabric = None if plan.networks is None else self._carry(plan.networks, attachments)
        self._tunnels.commit()
        wired, failures = set(), {}
        ready: list[Link] = []
        for name in plan.devices:  # All go before any comes, as a number may have changed hands.
            if name in self._numbers:
                self._layout.set_guest(self._numbers.pop(name), None)
        for name, wiring in plan.devices.items():
            link, row = self._links.by_name.get(name), self._here(name)
            self._patches.set_guest(name, wiring)
            try:
                if link and wiring:
                    prepared = self._local.prepare(link, wiring)
                    if self._wire(link, wiring, attachments) and prepared:
                        ready.append(link)
                    elif row and row.error and name not in attachments:
                        failures[name] = f"Open vSwitch cannot use {name}: {row.error}."
                elif link and row and name in self._known:
                    self._local.quarantine(link, row.iface_id)
                elif row and row.role == "guest":
                    attachments[name] = None
                elif link and name not in self._database.interfaces:
                    self._local.quarantine_loose(link)
            except LinkError as error:
                failures[name] = str(error)
        self._patches.commit()
        # Flows first: a number must have lost its old ones before a new device is given it.
        self._send_flows()
        # A guest speaks as soon as it has a carrier, and would wait a second to repeat itself.
        for link in ready:
            try:
                if link.up:
                    wired.add(link.name)
                else:
                    self._links.change(link, state="up")
            except LinkError as error:
                failures[link.name] = str(error)
        failures |= self._database.attach(attachments)
        return Outcome(wired=wired, failures=failures, fabric=fabric)

    def announce(self, device: str, wiring: Wiring) -> None:
        number, frame = self._numbers[device], frames.announcement(wiring.mac_address)
        self._openflow.add_transient(tracking.resuming(number, wiring))
        self._openflow.inject(number, frame, pipeline.announcing(wiring))

    def _send_flows(self) -> None:
        """The userspace tracker loses its connections when ovs-vswitchd loses its flows."""
        lost = self._userspace and not self._openflow.in_step and not self._openflow.programmed()
        self._openflow.send(self._layout)
        resuming: Flows = {}
        for number, wiring in self._layout.guests.items() if lost else ():
            if number in self._database.holders:
                resuming |= tracking.resuming(number, wiring)
        self._openflow.add_transient(resuming)

    def _here(self, name: str) -> Interface | None:
        row = self._database.interfaces.get(name)
        return row if row and row.here else None

    def _device(self, name: str) -> Device | None:
        link, row = self._links.by_name.get(name), self._database.interfaces.get(name)
        if name == self._bridge or name in self.uplinks.values() or (row and row.role == "uplink"):
            return None
        if row and row.here and row.type:
            barred = f"is an Open vSwitch port of type {row.type}, not a tap or a veth"
            return Device(name=name, iface_id=row.iface_id, attached=True, barred=barred)
        if link is None or is_own(link, PORT_GROUP):
            return None
        master = self._foreign_master(link)
        owner = master.name if master else None
        if row and not row.here:
            owner = "another Open vSwitch bridge"
        device = self._local.device(link, attached=bool(row and row.here), owner=owner)
        return replace(device, iface_id=row.iface_id) if device and row else device

    def _foreign_master(self, link: Link) -> Link | None:
        master = self._links.by_index.get(link.master)
        return master if master and master.kind != "openvswitch" else None

    def _wire(self, link: Link, wiring: Wiring, attachments: dict[str, Attachment | None]) -> bool:
        """True if the device is already on the bridge, with its number."""
        number = self._numbers[link.name] = self._number(link, "guest", attachments)
        self._layout.set_guest(number, wiring)
        return self._database.holders.get(number) == link.name

    def _number(self, link: Link, role: str, attachments: dict[str, Attachment | None]) -> int:
        """A device that was made again gets a new one, which makes the switch open it afresh."""
        row, holders = self._here(link.name), self._database.holders
        if (
            row
            and row.requested in _NUMBERS
            and row.ifindex == link.index
            and holders.get(row.requested, link.name) == link.name
            and row.requested not in self._layout.guests
        ):
            return row.requested
        unused = (n for n in islice(self._turns, len(_NUMBERS)) if not self._database.uses(n))
        if (number := next(unused, None)) is None:
            raise LinkError(f"find a port number for {link.name}", errno.ENOSPC)
        attachments[link.name] = Attachment(number, link.index, role)
        return number

    def _carry(
        self, networks: Mapping[str, HostNetwork], attachments: dict[str, Attachment | None]
    ) -> Fabric:
        present = list(filter(None, map(self._links.by_name.get, self.uplinks.values())))
        objections = self._objections()
        refusals, problems = self._local.raise_uplinks(objections)
        host_vlans = self._local.host_vlans()
        ways = self._tunnels.carry(networks.values())
        shared = set()
        for id, network in networks.items():
            way, fault = ways[id] = ways.get(id) or self._local.trunk(network, refusals, host_vlans)
            try:
                if way and way.kind == "bridge":
                    shared.add(way.name)
                    ways[id] = self._patches.ensure(patch_name(network.segment, way), way), fault
                elif way and way.tunnel and self._userspace:
                    offload.turn_off(way, offload.MERGING)
            except LinkError as error:
                ways[id] = None, str(error)
        ports = {way.name: way for way, _ in ways.values() if way}
        problems += self._patches.keep(ports) + self._tunnels.problems()
        problems += self._firewalls.problems(shared)
        for link in present:
            if link.name not in objections and link.kind != "bridge":
                ports[link.name] = link
        numbers = {name: self._number(link, "uplink", attachments) for name, link in ports.items()}
        self._trunks = set(numbers)
        for old in self._database.interfaces.values():
            if old.here and old.role == "uplink" and old.name not in numbers:
                attachments[old.name] = None
        trunks: dict[int, tuple[int, int] | None] = {}
        faults = {}
        for network in networks.values():
            uplink, fault = ways[network.id]
            trunk = None
            if uplink:
                tagged = network.segment.network_type == "vlan"
                trunk = numbers[uplink.name], (network.segment.segmentation_id or 0) * tagged
                if self._database.holders.get(trunk[0]) != uplink.name:
                    row = self._here(uplink.name)
                    why = f": {row.error}" if row and row.error else " yet"
                    fault = f"Open vSwitch has not attached the uplink {uplink.name}{why}."
            trunks[pipeline.key(network.segment)] = trunk
            if fault:
                faults[network.id] = fault
        self._layout.set_networks(trunks)
        self._layout.set_metadata(metadata_addresses(networks))
        self._links.catch_up()
        carried = {network.segment.bridge for network in networks.values()}
        carried.update(map(bridge_name, self._tunnels.devices() + self._patches.all()))
        return Fabric(carried=frozenset(carried), faults=faults, problems=tuple(problems))

    def _objections(self) -> dict[str, str]:
        present = filter(None, map(self._links.by_name.get, self.uplinks.values()))
        return {link.name: why for link in present if (why := self._objection(link))}

    def _objection(self, uplink: Link) -> str:
        row = self._database.interfaces.get(uplink.name)
        if row and (row.type or not row.here):
            return "is a part of another Open vSwitch bridge. Name a device that is on none"
        if self._foreign_master(uplink):
            return self._local.enslaved(uplink)
        # The userspace datapath takes copies of frames, so there the host keeps its own.
        if uplink.addressed and uplink.kind != "bridge" and self.settings.datapath_type == "system":
            return (
                "has an address of the host's, which would stop working on Open vSwitch. Move the "
                "address to a VLAN device or another NIC, or to a Linux bridge that is the uplink"
            )
        return ""

    def _ensure_bridge(self) -> None:
        bridge, datapath_type = self._database.bridge, self.settings.datapath_type
        own = bridge and bridge.own
        in_order = bridge and own and bridge.secure and bridge.datapath_type == datapath_type
        self._refuse_anothers_bridge()
        if not in_order:
            self._openflow.in_step = False
            try:
                self._database.set_up_bridge(datapath_type, "fe:" + random.randbytes(5).hex(":"))
            except Refused as error:
                raise SwitchUnavailable(
                    f"Open vSwitch's database refused the bridge {self._bridge}: {error}."
                ) from None
        deadline = time.monotonic() + (0 if in_order else _START_SECONDS)
        while not self._openflow.connected():
            if time.monotonic() >= deadline:
                raise SwitchUnavailable(self._why_unserved())
            time.sleep(0.01)

    def _refuse_anothers_bridge(self) -> None:
        bridge = self._database.bridge
        if (bridge and bridge.controlled) or (not (bridge and bridge.own) and self._in_use()):
            raise SwitchUnavailable(
                f"{self._bridge} has a controller, flows or the host's address, or is no Open "
                "vSwitch bridge, so it is someone else's. Choose another with [ovs] bridge."
            )

    def _in_use(self) -> bool:
        link = self._links.by_name.get(self._bridge)
        if link and (link.addressed or link.kind not in ("tun", "openvswitch")):
            return True
        if self._database.bridge and not self._openflow.connected():
            raise SwitchUnavailable(self._why_unserved())
        return bool(self._database.bridge) and self._openflow.programmed()

    def _why_unserved(self) -> str:
        mend = prerequisites.datapath_lack(userspace=self._userspace) or "Is it running?"
        return f"ovs-vswitchd does not serve the bridge {self._bridge}. {mend}"
