"""A kernel VXLAN device for each segment, which either switch takes as the segment's trunk.

The devices learn nothing. The ports say which hosts a segment has, and which MAC is on which.
"""

import errno
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from ipaddress import ip_address

from quantum.model.hoststate import HostNetwork, Peer
from quantum_agents.switches.fdb import EVERY_MAC, Entry, Fdb
from quantum_agents.switches.links import Link, LinkError, Tunnel
from quantum_agents.switches.local import Local, is_own, own_name
from quantum_agents.switches.nftables import Table
from quantum_agents.switches.shield import PORT_GROUP

PORT = 4789
OVERHEAD = {4: 50, 6: 70}
NO_VXLAN = "This kernel has no VXLAN devices. Run `modprobe vxlan`."
_VNI = "@th,96,24"
_RULES = f"""
    set vnis {{ typeof {_VNI}; }}
    set ends4 {{ typeof {_VNI} . ip saddr; }}
    set ends6 {{ typeof {_VNI} . ip6 saddr; }}
    chain strangers {{
        type filter hook input priority -450
        udp dport {PORT} {_VNI} @vnis {_VNI} . ip saddr != @ends4 drop
        udp dport {PORT} {_VNI} @vnis {_VNI} . ip6 saddr != @ends6 drop
    }}
"""


