"""Keeps a switch and the services in step with the wanted state, and says what came of it."""

import logging
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from quantum.hints import lead
from quantum.model.filters import MemberKey
from quantum.model.hoststate import HostPort, HostState, HostUpdate, PortReport, Report, Stray
from quantum_agents import repairs
from quantum_agents.placement import (
    Clue,
    Index,
    Placement,
    concerned,
    device_clues,
    place,
    port_clues,
    unusable,
)
from quantum_agents.service import LEG_NAME, delta
from quantum_agents.services import Services
from quantum_agents.switch import Device, Fabric, Outcome, Plan, Switch

log = logging.getLogger(__name__)


class Reconciler:
    """Changes only mark what needs another look, and `step` looks. Start-up marks everything."""

    def __init__(self, switch: Switch, services: Services | None = None) -> None:
        self._switch = switch
        self._services = services or Services()
        self._state: HostState | None = None
        self._unusable: dict[str, str] = {}
        self._ports = Index(port_clues)
        self._devices = Index(device_clues)
        self._fabric = Fabric()

        self._dirty: set[Clue] = set()
        self._gone: set[str] = set()
        self._dirty_peers: set[str] = set()
        self._dirty_groups: set[str] = set()
        self._dirty_members: set[MemberKey] = set()
        self._networks_dirty = False
        self._unsettled: set[str] = set()
        """Devices that failed, or are on their way."""
        self._failures: dict[str, str] = {}
        self._overdue: set[str] = set()
        self._rewired: dict[str, float] = {}
        """When each port's device was last found other than it had been left."""

        self._arriving: set[str] = set()
        """Ports that have been inactive here, and have not been announced since."""
        self._invited: set[str] = set()
        """The ids of the bindings that a guest may take on its own word."""

        self._wiring: dict[str, PortReport] = {}
        """Each guest port's status as far as the switch goes."""
        self._unjudged: set[str] = set()
        self._statuses: dict[str, PortReport] = {}
        self._unreported: set[str] = set()
        self._strays: dict[str, Stray] = {}
        self._left_open: dict[str, str] = {}
        """Why a device could not be cut off or cleaned up after."""

    def want(self, state: HostState, update: HostUpdate | None = None) -> None:
        """Aim for `state`, which `update` led to."""
        before, self._state = self._state, state
        changed = delta(before or HostState(), state)
        if before is None or update is None or update.complete:
            self._statuses.clear()
            self._put_ports(changed.ports | state.ports.keys(), state)
            self._networks_dirty = True
        else:
            self._put_ports(changed.ports, state)
            self._mark_ports_of(changed.networks & before.networks.keys())
            self._networks_dirty |= bool(changed.networks)
        self._dirty_peers |= changed.peers
        self._dirty_groups |= changed.groups
        self._dirty_members |= changed.members
        if self._networks_dirty:
            self._unusable = unusable(state.networks, self._switch.network_types)
        self._services.want(state, changed)

    def audit(self) -> None:
        """Look for silent damage, and try again whatever has not worked."""
        if self._state is None:
            return
        self._services.audit()
        self._switch.audit()
        self._overdue = set(self._unsettled)
        self._mark_devices(self._unsettled)
        self._networks_dirty |= bool(self._fabric.faults or self._fabric.problems)

    def step(self) -> bool:
        """Observe, plan and apply once. False if there was nothing to do."""
        # Services come first, so that a guest's first frame finds them ready.
        served = self._state is not None and self._services.step()
        changes = self._switch.observe()
        for name, device in changes.devices.items():
            if LEG_NAME.fullmatch(name):
                self._services.see_leg(name, device is not None)
                continue
            self._dirty |= self._devices.put(name, device)
            if device is None:
                self._gone.add(name)
        self._networks_dirty |= changes.fabric
        if self._state is None:  # Not knowing what is wanted is not the same as wanting nothing.
            return False
        marked = self._dirty or self._gone or self._dirty_peers or self._services.dirty_legs
        filters = self._dirty_groups or self._dirty_members
        if busy := bool(marked or filters or self._networks_dirty):
            try:
                self._apply(self._state)
            except BaseException:
                self._put_ports(list(self._ports.items), self._state)
                self._mark_devices(self._devices.items)
                self._services.mark_legs_on(self._state.networks)
                self._dirty_groups.update(self._state.groups)
                self._dirty_members.update(self._state.members)
                self._networks_dirty = True
                raise
        self._judge(self._state)
        return busy or served

    def report(self) -> Report:
        """The ports whose status has changed since the last call, and all the rest of the news."""
        ports = tuple(self._statuses[id] for id in self._unreported if id in self._statuses)
        self._unreported.clear()
        for port in ports:
            bound = self._ports.items.get(port.port_id)
            subject = f"{lead(bound.request_id) if bound else ''}Port {port.port_id}"
            log.info("%s: %s", subject, "wired." if port.wired else port.reason)
        if self._state is None or self._networks_dirty:
            return Report(ports=ports)
        return Report(
            ports=ports,
            released=tuple(
                release.id
                for release in self._state.releases
                if release.segment.bridge not in self._fabric.carried
            ),
            strays=tuple(self._strays[name] for name in sorted(self._strays)),
        )

    @property
    def statuses(self) -> Mapping[str, PortReport]:
        return self._statuses

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self._fabric.problems, *self._left_open.values(), *self._services.problems)

    def placement_of(self, port_id: str) -> tuple[Placement, list[Device]]:
        """And the devices that might be the port's."""
        ports, devices = concerned([("id", port_id)], self._ports, self._devices)
        networks = self._state.networks if self._state else {}
        return place(ports, devices, networks, self._unusable, self._invited), devices

    def failure_of(self, device: str) -> str | None:
        """Of one that is to be wired: empty if it is, and None while it is on its way."""
        return self._failures.get(device, None if device in self._unsettled else "")

    def fault_of(self, segment_id: str) -> str:
        return self._unusable.get(segment_id) or self._fabric.faults.get(segment_id, "")

    def has_rewired(self, port_id: str) -> bool:
        return port_id in self._rewired and repairs.is_recent(self._rewired[port_id])

    def _apply(self, state: HostState) -> None:
        networks = None
        if self._networks_dirty:
            networks = {id: net for id, net in state.networks.items() if id not in self._unusable}
            self._mark_devices(self._unsettled)
        ports, devices = concerned(self._dirty, self._ports, self._devices)
        placement = place(ports, devices, state.networks, self._unusable, self._invited)
        names = self._gone | {device.name for device in devices}
        legs = self._services.wirings(self._services.dirty_legs, state, self._unusable)
        plan = Plan(
            networks=networks,
            devices={**legs, **{name: placement.wirings.get(name) for name in sorted(names)}},
            peers={id: state.peers.get(id) for id in self._dirty_peers},
            groups={id: state.groups.get(id) for id in self._dirty_groups},
            members={key: state.members.get(key) for key in self._dirty_members},
        )
        outcome = self._switch.apply(plan)

        self._dirty, self._gone, self._networks_dirty = set(), set(), False
        self._dirty_peers, self._services.dirty_legs = set(), set()
        self._dirty_groups, self._dirty_members = set(), set()
        if fabric := outcome.fabric:
            changed = {id for id, _ in fabric.faults.items() ^ self._fabric.faults.items()}
            self._mark_ports_of(changed)
            self._services.mark_legs_on(changed)
            self._fabric = fabric
        self._services.note_legs(legs, outcome, state, self._fabric.faults, self._unusable)
        self._unsettled -= names
        self._unsettled |= (outcome.failures.keys() & names) | (
            placement.wirings.keys() - outcome.wired
        )
        self._overdue &= self._unsettled
        for name in names:
            self._left_open.pop(name, None)
            self._failures.pop(name, None)
            if name in outcome.failures:
                self._failures[name] = outcome.failures[name]
            if name in outcome.failures and name not in placement.wirings:
                self._left_open[name] = outcome.failures[name]
            known = self._strays.pop(name, None)
            if stray := placement.strays.get(name):
                self._strays[name] = stray
                if stray != known:
                    log.warning("Stray device: %s", stray.reason)
        self._note_statuses(placement, outcome)
        for name in outcome.wired & names:
            wiring = placement.wirings[name]
            port = self._ports.items[wiring.port_id]
            if wiring.hearsay:
                self._invited.add(port.binding_id)
            if port.active and port.id in self._arriving:
                self._switch.announce(name, wiring)
                self._arriving.remove(port.id)

    def _note_statuses(self, placement: Placement, outcome: Outcome) -> None:
        def fault_of(port_id: str) -> str:
            return self._fabric.faults.get(self._ports.items[port_id].segment_id, "")

        reasons = {id: f"{why} {fault_of(id)}".rstrip() for id, why in placement.refusals.items()}
        for name, wiring in placement.wirings.items():
            fault, last = fault_of(wiring.port_id), self._wiring.get(wiring.port_id)
            if last and last.wired and name not in outcome.wired:
                self._rewired[wiring.port_id] = time.monotonic()
            if fault or name in outcome.wired or name in outcome.failures:
                reasons[wiring.port_id] = fault or outcome.failures.get(name, "")
            elif name in self._overdue:
                reasons[wiring.port_id] = f"The switch has not finished attaching {name}."
        for id, reason in reasons.items():
            binding_id = self._ports.items[id].binding_id
            ready = not reason or (id in placement.awaited and not fault_of(id))
            self._wiring[id] = PortReport(
                port_id=id, binding_id=binding_id, wired=not reason, reason=reason, ready=ready
            )
        self._unjudged.update(reasons)

    def _judge(self, state: HostState) -> None:
        """A port works only if both the switch and every service say so."""
        ids, self._unjudged = self._unjudged | self._services.take_reconsidered(), set()
        for port in filter(None, map(state.ports.get, ids)):
            status = self._wiring.get(port.id)
            if port.role != "guest":
                status = PortReport(port_id=port.id, binding_id=port.binding_id, wired=True)
            if status is None or status.binding_id != port.binding_id:
                continue
            if status.wired or status.ready:
                objection = self._services.verdict(port)
                if objection is None:
                    continue
                if objection:
                    status = replace(status, wired=False, ready=False, reason=objection)
            if self._statuses.get(port.id) != status:
                self._statuses[port.id] = status
                self._unreported.add(port.id)

    def _put_ports(self, ids: Iterable[str], state: HostState) -> None:
        for id in ids:
            old, port = self._ports.items.get(id), state.ports.get(id)
            if port and port.role != "guest":
                self._unjudged.add(id)
                port = None
            self._dirty |= self._ports.put(id, port)
            if (old and old.binding_id) != (port and port.binding_id):
                self._invited.discard(old.binding_id if old else "")
                if port and self._was_heard(port):
                    self._invited.add(port.binding_id)
            if port is None:
                self._wiring.pop(id, None)
                self._statuses.pop(id, None)
                self._rewired.pop(id, None)
                self._arriving.discard(id)
            elif not port.active:
                self._arriving.add(id)

    def _was_heard(self, port: HostPort) -> bool:
        mac = port.mac_address.lower()
        names = self._devices.having(("mac", mac))
        return any(self._devices.items[name].heard_mac == mac for name in names)

    def _mark_devices(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._devices.items:
                self._dirty.add(("name", name))
            else:
                self._gone.add(name)

    def _mark_ports_of(self, network_ids: set[str]) -> None:
        if network_ids:
            ports = self._ports.items.values()
            self._dirty.update(("id", port.id) for port in ports if port.segment_id in network_ids)
