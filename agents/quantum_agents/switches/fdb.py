"""The kernel's forwarding entries that the agent sets: pinned MACs, and where tunnels lead."""

import errno
import socket
import struct
from collections import defaultdict
from collections.abc import Container, Iterable
from ipaddress import ip_address
from itertools import chain
from typing import NamedTuple

from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl import ndmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from quantum_agents import netlink
from quantum_agents.switches.links import Link, LinkError, Links, dump

EVERY_MAC = "00:00:00:00:00:00"
_FLAGS_AT = 26  # In a message, past its header.
_DEVICE = struct.Struct("=20xi")


class Entry(NamedTuple):
    mac_address: str
    end: str = ""
    """On a tunnel, the address to send to. With none, the MAC is pinned to a bridge's port."""


class Fdb:
    def __init__(self, links: Links) -> None:
        self._links = links
        self.held: defaultdict[int, set[Entry]] = defaultdict(set)
        """What each device is believed to have, by its index."""

    def read(self, links: Iterable[Link]) -> set[int]:
        """Ask the kernel of these devices, and forget the rest. Returns those not as believed."""
        found: defaultdict[int, set[Entry]] = defaultdict(set)
        for raw in chain.from_iterable(map(_entries_of, links)):
            if raw[_FLAGS_AT] & (ndmsg.NTF_SELF | ndmsg.NTF_STICKY):
                index, entry = _parsed(raw)
                if entry.end or raw[_FLAGS_AT] & ndmsg.NTF_STICKY:
                    found[index].add(entry)
        believed, self.held = self.held, found
        return {
            index for index in {*believed, *found} if believed[index] != found.get(index, set())
        }

    def settle(self, link: Link, among: Iterable[Entry], wanted: Container[Entry]) -> None:
        """Add or delete each of these entries, so that the device has just the wanted ones."""
        held = self.held[link.index]
        # Deletions come first, as a MAC may be going from one end to another.
        for entry in sorted(set(among), key=wanted.__contains__):
            if entry in wanted and entry not in held:
                self._change(link, "append" if entry.mac_address == EVERY_MAC else "replace", entry)
                held.add(entry)
            elif entry in held and entry not in wanted:
                self._change(link, "del", entry)
                held.remove(entry)

    def unlearn(self, link: Link, mac_address: str) -> None:
        """Make a bridge forget that a MAC is behind this port of it."""
        self._change(link, "del", Entry(mac_address))

    def _change(self, link: Link, verb: str, entry: Entry) -> None:
        if entry.end:
            kind = {"dst": entry.end, "flags": ndmsg.NTF_SELF, "state": ndmsg.NUD_PERMANENT}
        else:
            kind = {"flags": ndmsg.NTF_MASTER | ndmsg.NTF_STICKY, "state": ndmsg.NUD_NOARP}
        where = {"family": socket.AF_BRIDGE, "ifindex": link.index, "lladdr": entry.mac_address}
        try:
            doing = f"change where {entry.mac_address} goes on {link.name}"
            self._links.call(doing, "neigh", verb, **where, **kind)
        except LinkError as error:
            if verb != "del" or error.code != errno.ENOENT:
                raise


def _entries_of(link: Link) -> list[bytes]:
    """A listing of every device's would hold three entries for each guest."""
    request = ifinfmsg()
    request["family"], request["index"] = socket.AF_BRIDGE, link.index
    return dump(rtnl.RTM_GETNEIGH, request)


def _parsed(raw: bytes) -> tuple[int, Entry]:
    """By hand, as every audit reads every entry, and pyroute2 is slow to parse."""
    attributes = netlink.attributes(raw[_FLAGS_AT + 2 :])
    end, mac = attributes.get(1), attributes.get(2, b"")  # NDA_DST and NDA_LLADDR.
    (index,) = netlink.fields(_DEVICE, raw)
    return index, Entry(mac.hex(":"), str(ip_address(end)) if end else "")