class Tunnels:
    def __init__(self, local: Local, address: str) -> None:
        self._local, self._links, self._fdb = local, local.links, Fdb(local.links)
        self.address = address
        self._version = ip_address(address).version if address else 0
        self._filter = Table("inet", "quantum_tunnels", _RULES)
        self._peers: dict[str, tuple[str, list[Entry]]] = {}
        self._wanted: defaultdict[str, Counter[Entry]] = defaultdict(Counter)
        """By segment, each entry and the number of ports that need it."""
        self._dirty: defaultdict[str, set[Entry]] = defaultdict(set)
        self._devices: dict[str, Link] = {}
        self._failures: dict[str, str] = {}
        self._stuck: list[str] = []
        self._damaged = False

    @property
    def damaged(self) -> bool:
        """Whether `carry` should be called again."""
        return self._damaged or bool(self._devices and not self._filter.raised)

    def concerns(self, link: Link) -> bool:
        return link.kind == "vxlan" or self.address in link.addresses

    def devices(self) -> list[Link]:
        return [link for link in self._links.of_kind("vxlan") if is_own(link, PORT_GROUP)]

    def audit(self) -> None:
        if self._devices:
            self._filter.audit()
            altered = self._fdb.read(self._devices.values())
            self._damaged |= any(link.index in altered for link in self._devices.values())

    def note(self, peers: Mapping[str, Peer | None]) -> None:
        for id, peer in peers.items():
            if id in self._peers:
                self._count(*self._peers.pop(id), by=-1)
            if peer and (entries := self._entries(peer)):
                self._peers[id] = peer.segment_id, entries
                self._count(peer.segment_id, entries, by=1)

    def problems(self) -> list[str]:
        lost = self.address and not self._underlay()
        return [*self._stuck, *([self._no_address()] if lost else [])]

    def fault(self, network: HostNetwork) -> str:
        """What would be wrong with a network's tunnels."""
        return self._fault(network, self._underlay())

    def carry(self, networks: Collection[HostNetwork]) -> dict[str, tuple[Link | None, str]]:
        """For each VXLAN network, its device and what is wrong, if anything. Other devices go."""
        wanted = {own_name("qx", each.segment): each for each in networks if _is_tunnelled(each)}
        own = self.devices()
        if own and not self._devices:  # An earlier run's.
            self._fdb.read(own)
        # Removal comes first, as a new network may have been given an old one's id.
        self._stuck = self._links.remove_all(
            link
            for link in own
            if link.name not in wanted or link.tunnel != self._tunnel(wanted[link.name])
        )
        self._links.catch_up()
        before, self._devices = self._devices, {}
        found: dict[str, tuple[Link | None, str]] = {}
        underlay = self._underlay() if wanted else None
        for name, network in wanted.items():
            try:
                link = self._device(name, network) if self.address else None
                found[network.id] = link, self._fault(network, underlay)
            except LinkError as error:
                found[network.id] = (
                    None,
                    NO_VXLAN if error.code == errno.EOPNOTSUPP else str(error),
                )
                continue
            if link:
                self._devices[network.id] = link
        for id in {*before, *self._devices}:
            old, new = before.get(id), self._devices.get(id)
            if self._damaged or (old and old.index) != (new and new.index):
                self._dirty[id].update(self._wanted[id], self._fdb.held[new.index] if new else ())
                self._filter.put(id, [("vnis", str(_vni(new)))] if new else [])
        if not self._devices:
            self._filter.remove()
        self._failures = {}
        self.commit()
        self._damaged = False
        for id, link in self._devices.items():
            try:
                if not link.up:  # Only now, when strangers are kept out.
                    self._links.change(link, state="up")
            except LinkError as error:
                self._failures[id] = str(error)
        return {id: (link, self._failures.get(id, fault)) for id, (link, fault) in found.items()}

    def commit(self) -> None:
        """Act on what `note` was told."""
        dirty, self._dirty = self._dirty, defaultdict(set)
        for id, entries in dirty.items():
            link, wanted = self._devices.get(id), self._wanted[id]
            for entry in entries:
                if entry.mac_address == EVERY_MAC:
                    end = f"ends{self._version}", f"{_vni(link)} . {entry.end}"
                    self._filter.put((id, entry.end), [end] if link and entry in wanted else [])
            try:
                if link:
                    self._fdb.settle(link, entries, wanted)
            except LinkError as error:
                self._damaged |= id not in self._failures
                self._failures[id] = str(error)
                self._dirty[id] = entries
            if not wanted:
                del self._wanted[id]
        if self._devices:
            self._filter.commit()

    def _entries(self, peer: Peer) -> list[Entry]:
        ends = {ip_address(end) for end in peer.tunnels if end != self.address}
        entries = [Entry(EVERY_MAC, str(end)) for end in ends if end.version == self._version]
        if entries and len(peer.tunnels) == 1:
            entries.append(Entry(peer.mac_address.lower(), entries[0].end))
        return entries

    def _count(self, segment_id: str, entries: list[Entry], by: int) -> None:
        wanted = self._wanted[segment_id]
        self._dirty[segment_id].update(entries)
        for entry in entries:
            wanted[entry] += by
            if not wanted[entry]:
                del wanted[entry]

    def _tunnel(self, network: HostNetwork) -> Tunnel:
        return Tunnel(network.segment.segmentation_id or 0, self.address, PORT, learning=False)

    def _device(self, name: str, network: HostNetwork) -> Link:
        link = self._links.by_name.get(name)
        if link is None:
            local = {"vxlan_local6" if self._version == 6 else "vxlan_local": self.address}
            link = self._links.add(
                name,
                "vxlan",
                group=PORT_GROUP,
                vxlan_id=network.segment.segmentation_id,
                vxlan_port=PORT,
                vxlan_learning=0,
                **local,
            )
        elif not is_own(link, PORT_GROUP):
            raise LinkError(f"make the VXLAN device {name}, whose name is taken", errno.EEXIST)
        self._local.hush(link, PORT_GROUP, network.mtu)
        return link

    def _underlay(self) -> Link | None:
        links = self._links.by_index.values()
        return next((link for link in links if self.address in link.addresses), None)

    def _fault(self, network: HostNetwork, underlay: Link | None) -> str:
        if not self.address:
            return "This host has no end for tunnels. Set [agent] tunnel_address."
        if underlay is None:
            return self._no_address()
        if (needed := network.mtu + OVERHEAD[self._version]) > underlay.mtu:
            return (
                f"The network's MTU, {network.mtu}, needs {needed} in a tunnel, which is above the "
                f"{underlay.mtu} of {underlay.name}. Raise that device's, or lower the network's."
            )
        return "" if underlay.carrier else f"{underlay.name}, where tunnels end, has no carrier."

    def _no_address(self) -> str:
        return f"This host has no address {self.address}. Check [agent] tunnel_address."


def _is_tunnelled(network: HostNetwork) -> bool:
    return network.segment.network_type == "vxlan"


def _vni(link: Link | None) -> int:
    return link.tunnel.vni if link and link.tunnel else 0
