"""The bridge's flows, as text. Nothing here does I/O.

`metadata` holds a frame's network, and `reg1` the port that it is to leave by. `reg3` is 1 if its
source is forged. A frame that no flow matches is dropped. NORMAL is never used: it floods to ports
that nobody has placed. The gaps between the tables' numbers are room for filters.
"""

from collections.abc import Collection

from quantum.model import Segment
from quantum_agents.switch import HEARTBEAT_PREFIX, Wiring

CLASSIFY = 0  # Which network is the frame on?
FROM_GUEST = 10
DIVERT = 15
FROM_TRUNK = 20
LEARN = 30
LEARNED = 31  # Written by the switch itself: which port has this MAC?
PINNED = 32
UNICAST = 40
FLOOD = 50
FLOOD_PART = 51
DELIVER = 60
DELIVER_HEARTBEAT = 61  # Only trunks and legs are in it.

PORTS_IN_PART = 64  # A new port rewrites one part of its network's flood list, not all of it.
_MAC_SECONDS = 300  # As on a Linux bridge.
_MACS_IN_NETWORK = 16384  # So that a guest which invents MACs cannot fill the switch's memory.

_UNTAGGED = "vlan_tci=0x0000/0x1fff"
_HEARTBEAT = f"dl_src={HEARTBEAT_PREFIX}:00:00:00/ff:ff:ff:00:00:00"
_FORGED = "set_field:1->reg3"

Flows = dict[str, str]
"""Actions, by table, priority and match."""


def key(segment: Segment) -> int:
    """The same after every restart, and never one that another segment had."""
    return int(segment.bridge[2:], 16)


def fixed() -> Flows:
    link_local = "dl_dst=01:80:c2:00:00:00/ff:ff:ff:ff:ff:f0"  # Spanning tree, LACP and the like.
    return {
        f"table={FROM_GUEST},priority=10,{link_local}": "drop",
        f"table={FROM_GUEST},priority=15,{_HEARTBEAT}": "drop",
        f"table={DELIVER},priority=15,{_HEARTBEAT}": f"resubmit(,{DELIVER_HEARTBEAT})",
        f"table={FROM_GUEST},priority=0": f"resubmit(,{DIVERT})",
        f"table={DIVERT},priority=0": f"resubmit(,{LEARN})",
        f"table={FROM_TRUNK},priority=0": f"resubmit(,{LEARN})",
        f"table={UNICAST},priority=0": f"resubmit(,{FLOOD})",
    }


def metadata(addresses: Collection[str]) -> Flows:
    """The service knows a guest by its MAC, and may be on another host."""
    return {f"table={FROM_GUEST},priority=10,reg3=1,ip,nw_dst={each}": "drop" for each in addresses}


def network(key: int, trunk: tuple[int, int] | None, parts: Collection[int]) -> Flows:
    """`trunk` is the uplink's port and the VLAN, or 0. `parts` are those of the flood list."""
    learn = (
        f"learn(table={LEARNED},hard_timeout={_MAC_SECONDS},cookie={key:#x},delete_learned,"
        f"limit={_MACS_IN_NETWORK},OXM_OF_METADATA[],NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],"
        "load:NXM_OF_IN_PORT[]->NXM_NX_REG1[0..15])"
    )
    forward = f"resubmit(,{LEARNED}),resubmit(,{PINNED}),resubmit(,{UNICAST})"
    here = f"metadata={key:#x}"
    multicast = "dl_src=01:00:00:00:00:00/01:00:00:00:00:00"
    flows = {
        f"table={LEARN},priority=20,{here},{multicast}": "drop",
        f"table={LEARN},priority=10,{here}": f"{learn},{forward}",
    }
    flood = [f"set_field:{part}->reg2,resubmit(,{FLOOD_PART})" for part in sorted(parts)]
    if trunk:
        port, vlan = trunk
        match, arrive, leave = _UNTAGGED, f"set_field:{key:#x}->metadata", f"output:{port}"
        if vlan:
            match, arrive = f"dl_vlan={vlan}", f"pop_vlan,{arrive}"
            leave = f"push_vlan:0x8100,set_field:{0x1000 | vlan}->vlan_vid,{leave},pop_vlan"
        flows[f"table={CLASSIFY},priority=10,in_port={port},{match}"] = (
            f"{arrive},resubmit(,{FROM_TRUNK})"
        )
        flows |= _exit(key, port, leave, heartbeats=True)
        flood.append(_send(port))
    flows[f"table={FLOOD},priority=10,{here}"] = ",".join(flood) or "drop"
    return flows


def flood_part(key: int, part: int, ports: Collection[int]) -> Flows:
    match = f"table={FLOOD_PART},priority=10,metadata={key:#x},reg2={part}"
    return {match: ",".join(map(_send, sorted(ports)))} if ports else {}


