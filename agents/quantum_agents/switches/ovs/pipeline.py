"""The bridge's flows, as text. Nothing here does I/O.

`metadata` holds a frame's network, and `reg1` the port that it is to leave by. `reg3` is 1 if its
source is forged. A frame that no flow matches is dropped. NORMAL is never used: it floods to ports
that nobody has placed.
"""

from collections.abc import Collection

from quantum.model import Segment
from quantum_agents.switch import HEARTBEAT_PREFIX, Wiring
from quantum_agents.switches.ovs import rules, spoofing, tracking
from quantum_agents.switches.ovs.tables import (
    ARRIVING,
    CLASSIFY,
    DELIVER,
    DELIVER_HEARTBEAT,
    DIVERT,
    FLOOD,
    FLOOD_PART,
    FROM_GUEST,
    FROM_TRUNK,
    LEARN,
    LEARNED,
    PINNED,
    SOURCES,
    UNICAST,
    Flows,
    go,
)

PORTS_IN_PART = 64  # A new port rewrites one part of its network's flood list, not all of it.
_MAC_SECONDS = 300  # As on a Linux bridge.
_MACS_IN_NETWORK = 16384  # So that a guest which invents MACs cannot fill the switch's memory.

_UNTAGGED = "vlan_tci=0x0000/0x1fff"
_HEARTBEAT = f"dl_src={HEARTBEAT_PREFIX}:00:00:00/ff:ff:ff:00:00:00"
_FORGED = "set_field:1->reg3"


def key(segment: Segment) -> int:
    """The same after every restart, and never one that another segment had."""
    return int(segment.bridge[2:], 16)


def fixed(*, userspace: bool) -> Flows:
    link_local = "dl_dst=01:80:c2:00:00:00/ff:ff:ff:ff:ff:f0"  # Spanning tree, LACP and the like.
    return {
        f"table={FROM_GUEST},priority=10,{link_local}": "drop",
        f"table={FROM_GUEST},priority=15,{_HEARTBEAT}": "drop",
        f"table={DELIVER},priority=15,{_HEARTBEAT}": go(DELIVER_HEARTBEAT),
        f"table={FROM_GUEST},priority=0": go(DIVERT),
        f"table={DIVERT},priority=0": go(LEARN),
        f"table={FROM_TRUNK},priority=0": go(LEARN),
        f"table={UNICAST},priority=0": go(FLOOD),
        **spoofing.fixed(userspace=userspace),
        **tracking.fixed(userspace=userspace),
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
    forward = f"{go(LEARNED)},{go(PINNED)},{go(UNICAST)}"
    here = f"metadata={key:#x}"
    multicast = "dl_src=01:00:00:00:00:00/01:00:00:00:00:00"
    flows = {
        f"table={LEARN},priority=20,{here},{multicast}": "drop",
        f"table={LEARN},priority=10,{here}": f"{learn},{forward}",
    }
    flood = [f"set_field:{part}->reg2,{go(FLOOD_PART)}" for part in sorted(parts)]
    if trunk:
        port, vlan = trunk
        match, arrive, leave = _UNTAGGED, f"set_field:{key:#x}->metadata", f"output:{port}"
        if vlan:
            match, arrive = f"dl_vlan={vlan}", f"pop_vlan,{arrive}"
            leave = f"push_vlan:0x8100,set_field:{0x1000 | vlan}->vlan_vid,{leave},pop_vlan"
        flows[f"table={CLASSIFY},priority=10,in_port={port},{match}"] = f"{arrive},{go(FROM_TRUNK)}"
        flows |= _exit(key, port, leave, heartbeats=True)
        flood.append(_send(port))
    flows[f"table={FLOOD},priority=10,{here}"] = ",".join(flood) or "drop"
    return flows


def flood_part(key: int, part: int, ports: Collection[int]) -> Flows:
    match = f"table={FLOOD_PART},priority=10,metadata={key:#x},reg2={part}"
    return {match: ",".join(map(_send, sorted(ports)))} if ports else {}


def guest(port: int, wiring: Wiring, *, userspace: bool) -> Flows:
    network, mac = key(wiring.segment), wiring.mac_address
    mine, arrive = f"in_port={port},{_UNTAGGED}", f"set_field:{network:#x}->metadata"
    if filter := wiring.filter:
        send = f"{arrive},{tracking.enter(port, wiring, inward=False)},{go(SOURCES)}"
        macs = filter.mac_addresses
        flows = {
            **{f"table={CLASSIFY},priority=11,{mine},dl_src={each}": send for each in macs},
            # Its own flooded frame would look to the tracker like another connection's.
            f"table={DELIVER},priority=20,in_port={port},reg1={port}": "drop",
            **_exit(network, port, f"{tracking.enter(port, wiring, inward=True)},{go(ARRIVING)}"),
            **spoofing.port(port, filter),
            **tracking.port(port, wiring, userspace=userspace),
            **rules.port(port, filter),
        }
    else:
        flows = {
            f"table={CLASSIFY},priority=11,{mine},dl_src={mac}": f"{arrive},{go(FROM_GUEST)}",
            f"table={CLASSIFY},priority=10,{mine}": f"{arrive},{_FORGED},{go(FROM_GUEST)}",
            **_exit(network, port, f"output:{port}"),
        }
    onward = go(LEARN)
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
            f"set_field:{network:#x}->metadata,{go(LEARN)}"
        ),
        f"table={DELIVER},priority=20,{here},reg1={port},reg3=1": "drop",
        **_exit(network, port, f"output:{port}", heartbeats=True),
    }
    if mac := wiring.mac_address:
        flows[f"table={FROM_GUEST},priority=20,{here},dl_src={mac}"] = "drop"
        flows[f"table={PINNED},priority=10,{here},dl_dst={mac}"] = f"set_field:{port}->reg1"
    return flows


def announcing(wiring: Wiring) -> str:
    """The actions for a frame that the agent sends in a guest's name. No filter would pass it."""
    return f"set_field:{key(wiring.segment):#x}->metadata,{go(FROM_GUEST)}"


def _exit(key: int, port: int, actions: str, *, heartbeats: bool = False) -> Flows:
    """A MAC that was learned on a port which has left the network misses these, and is flooded."""
    match = f"priority=10,metadata={key:#x},reg1={port}"
    return {
        f"table={UNICAST},{match}": go(DELIVER),
        f"table={DELIVER},{match}": actions,
        **({f"table={DELIVER_HEARTBEAT},{match}": actions} if heartbeats else {}),
    }


def _send(port: int) -> str:
    return f"set_field:{port}->reg1,{go(DELIVER)}"
