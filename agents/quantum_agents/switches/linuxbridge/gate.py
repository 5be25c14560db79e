"""The nftables table that decides what crosses the bridges. Nothing here does I/O.

A device passes frames only if it is in one of the agent's link groups and the sets name it. A new
device lacks the group, even if it has an old one's name. Both ends of a frame's way must be of one
network, so a device that is moved to another network's bridge passes nothing.

`mark` holds the number of a frame's network while a rule needs it, and is then cleared.
"""

from collections.abc import Iterable, Iterator

from quantum_agents.switch import HEARTBEAT_PREFIX, Wiring
from quantum_agents.switches.linuxbridge import identity, marks
from quantum_agents.switches.nftables import Element, Table
from quantum_agents.switches.shield import NIC_GROUP, PORT_GROUP

_OURS = f"{{ {PORT_GROUP}, {NIC_GROUP} }}"
_TAGGED = "ether type { 0x8100, 0x88a8 }"
_LINK_LOCAL = "ether daddr & ff:ff:ff:ff:ff:f0 == 01:80:c2:00:00:00"  # Spanning tree, LACP...
_UNICAST = "ether daddr & 01:00:00:00:00:00 == 00:00:00:00:00:00"
_HEARTBEAT = f"ether saddr & ff:ff:ff:00:00:00 == {HEARTBEAT_PREFIX}:00:00:00"
_FORGED = "iifname . ether saddr != @sources"

_RULES = f"""
    map networks {{ type ifname : mark; }}
    set members {{ type ifname . mark; }}
    set exposed {{ type ifname; }}
    set guests {{ type ifname; }}
    set sources {{ type ifname . ether_addr; }}
    set residents {{ type mark . ether_addr; }}
    set legs {{ type ifname; }}
    set pins {{ type mark . ether_addr; }}
    set metadata {{ type ipv4_addr; }}
    map diversions {{ type ifname : ether_addr; }}
    set undiverted {{ type ifname . ipv4_addr; flags interval; }}

    chain arriving {{
        type filter hook prerouting priority -450
        iifgroup != {_OURS} accept
        {_TAGGED} drop
        iifname @guests goto from_guest
        meta mark set iifname map @networks meta mark set 0 accept
        drop
    }}
    chain from_guest {{
        {_LINK_LOCAL} drop
        {_HEARTBEAT} drop
        meta mark set iifname map @networks meta mark . ether saddr @pins drop
        meta mark set 0
        ip daddr @metadata {_FORGED} drop
        {_UNICAST} iifname . ip daddr != @undiverted ether daddr set iifname map @diversions
    }}
    chain crossing {{
        type filter hook forward priority -450
        iifgroup != {_OURS} oifgroup != {_OURS} accept
        {_HEARTBEAT} oifname @guests drop
        oifname @legs jump to_leg
        iifgroup != {_OURS} goto from_outside
        oifgroup != {_OURS} goto to_outside
        meta mark set iifname map @networks oifname . meta mark @members meta mark set 0 accept
        drop
    }}
    chain to_leg {{
        iifname @guests {_FORGED} drop
        iifname @guests return
        meta mark set oifname map @networks meta mark . ether saddr @residents drop
        meta mark set 0
    }}
    chain to_host {{
        type filter hook input priority -450
        iifgroup {_OURS} goto to_outside
    }}
    chain from_host {{
        type filter hook output priority -450
        oifgroup {_OURS} goto from_outside
    }}
    chain to_outside {{
        {_LINK_LOCAL} drop
        iifname != @exposed drop
    }}
    chain from_outside {{
        {_TAGGED} drop
        oifname != @exposed drop
    }}
"""


class Gate(Table):
    def __init__(self) -> None:
        super().__init__("bridge", "quantum_gate", _RULES + identity.RULES)
        self._numbers: dict[str, int] = {}

    def set_networks(self, bridges: Iterable[tuple[str, str]], metadata: Iterable[str]) -> None:
        """`bridges` holds each network's bridge, with its trunk or an empty name."""
        old, self._numbers = self._numbers, {}
        taken = set(old.values())
        elements = [("metadata", address) for address in metadata]
        for bridge, trunk in bridges:
            if bridge not in self._numbers:
                self._numbers[bridge] = old.get(bridge) or marks.number_for(bridge, taken)
                taken.add(self._numbers[bridge])
            if trunk:
                elements += _member(trunk, self._numbers[bridge])
        self.put((), elements)

    def open(self, device: str, wiring: Wiring, bridge: str, mark: int, *, exposed: bool) -> None:
        """`exposed` is for the operator's bridge, whose other ports and host it may reach."""
        number = self._numbers[bridge]
        own = identity.elements(device, number, mark, wiring.filter) if wiring.filter else ()
        self.put(device, (*_opened(device, wiring, number, exposed), *own))

    def close(self, device: str) -> None:
        self.put(device, ())


def _member(device: str, number: int) -> list[Element]:
    return [("networks", f'"{device}" : {number}'), ("members", f'"{device}" . {number}')]


def _opened(device: str, wiring: Wiring, number: int, exposed: bool) -> Iterator[Element]:
    name, mac = f'"{device}"', wiring.mac_address
    yield from _member(device, number)
    if exposed:
        yield "exposed", name
    if wiring.leg:
        yield "legs", name
        if mac:
            yield "pins", f"{number} . {mac}"
        return
    yield "guests", name
    yield "sources", f"{name} . {mac}"
    if wiring.resident:
        yield "residents", f"{number} . {mac}"
    if wiring.divert_to:
        yield "diversions", f"{name} : {wiring.divert_to}"
        yield from (("undiverted", f"{name} . {cidr}") for cidr in wiring.undiverted)
