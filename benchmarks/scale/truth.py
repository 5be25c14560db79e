"""The guests that the benchmark has asked for, and so what each host must have been told."""

from collections import defaultdict
from typing import NamedTuple

from quantum.model.hoststate import Endpoint, HostState


class Guest(NamedTuple):
    id: str
    project_id: str
    network_id: str
    group_id: str
    host: str
    mac_address: str
    ip_address: str
    dns_name: str


class Truth:
    def __init__(self) -> None:
        self.on_host: defaultdict[str, set[Guest]] = defaultdict(set)
        self.on_network: defaultdict[str, set[Guest]] = defaultdict(set)
        self.in_group: defaultdict[str, set[Guest]] = defaultdict(set)

    def add(self, guest: Guest) -> None:
        for guests in self._places(guest):
            guests.add(guest)

    def remove(self, guest: Guest) -> None:
        for guests in self._places(guest):
            guests.remove(guest)

    def everyone(self) -> list[Guest]:
        return [guest for guests in self.on_host.values() for guest in guests]

    def faults(self, host: str, state: HostState) -> list[str]:
        """The parts of a host's state that are not as they should be."""
        own = self.on_host[host]
        groups = {guest.group_id for guest in own}
        carried = {network.network_id for network in state.networks.values()}
        served = served_by(state)
        peers = (g for id in carried for g in self.on_network[id] if g.dns_name or id in served)
        right = {
            "ports": {_said(port) for port in state.ports.values() if port.role == "guest"}
            == set(map(_facts, own)),
            "networks": carried == {port.network_id for port in state.ports.values()},
            "peers": {_said(peer) for peer in state.peers.values() if not peer.service}
            == set(map(_facts, peers)),
            "groups": state.groups.keys() == groups,
            "members": {(m.group_id, m.port_id, *m.prefixes) for m in state.members.values()}
            == {(id, g.id, f"{g.ip_address}/32") for id in groups for g in self.in_group[id]},
        }
        return [part for part, is_right in right.items() if not is_right]

    def _places(self, guest: Guest) -> tuple[set[Guest], ...]:
        network, group = self.on_network[guest.network_id], self.in_group[guest.group_id]
        return self.on_host[guest.host], network, group


def served_by(state: HostState) -> set[str]:
    """The networks that it is a network host of."""
    return {port.network_id for port in state.ports.values() if port.central}


def knows(state: HostState | None, guest: Guest) -> bool:
    if state is None:
        return False
    is_member = (guest.group_id, guest.id) in state.members
    return is_member or guest.id in state.ports or guest.id in state.peers


def _facts(guest: Guest) -> tuple[str, ...]:
    return guest.id, guest.network_id, guest.mac_address, guest.dns_name, guest.ip_address


def _said(port: Endpoint) -> tuple[str, ...]:
    addresses = (fixed.ip_address for fixed in port.fixed_ips)
    return port.id, port.network_id, port.mac_address, port.dns_name, *addresses
