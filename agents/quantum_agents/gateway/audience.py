"""Whose frames a distributed router hears on this host."""

from collections import defaultdict

from quantum.model.hoststate import HostPort, HostState, Peer
from quantum_agents.anycast import own_mac
from quantum_agents.gateway.attachments import leg_of
from quantum_agents.service import Delta


class Audience:
    """Indexed, so that a guest's change concerns only the routers on its segment."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._local: dict[str, dict[str, HostPort | Peer]] = defaultdict(dict)
        self._distant: dict[str, dict[str, HostPort | Peer]] = defaultdict(dict)

    def update(self, state: HostState, delta: Delta) -> set[str]:
        """The ids of the segments, and of the networks, whose MACs may have changed."""
        changed = set()
        for old, new, ids, index in (
            (delta.before.ports, state.ports, delta.ports, self._local),
            (delta.before.peers, state.peers, delta.peers, self._distant),
        ):
            for id in ids:
                was, now = old.get(id), new.get(id)
                if was and (place := _place(was)):
                    changed.add(place)
                    del index[place][id]
                    if not index[place]:
                        del index[place]
                if now and (place := _place(now)):
                    changed.add(place)
                    index[place][id] = now
        return changed

    def local(self, interface: HostPort) -> frozenset[str]:
        macs = map(self._macs, self._local.get(interface.segment_id, {}).values())
        return frozenset().union(*macs) - self._macs(interface)

    def distant(self, interface: HostPort) -> frozenset[str]:
        places = (interface.segment_id, interface.network_id) if interface.central else ()
        macs = (self._macs(p) for place in places for p in self._distant.get(place, {}).values())
        return frozenset().union(*macs) - self._macs(interface)

    def moving(self, interface: HostPort) -> list[str]:
        """The IPv4 addresses of the guests that are not yet this host's, or are no longer."""
        ports = self._local.get(interface.segment_id, {}).values()
        inactive = (port for port in ports if isinstance(port, HostPort) and not port.active)
        return [ip.ip_address for port in inactive for ip in port.fixed_ips if "." in ip.ip_address]

    def _macs(self, port: HostPort | Peer) -> set[str]:
        mac = port.mac_address.lower()
        if isinstance(port, HostPort) and port.role == "router":
            return {mac, own_mac(self._host, leg_of(port), mac)}
        return port.mac_addresses


def _place(port: HostPort | Peer) -> str:
    """A port that is not bound may turn up on any segment. Other routers are heard too."""
    if isinstance(port, HostPort):
        return port.segment_id if port.role in ("guest", "router") else ""
    served = port.admin_state_up and (port.distant or port.service)
    return (port.segment_id or port.network_id) if served else ""
