"""Decides which device is which port's. Nothing here does I/O."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from ipaddress import IPv4Network, collapse_addresses
from typing import Generic, TypeVar

from msgspec import Struct

from quantum.model.hoststate import HostNetwork, HostPort, Stray
from quantum.model.resources import interface_tap, tap_name
from quantum_agents.filters import filter_of
from quantum_agents.switch import Device, Wiring

T = TypeVar("T")
Clue = tuple[str, str]

PORT_TAP = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]{2}")
_SEGMENT_BRIDGE = re.compile(r"qb[0-9a-f]{12}")


def port_clues(port: HostPort) -> set[Clue]:
    mac = port.mac_address.lower()
    clues = {("id", port.id), ("name", tap_name(port.id)), ("mac", mac), ("mac", "fe" + mac[2:])}
    clues |= {("interface", port.interface_id), ("name", interface_tap(port.interface_id))}
    return {clue for clue in clues if clue[1]}


def device_clues(device: Device) -> set[Clue]:
    clues = {("id", device.iface_id), ("id", device.last_port), ("mac", device.mac_address)}
    clues |= {("mac", device.heard_mac), ("interface", device.iface_id)}
    return {("name", device.name), *(clue for clue in clues if clue[1])}


class Index(Generic[T]):
    """Ports or devices, by their key and by each clue that could tie one to the other."""

    def __init__(self, clues: Callable[[T], set[Clue]]) -> None:
        self.clues = clues
        self.items: dict[str, T] = {}
        self._keys: dict[Clue, set[str]] = {}

    def put(self, key: str, item: T | None) -> set[Clue]:
        """Add, replace or remove an item. Returns the clues that it had and has."""
        old = self.clues(self.items.pop(key)) if key in self.items else set()
        for clue in old:
            self._keys[clue].discard(key)
            if not self._keys[clue]:
                del self._keys[clue]
        if item is None:
            return old
        self.items[key] = item
        for clue in (new := self.clues(item)):
            self._keys.setdefault(clue, set()).add(key)
        return old | new

    def having(self, clue: Clue) -> set[str]:
        return self._keys.get(clue, set())


def concerned(
    clues: Iterable[Clue], ports: Index[HostPort], devices: Index[Device]
) -> tuple[list[HostPort], list[Device]]:
    """All that a change to these clues can affect. Placing it alone gives what placing all does."""
    seen = set(clues)
    queue = list(seen)

    def follow(index: Index[T], clue: Clue, found: dict[str, T]) -> None:
        for key in index.having(clue) - found.keys():
            found[key] = index.items[key]
            queue.extend(more := index.clues(found[key]) - seen)
            seen.update(more)

    some_ports: dict[str, HostPort] = {}
    some_devices: dict[str, Device] = {}
    while queue:
        clue = queue.pop()
        follow(ports, clue, some_ports)
        follow(devices, clue, some_devices)
    return list(some_ports.values()), list(some_devices.values())


def unusable(networks: Mapping[str, HostNetwork], types: Collection[str]) -> dict[str, str]:
    """Why a switch that carries segments of these types must not be given a network, by its id."""
    reasons = {}
    for network in networks.values():
        segment = network.segment
        if segment.network_type not in types:
            reasons[network.id] = (
                f"This host's switch cannot wire a segment of type '{segment.network_type}'. "
                f"It can wire: {', '.join(sorted(types))}."
            )
        elif segment.network_type == "vlan" and not 1 <= (segment.segmentation_id or 0) <= 4094:
            reasons[network.id] = f"The network's VLAN, {segment.segmentation_id}, is not 1-4094."
        elif segment.network_type == "vxlan" and not 0 < (segment.segmentation_id or 0) < 1 << 24:
            reasons[network.id] = f"The network's VXLAN id, {segment.segmentation_id}, is invalid."
        elif not _SEGMENT_BRIDGE.fullmatch(segment.bridge):
            reasons[network.id] = f"The id of the network's segment, {segment.id!r}, is no UUID."
    return reasons


class Placement(Struct):
    wirings: dict[str, Wiring] = {}
    """By device."""
    refusals: dict[str, str] = {}
    """Why each other port gets no device."""
    awaited: set[str] = set()
    """Those of them that lack nothing else."""
    strays: dict[str, Stray] = {}


def place(
    ports: Iterable[HostPort],
    devices: Iterable[Device],
    networks: Mapping[str, HostNetwork],
    unusable: Mapping[str, str],
    invited: Container[str] = (),
) -> Placement:
    """Give each port at most one device. In any doubt a device gets no port.

    `invited` holds the ids of the bindings that were made for a guest which had been heard.
    """
    index = Index(port_clues)
    for port in ports:
        index.put(port.id, port)
    placement = Placement()
    claims: dict[str, list[Device]] = defaultdict(list)
    near_misses: dict[str, str] = {}
    hearsay: set[str] = set()

    def turn_away(device: Device, port_ids: Iterable[str], why: str) -> None:
        reason = f"{device.name} {why}."
        near_misses.update(dict.fromkeys(port_ids, reason))
        if device.attached or (PORT_TAP.fullmatch(device.name) and not device.barred):
            mac = device.heard_mac or device.mac_address
            placement.strays[device.name] = Stray(
                device=device.name, mac_address=mac, reason=reason, interface_id=device.iface_id
            )

    for device in sorted(devices, key=lambda device: device.name):
        matches = sorted(_matches(device, index))
        heard = [] if matches else _heard(device, index)
        matches = matches or [port.id for port in heard]
        if heard or (device.hearsay and not device.iface_id):
            hearsay.add(device.name)
        why = _objection(device, [index.items[match] for match in matches], networks)
        if heard and not (why or device.segment_bridge or heard[0].binding_id in invited):
            why = (
                f"has only its guest's word that it is port {heard[0].id}, which was bound here "
                f"first. Name it {tap_name(heard[0].id)}, or give it that iface-id"
            )
        if why:
            turn_away(device, matches, why)
        else:
            claims[matches[0]].append(device)

    for port in index.items.values():
        rivals = claims[port.id]
        best = [device for device in rivals if device.name not in hearsay] or rivals
        # A newcomer must not be able to cut off a guest that is running.
        best = [device for device in best if device.last_port == port.id] or best
        winner = best[0] if len(best) == 1 else None
        for device in rivals:
            if device is not winner:
                others = ", ".join(rival.name for rival in rivals if rival is not device)
                why = f"claims port {port.id}, and so does {others}. Remove all but one"
                turn_away(device, [port.id], why)
        disabled = (
            "" if port.admin_state_up else "The port is cut off, as its admin_state_up is false."
        )
        if reason := disabled or closed(port.segment_id, networks, unusable):
            placement.refusals[port.id] = reason
        elif winner is None:
            placement.awaited.add(port.id)
            name = interface_tap(port.interface_id) or tap_name(port.id)
            placement.refusals[port.id] = near_misses.get(port.id) or (
                f"No device for this port is on the host yet. Plug one named {name}."
            )
        else:
            network = networks[port.segment_id]
            placement.wirings[winner.name] = Wiring(
                port_id=port.id,
                mac_address=port.mac_address.lower(),
                segment=network.segment,
                mtu=network.mtu,
                hearsay=winner.name in hearsay,
                divert_to=port.divert_to,
                undiverted=_undiverted(network) if port.divert_to else (),
                resident=port.active,
                filter=filter_of(port, network),
            )
    return placement


def _undiverted(network: HostNetwork) -> tuple[str, ...]:
    cidrs = [subnet.cidr for subnet in network.subnets if subnet.ip_version == 4]
    cidrs += filter(None, [network.metadata_address])
    return tuple(map(str, collapse_addresses(map(IPv4Network, cidrs))))


def _matches(device: Device, ports: Index[HostPort]) -> set[str]:
    by_id = ports.having(("id", device.iface_id))
    # Users choose interface ids, so one never takes a device from the port that has its MAC.
    if not (by_id or device.last_port in ports.having(("mac", device.mac_address))):
        by_id = ports.having(("interface", device.iface_id))
    by_name = ports.having(("name", device.name))
    if by_id:
        return by_id if by_id <= by_name else by_id | by_name
    # A device named for one port is never another's, whatever its MAC. An unknown iface-id
    # proves nothing, as libvirt invents one when it is given none.
    named = by_name or PORT_TAP.fullmatch(device.name)
    found = by_name if named else ports.having(("mac", device.mac_address))
    if device.last_port and not named:  # Users choose MACs, so one never moves a guest's device.
        found = found & {device.last_port}
    last = ports.having(("id", device.last_port))
    return last if last and (last <= found or not (found or named or device.iface_id)) else found


def _heard(device: Device, ports: Index[HostPort]) -> list[HostPort]:
    alike = (ports.items[id] for id in sorted(ports.having(("mac", device.heard_mac))))
    return [port for port in alike if port.mac_address.lower() == device.heard_mac]


def _objection(device: Device, ports: list[HostPort], networks: Mapping[str, HostNetwork]) -> str:
    if device.barred:
        return device.barred
    if not ports:
        return "matches no port that is bound to this host, by iface-id, name or MAC"
    if len(ports) > 1:
        return f"matches several ports ({', '.join(port.id for port in ports)}), so it gets none"
    network = networks.get(ports[0].segment_id)
    if network and not _may_be_on(device, network):
        home = network.segment.bridge
        if network.segment.network_type == "flat":
            home = f"the bridge of {network.segment.physical_network}"
        return (
            f"is on {device.segment_bridge}, another network's bridge. "
            f"Port {ports[0].id} belongs on {home}"
        )
    return ""


def _may_be_on(device: Device, network: HostNetwork) -> bool:
    segment = network.segment
    if device.segment_bridge in ("", segment.bridge):
        return True
    if network.host_bridge:
        return device.segment_bridge == network.host_bridge.name
    return segment.network_type == "flat" and device.physical_network == segment.physical_network


def closed(
    segment_id: str, networks: Mapping[str, HostNetwork], unusable: Mapping[str, str]
) -> str:
    """Why nothing may be joined to a segment."""
    if segment_id not in networks:
        return f"The server did not describe segment {segment_id} to this host."
    if not networks[segment_id].admin_state_up:
        return "The port is cut off, as its network's admin_state_up is false."
    return unusable.get(segment_id, "")
