"""Decides whom this host serves on each segment, and keeps a site for each that has anyone."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NoReturn

from quantum.model.hoststate import HostNetwork, HostPort, HostState, Peer
from quantum_agents import repairs
from quantum_agents.daemons import DaemonFailed
from quantum_agents.dhcp.relay import Relay
from quantum_agents.dhcp.scope import Scope
from quantum_agents.dhcp.settings import DhcpSettings
from quantum_agents.dhcp.site import Duty, Site, left_over, leg_of
from quantum_agents.service import Delta, Leg, Service, Surroundings
from quantum_agents.spaces import SpaceError

_POLL_SECONDS = 0.25  # Each look at the lease files is one `stat` for each segment.
_NO_NETWORK_HOST = (
    "A subnet of this network is not distributed, and no network host serves its DHCP. Set "
    "`[agent] network_host = true` on a host that reaches it, or set the subnet's `distributed`."
)


class Dhcp(Service):
    """Sites, duties and faults are kept by the segment's id."""

    def __init__(self, around: Surroundings, settings: DhcpSettings) -> None:
        super().__init__(around)
        self._settings = settings
        self._relay = Relay(settings.resolvers)
        self._state = HostState()
        self._ports: defaultdict[str, dict[str, HostPort]] = defaultdict(dict)
        self._peers: defaultdict[str, dict[str, Peer]] = defaultdict(dict)
        """By the network's id."""
        self._scopes: dict[str, Scope] = {}
        self._duties: dict[str, Duty] = {}
        self._sites: dict[str, Site] = {}
        self._faults: dict[str, str] = {}
        self._refused: dict[str, str] = {}
        self._dirty: dict[str, None] = {}
        self._stirred: set[str] = set()
        self._left_over: set[str] = set()

    def start(self) -> None:
        self._left_over = left_over()
        threading.Thread(target=self._watch_leases, daemon=True).start()

    def want(self, state: HostState, delta: Delta) -> None:
        self._state, before = state, delta.before
        segment_ids, network_ids = delta.networks | self._left_over, set()
        for id in delta.ports:
            if old := before.ports.get(id):
                segment_ids.add(old.segment_id)
                self._ports[old.segment_id].pop(id, None)
            if port := state.ports.get(id):
                segment_ids.add(port.segment_id)
                self._ports[port.segment_id][id] = port
        for id in delta.peers:
            if old_peer := before.peers.get(id):
                network_ids.add(old_peer.network_id)
                self._peers[old_peer.network_id].pop(id, None)
            if peer := state.peers.get(id):
                network_ids.add(peer.network_id)
                self._peers[peer.network_id][id] = peer
        if network_ids:
            segment_ids |= {id for id, n in state.networks.items() if n.network_id in network_ids}
        for id in segment_ids:
            self._consider(id)
            if not self._ports.get(id):
                self._ports.pop(id, None)
        for id in network_ids:
            if not self._peers[id]:
                del self._peers[id]
        self._left_over = set()

    def legs_changed(self, names: Collection[str]) -> None:
        for name in self.legs.keys() & names:
            id = self.legs[name].segment_id
            self._stirred.add(id)
            self.reconsidered.update(self._ports.get(id, ()))

    def step(self) -> bool:
        if self._dirty:
            id = min(self._dirty, key=self._urgency)
            del self._dirty[id]
            self._faults.pop(id, None)
            with self._noting_failure(id):
                self._settle(id)
            self.reconsidered.update(self._ports.get(id, ()))
        elif self._stirred:
            id = self._stirred.pop()
        else:
            return False
        if id in self._duties and id not in self._faults:
            with self._noting_failure(id):
                self._tend(self._sites[id])
        return True

    def audit(self) -> None:
        for id, site in self._sites.items():
            if id in self._faults:  # Damage that it cannot see may be the very cause.
                site.distrust()
            elif id not in self._dirty and (damage := site.damage()):
                repairs.log.warning("Mending %s: %s.", site.space.name, damage)
                self._dirty[id] = None
        self._dirty.update(dict.fromkeys(self._faults))

    def verdict(self, port: HostPort) -> str | None:
        id = port.segment_id
        network = self._state.networks[id]
        if network.dhcp is None or port.role not in ("guest", "dhcp"):
            return ""
        if port.role == "guest":
            served = {subnet.id for subnet in network.subnets if subnet.enable_dhcp}
            if not any(fixed.subnet_id in served for fixed in port.fixed_ips):
                return ""
            if not (network.dhcp.distributed or network.dhcp.has_network_host):
                return _NO_NETWORK_HOST
        if id in self._faults or id not in self._duties:
            return self._refused.get(id) or self._faults.get(id, "")
        if id in self._dirty:
            return None
        return self._sites[id].fault_of(port.id) or self.around.leg_fault(self._sites[id].leg)

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self._refused.values(), *self._faults.values())

    def _consider(self, id: str) -> None:
        self.reconsidered.update(self._ports.get(id, ()))
        old = self._duties.pop(id, None)
        self.legs.pop(leg_of(id), None)
        self._refused.pop(id, None)
        duty = None
        if (network := self._state.networks.get(id)) and network.dhcp:
            try:
                duty = self._duty(network)
            except ValueError as error:
                self._refused[id] = f"DHCP cannot serve network {network.network_id}: {error}."
        else:
            self._scopes.pop(id, None)
        if duty:
            self._duties[id] = duty
            mac_address = duty.scope.service.mac_address
            self.legs[leg_of(id)] = Leg(segment_id=id, pinned_mac=mac_address)
        if (duty or id in self._left_over) and id not in self._sites:
            self._sites[id] = Site(id, self.around.host, self._settings.lease_seconds)
        if duty != old or id in self._left_over:
            self._dirty[id] = None

    def _duty(self, network: HostNetwork) -> Duty | None:
        assert network.dhcp
        scope = self._scopes.get(network.id)
        if scope is None or scope.network != network:
            scope = self._scopes[network.id] = Scope(network, network.dhcp, self._settings)
        ports, peers = self._ports.get(network.id, {}), self._peers.get(network.network_id, {})
        central = any(port.role == "dhcp" for port in ports.values())
        alone = not network.dhcp.distributed
        if alone and not central:
            return None
        guests = [port for port in ports.values() if port.role == "guest"]
        distant = [
            peer
            for peer in (peers.values() if central else ())
            if (peer.distant or (alone and not peer.service))
            and peer.admin_state_up
            and peer.id not in ports
            and scope.concerns(peer)
        ]
        if not (guests or distant):
            return None
        return Duty(
            scope,
            local=[port for port in guests if port.active or alone],
            expected=[port for port in guests if not (port.active or alone)],
            distant=distant,
            named=[peer for peer in peers.values() if peer.dns_name],
        )

    def _urgency(self, id: str) -> int:
        """This host's guests wait to boot. A removal holds up nobody."""
        duty = self._duties.get(id)
        return 2 if duty is None else 0 if duty.local else 1

    def _settle(self, id: str) -> None:
        if (site := self._sites.get(id)) is None:
            return
        if duty := self._duties.get(id):
            site.settle(duty)
            self._relay.serve(site.space)
            self.sites[site.space.name] = frozenset([id])
        else:
            self.sites.pop(site.space.name, None)
            self._relay.forget(site.space)
            self._sites[id] = Site(id, self.around.host, self._settings.lease_seconds)
            site.remove()  # If this fails half-way, the new one trusts nothing that it finds.
            del self._sites[id]

    def _tend(self, site: Site) -> None:
        site.tend()
        for lease in site.book.news():
            self.around.tell(lease)
        if self.around.leg_fault(site.leg) == "":
            site.announce()

    @contextmanager
    def _noting_failure(self, id: str) -> Iterator[None]:
        try:
            yield
        except (DaemonFailed, SpaceError, OSError, ValueError) as error:
            network = self._state.networks.get(id)
            subject = f"network {network.network_id}" if network else f"the former segment {id}"
            self._faults[id] = f"DHCP has failed for {subject}: {str(error).rstrip('.')}."
            self.reconsidered.update(self._ports.get(id, ()))

    def _watch_leases(self) -> NoReturn:
        while True:
            time.sleep(_POLL_SECONDS)
            for id, site in self._sites.copy().items():
                if id not in self._faults and site.stirred:
                    self._stirred.add(id)
                    self.around.wake()
