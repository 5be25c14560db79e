"""Veths that lead from Open vSwitch to an uplink which is a Linux bridge.

The bridge itself cannot be a port: the host would lose its addresses there. It hands the host
whatever the switch sends it, so a table there keeps filtered guests and their host apart.
"""

import errno
import hashlib
from collections.abc import Collection

from quantum.model import Segment
from quantum_agents.switch import Wiring
from quantum_agents.switches.links import Link, LinkError
from quantum_agents.switches.local import Local, is_own, own_name
from quantum_agents.switches.nftables import Table
from quantum_agents.switches.ovs import offload
from quantum_agents.switches.shield import BRIDGE_GROUP, PORT_GROUP

_APART = """
    set filtered { type ifname . ether_addr; }
    chain to_host { type filter hook input priority -450; iifname . ether saddr @filtered drop; }
    chain from_host { type filter hook output priority -450; oifname . ether daddr @filtered drop; }
"""


def patch_name(segment: Segment, bridge: Link) -> str:
    """VLANs share one. Two flat networks on one bridge could not be told apart if they did."""
    if segment.network_type == "flat":
        return own_name("qo", segment)
    return "qo" + hashlib.blake2b(bridge.name.encode(), digest_size=6).hexdigest()


class Patches:
    def __init__(self, local: Local, *, userspace: bool) -> None:
        self._local, self._links = local, local.links
        self._userspace = userspace
        self._table = Table("bridge", "quantum_patches", _APART)
        self._in_use = False

    @property
    def damaged(self) -> bool:
        return self._in_use and not self._table.raised

    def set_guest(self, device: str, wiring: Wiring | None) -> None:
        elements = []
        if wiring and wiring.filter and wiring.segment.network_type == "flat":
            far = own_name("qp", wiring.segment)
            elements = [("filtered", f'"{far}" . {mac}') for mac in wiring.filter.mac_addresses]
        self._table.put(device, elements)

    def commit(self) -> None:
        if self._in_use:
            self._table.commit()
        else:
            self._table.remove()

    def audit(self) -> None:
        self._table.audit()

    def all(self) -> list[Link]:
        return [link for link in self._links.of_kind("veth") if is_own(link, PORT_GROUP)]

    def keep(self, names: Collection[str]) -> list[str]:
        """Remove the others. Returns why any could not be."""
        self._in_use = any(link.name in names for link in self.all())
        return self._links.remove_all(link for link in self.all() if link.name not in names)

    def ensure(self, name: str, bridge: Link) -> Link:
        """The end that is for Open vSwitch."""
        other = "qp" + name[2:]
        # Unless they were set, a bridge takes the lowest MAC and the lowest MTU of its ports.
        peer = {"ifname": other, "address": "fe:" + bytes.fromhex(name[-10:]).hex(":")}
        near = self._links.by_name.get(name) or self._links.add(
            name, "veth", group=PORT_GROUP, peer=peer
        )
        far = self._links.by_name.get(other)
        if far is None or not is_own(near, PORT_GROUP):
            raise LinkError(f"make the veth {name}, whose name is taken", errno.EEXIST)
        self._local.hush(near, PORT_GROUP, bridge.mtu)
        self._local.hush(far, BRIDGE_GROUP, bridge.mtu)
        if far.master != bridge.index:
            if self._userspace:
                offload.turn_off(far, offload.CHECKSUMS)
            self._links.change(far, master=bridge.index)
        for end in (near, far):
            if not end.up:
                self._links.change(end, state="up")
        return near