def guest(port: int, wiring: Wiring) -> Flows:
    network, mac = key(wiring.segment), wiring.mac_address
    mine, arrive = f"in_port={port},{_UNTAGGED}", f"set_field:{network:#x}->metadata"
    flows = {
        f"table={CLASSIFY},priority=11,{mine},dl_src={mac}": f"{arrive},resubmit(,{FROM_GUEST})",
        f"table={CLASSIFY},priority=10,{mine}": f"{arrive},{_FORGED},resubmit(,{FROM_GUEST})",
        **_exit(network, port, f"output:{port}"),
    }
    onward = f"resubmit(,{LEARN})"
    if wiring.resident:
        match = f"table={FROM_TRUNK},priority=10,metadata={network:#x},dl_src={mac}"
        flows[match] = f"{_FORGED},{onward}"
    if wiring.divert_to:
        unicast = "dl_dst=00:00:00:00:00:00/01:00:00:00:00:00"
        match = f"table={DIVERT},priority=10,in_port={port},ip,{unicast}"
        flows[match] = f"set_field:{wiring.divert_to}->eth_dst,{onward}"
        for cidr in wiring.undiverted:
            flows[f"table={DIVERT},priority=20,in_port={port},ip,nw_dst={cidr}"] = onward
    return flows


def leg(port: int, wiring: Wiring) -> Flows:
    network = key(wiring.segment)
    here = f"metadata={network:#x}"
    flows = {
        f"table={CLASSIFY},priority=10,in_port={port},{_UNTAGGED}": (
            f"set_field:{network:#x}->metadata,resubmit(,{LEARN})"
        ),
        f"table={DELIVER},priority=20,{here},reg1={port},reg3=1": "drop",
        **_exit(network, port, f"output:{port}", heartbeats=True),
    }
    if mac := wiring.mac_address:
        flows[f"table={FROM_GUEST},priority=20,{here},dl_src={mac}"] = "drop"
        flows[f"table={PINNED},priority=10,{here},dl_dst={mac}"] = f"set_field:{port}->reg1"
    return flows


def _exit(key: int, port: int, actions: str, *, heartbeats: bool = False) -> Flows:
    """A MAC that was learned on a port which has left the network misses these, and is flooded."""
    match = f"priority=10,metadata={key:#x},reg1={port}"
    return {
        f"table={UNICAST},{match}": f"resubmit(,{DELIVER})",
        f"table={DELIVER},{match}": actions,
        **({f"table={DELIVER_HEARTBEAT},{match}": actions} if heartbeats else {}),
    }


def _send(port: int) -> str:
    return f"set_field:{port}->reg1,resubmit(,{DELIVER})"


class Layout:
    """The bridge's networks and ports, the flows that follow from them, and their changes."""

    def __init__(self) -> None:
        self.flows = fixed()
        self.trunks: dict[int, tuple[int, int] | None] = {}
        self.guests: dict[int, int] = {}
        """Each guest port's network."""
        self._parts: dict[int, dict[int, set[int]]] = {}
        self._owned: dict[tuple[int | str, ...], Flows] = {}
        self._before: dict[str, str | None] = {}

    def set_networks(self, trunks: dict[int, tuple[int, int] | None]) -> None:
        old, self.trunks = self.trunks, trunks
        for key in old.keys() - trunks.keys():
            for port in set().union(*self._parts.get(key, {}).values()):
                self.set_guest(port, None)
        changed = {key for key, _ in old.items() ^ trunks.items()}
        for key in changed:  # All go before any comes, as a VLAN may pass from one to another.
            self._own(("network", key), {})
        for key in changed:
            self._render(key)

    def set_metadata(self, addresses: Collection[str]) -> None:
        self._own(("metadata",), metadata(addresses))

    def set_guest(self, port: int, wiring: Wiring | None) -> None:
        old, new = self.guests.pop(port, None), key(wiring.segment) if wiring else None
        if new is not None:
            self.guests[port] = new
        self._own(("guest", port), (leg if wiring.leg else guest)(port, wiring) if wiring else {})
        if new == old:
            return
        part = port // PORTS_IN_PART
        for changed in (old, new):
            if changed is not None:
                parts = self._parts.setdefault(changed, {})
                ports = parts[part] = parts.get(part, set()) ^ {port}
                self._own(("part", changed, part), flood_part(changed, part, ports))
                if not ports:
                    del parts[part]
                if not parts:
                    del self._parts[changed]
                self._render(changed)

    def take_changes(self) -> dict[str, str | None]:
        """The flows that differ from those at the last call. None is one to delete."""
        before, self._before = self._before, {}
        flows = self.flows
        return {match: flows.get(match) for match, was in before.items() if flows.get(match) != was}

    def _render(self, key: int) -> None:
        if key in self.trunks:
            self._own(("network", key), network(key, self.trunks[key], self._parts.get(key, {})))

    def _own(self, owner: tuple[int | str, ...], flows: Flows) -> None:
        for match in self._owned.pop(owner, {}):
            self._before.setdefault(match, self.flows.pop(match, None))
        for match in flows:
            self._before.setdefault(match, self.flows.get(match))
        self.flows.update(flows)
        if flows:
            self._owned[owner] = flows
