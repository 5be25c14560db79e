"""A leg whose MAC and addresses are the same on every host.

It is a veth under a bridge, which has the addresses. Rules between the two keep each host to its
own guests, and keep the shared MAC off the trunk, where it would seem to move all the time.
"""

import hashlib

from msgspec import Struct

from quantum.model.filters import link_local
from quantum_agents.announcements import announce
from quantum_agents.layouts import Device, Table
from quantum_agents.spaces import Space


class Anycast(Struct, frozen=True, kw_only=True):
    """Put its `devices` and `table` in a layout, and pin its MAC to the leg."""

    name: str
    """Of the device that has the addresses: up to 14 letters and digits."""
    leg: str
    host: str
    mac_address: str
    mtu: int
    addresses: frozenset[str]
    """With prefix lengths. If any is IPv6, the MAC's link-local address is added."""
    local: frozenset[str] = frozenset()
    """The MACs of this host's guests."""
    distant: frozenset[str] = frozenset()
    """The MACs of the guests elsewhere that this host, and no other, serves."""

    @property
    def devices(self) -> tuple[Device, Device]:
        return (
            Device(
                name=self.wire,
                peer=self.leg,
                mac_address=self._own_mac,
                mtu=self.mtu,
                master=self.name,
            ),
            Device(
                name=self.name,
                kind="bridge",
                mac_address=self.mac_address,
                mtu=self.mtu,
                addresses=self._all_addresses,
            ),
        )

    @property
    def table(self) -> Table:
        own, shared = self._own_mac, self.mac_address
        # Its questions name this host as the asker, so that another host's guest answers here.
        body = f"""
            set local {{ type ether_addr; }}
            set distant {{ type ether_addr; }}
            chain arriving {{
                type filter hook prerouting priority -300
                iifname != "{self.wire}" accept
                ether daddr {own} arp operation reply ether daddr set {shared} accept
                ether daddr {own} ether type ip6 icmpv6 type nd-neighbor-advert \
                    ip6 daddr set {link_local(shared)} ether daddr set {shared} accept
                ether daddr {own} drop
                ether saddr @local accept
                ether saddr @distant accept
                drop
            }}
            chain leaving {{
                type filter hook postrouting priority 300
                oifname != "{self.wire}" accept
                arp operation request arp saddr ip set 0.0.0.0 arp saddr ether set {own} \
                    ether saddr set {own} accept
                ether type ip6 icmpv6 type nd-neighbor-solicit @th,192,16 0x0101 \
                    ip6 saddr set {link_local(own)} @th,208,48 set 0x{own.replace(":", "")} \
                    ether saddr set {own} accept
                ether daddr != @distant ether saddr set {own}
            }}
        """
        elements = {"local": self.local, "distant": self.distant}
        return Table(family="bridge", name=f"quantum_{self.name}", body=body, elements=elements)

    def announce(self, space: Space, *, router: bool = False) -> None:
        """Draw distant guests' frames to this host. Call it once the leg is wired."""
        announce(space, self.wire, self.mac_address, self._all_addresses, router=router)

    @property
    def wire(self) -> str:
        return f"{self.name}w"

    @property
    def _own_mac(self) -> str:
        return own_mac(self.host, self.leg, self.mac_address)

    @property
    def _all_addresses(self) -> frozenset[str]:
        if any(":" in address for address in self.addresses):
            return self.addresses | {f"{link_local(self.mac_address)}/64"}
        return self.addresses


def own_mac(host: str, leg: str, shared: str) -> str:
    """The MAC that one host's leg sends from.

    Its 16-bit words add up as the shared one's do, so that either may take the other's place in a
    neighbour solicitation, whose checksum nftables would not mend.
    """
    start = bytearray(hashlib.blake2b(f"{host} {leg}".encode(), digest_size=4).digest())
    start[0] = start[0] & 0xFC | 2
    rest = (int(shared.replace(":", ""), 16) - int.from_bytes(start)) % 0xFFFF
    return (start + rest.to_bytes(2)).hex(":")
