"""The host's network devices: a copy that netlink events keep current, and changes to them."""

import errno
import logging
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_LOWER_UP, IFF_NOARP, IFF_UP, ifinfmsg

from quantum_agents import netlink
from quantum_agents.switch import SwitchUnavailable

log = logging.getLogger(__name__)

_SUBJECT = struct.Struct("=BxxBi")  # Family, an address's scope, and the device's index.
_GROUPS = rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR
_SCOPE_LINK = 253
_WITH_BRIDGE_VLANS = 4  # RTEXT_FILTER_BRVLAN_COMPRESSED, the form that events have.
_SO_RCVBUFFORCE = 33
_EVENT_BYTES = 1 << 20  # Some 900 events. The default overflows when ten guests start at once.

GATED = {"br_vlan_filtering": 1, "br_vlan_default_pvid": 0}
"""The settings of a bridge that passes nothing for a new port."""
HOOKED = {"br_nf_call_iptables": 1, "br_nf_call_ip6tables": 1}
"""Those of one whose IP packets br_netfilter shows to the host's firewall, whatever the sysctls."""


class LinkError(Exception):
    """The kernel refused a change."""

    def __init__(self, doing: str, code: int) -> None:
        super().__init__(f"Cannot {doing}: {os.strerror(code)}.")
        self.code = code


class Tunnel(NamedTuple):
    vni: int
    local: str
    port: int
    learning: bool


class Link(Struct, frozen=True, kw_only=True):
    index: int
    name: str
    kind: str = ""
    mac_address: str = ""
    mtu: int = 1500
    up: bool = False
    carrier: bool = False
    arp: bool = True
    master: int = 0
    group: int = 0
    alias: str = ""
    addresses: frozenset[str] = frozenset()
    """The host's on it, less link-local ones."""
    tunnel: Tunnel | None = None
    """Of a VXLAN device."""
    vlan: tuple[int, int] | None = None
    """Of a VLAN device: its parent's index, and its tag."""
    gated: bool = False
    """Of a bridge: whether it has the `GATED` settings."""
    hooked: bool = False
    """Of a bridge: whether it has the `HOOKED` settings."""
    bridge_vlans: frozenset[int] = frozenset()
    """Of a bridge's port: the VLANs that it has there."""

    @property
    def addressed(self) -> bool:
        return bool(self.addresses)


class Links:
    def __init__(self) -> None:
        self.by_index: dict[int, Link] = {}
        self.by_name: dict[str, Link] = {}
        self._by_kind: dict[str, set[int]] = defaultdict(set)
        self._by_group: dict[int, set[int]] = defaultdict(set)
        self._changed: list[Link] = []
        self._touched: set[int] = set()
        self._stale = True

    def open(self) -> None:
        self._requests = IPRoute()
        self._events = _netlink()
        try:
            self._events.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _EVENT_BYTES)
        except PermissionError:  # In a user namespace.
            self._events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _EVENT_BYTES)
        self._events.bind((0, _GROUPS))
        self._events.setblocking(False)

    def fileno(self) -> int:
        return self._events.fileno()

    def of_kind(self, kind: str) -> list[Link]:
        return [self.by_index[index] for index in self._by_kind[kind]]

    def in_group(self, group: int) -> list[Link]:
        return [self.by_index[index] for index in self._by_group[group]]

    def take_changes(self) -> list[Link]:
        """Each device that has changed since the last call, both as it was and as it is."""
        changed, self._changed = self._changed, []
        return changed

    def catch_up(self) -> None:
        """Bring the copy up to date. The kernel queues a change's events before it answers."""
        events = self._drain()
        if self._stale:
            self._rescan()
            self._stale = False
            return
        # A device's last event says all, and parsing is what costs.
        latest: dict[tuple[int, int], tuple[int, bytes]] = {}
        readdressed = False
        for kind, message in events:
            family, scope, index = _SUBJECT.unpack_from(message, netlink.HEADER.size)
            if kind in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR):
                readdressed |= scope < _SCOPE_LINK
            elif family in (socket.AF_UNSPEC, socket.AF_BRIDGE):
                if (family, kind) == (socket.AF_UNSPEC, rtnl.RTM_DELLINK):
                    self._put(index, None)
                latest[family, index] = kind, message
        for (family, index), (kind, message) in sorted(latest.items()):
            old = self.by_index.get(index)
            if family == socket.AF_UNSPEC and kind == rtnl.RTM_NEWLINK:
                self._put(index, _link(_decoded(message), old))
            elif family == socket.AF_BRIDGE and old:
                vlans = _vlans(_decoded(message)) if kind == rtnl.RTM_NEWLINK else frozenset()
                self._put(index, replace(old, bridge_vlans=vlans))
        self._stale = True  # Until the reads below have worked.
        while self._touched:
            self._reread(self._touched.pop())
        if readdressed:
            addresses = _addresses()
            for link in list(self.by_index.values()):
                if link.addresses != addresses[link.index]:
                    self._put(link.index, replace(link, addresses=addresses[link.index]))
        self._stale = False

    def add(self, name: str, kind: str, **attributes: Any) -> Link:
        self.call(f"make {name}", "link", "add", ifname=name, kind=kind, **attributes)
        self.catch_up()
        if name not in self.by_name:
            raise LinkError(f"make {name}", errno.ENODEV)
        return self.by_name[name]

    def change(self, link: Link, **attributes: Any) -> None:
        if not attributes:
            return
        if not link.up and "state" not in attributes:  # Most changes to it raise no event.
            self._touched.add(link.index)
        doing = f"set {', '.join(attributes)} of {link.name}"
        self.call(doing, "link", "set", index=link.index, **attributes)

    def remove(self, link: Link) -> None:
        try:
            self.call(f"delete {link.name}", "link", "del", index=link.index)
        except LinkError as error:
            if error.code != errno.ENODEV:
                raise

    def remove_all(self, links: Iterable[Link]) -> list[str]:
        """Returns why any could not be removed."""
        failures = []
        for link in links:
            try:
                self.remove(link)
            except LinkError as error:
                failures.append(str(error))
        return failures

    def set_bridge_vlan(self, link: Link, vlan: int, *, member: bool) -> None:
        """Make a bridge's port an untagged member of one of its VLANs, or not a member."""
        info = {"vid": vlan, "flags": ["pvid", "untagged"]} if member else {"vid": vlan}
        doing = f"{'open' if member else 'close'} {link.name} on its bridge"
        self.call(
            doing, "vlan_filter", "add" if member else "del", index=link.index, vlan_info=info
        )

    def call(self, doing: str, method: str, verb: str, **arguments: Any) -> None:
        log.debug("%s %s %s", method, verb, arguments)
        try:
            getattr(self._requests, method)(verb, **arguments)
        except NetlinkError as error:
            raise LinkError(doing, error.code) from None

    def _drain(self) -> list[tuple[int, bytes]]:
        events: list[tuple[int, bytes]] = []
        while True:
            try:
                heard = netlink.messages(self._events.recv(1 << 16))
                events.extend((kind, message) for kind, _, message in heard)
            except BlockingIOError:
                return events
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                log.info("Device events came too fast, and some were lost. Reading all devices.")
                self._stale = True

    def _rescan(self) -> None:
        raw_links = dump(rtnl.RTM_GETLINK, ifinfmsg())
        request = ifinfmsg()
        request["family"] = socket.AF_BRIDGE
        request["attrs"] = [("IFLA_EXT_MASK", _WITH_BRIDGE_VLANS)]
        raw_ports = dump(rtnl.RTM_GETLINK, request)
        addresses = _addresses()
        vlans = {port["index"]: _vlans(port) for port in map(_decoded, raw_ports)}
        found = {link.index: link for link in (_link(_decoded(raw), None) for raw in raw_links)}
        for index in self.by_index.keys() - found.keys():
            self._put(index, None)
        for index, link in found.items():
            bridge_vlans = vlans.get(index, frozenset())
            self._put(index, replace(link, addresses=addresses[index], bridge_vlans=bridge_vlans))

    def _reread(self, index: int) -> None:
        with suppress(NetlinkError):  # If it has gone, an event will say so.
            (message,) = self._requests.link("get", index=index)
            self._put(index, _link(message, self.by_index.get(index)))

    def _put(self, index: int, link: Link | None) -> None:
        old = self.by_index.get(index)
        if link == old:
            return
        if old:
            del self.by_index[index]
            self._by_kind[old.kind].discard(index)
            self._by_group[old.group].discard(index)
            if self.by_name.get(old.name) is old:
                del self.by_name[old.name]
            self._changed.append(old)
        if link:
            self.by_index[index] = self.by_name[link.name] = link
            self._by_kind[link.kind].add(index)
            self._by_group[link.group].add(index)
            self._changed.append(link)


def _netlink() -> socket.socket:
    """pyroute2's own sockets parse as they read, which is too slow to keep up with a storm."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def dump(kind: int, request: Any) -> list[bytes]:
    """A whole listing, as raw messages. `request` is one of pyroute2's."""
    request.encode()
    try:
        with _netlink() as line:
            return netlink.ask(line, kind, netlink.DUMP, bytes(request.data[netlink.HEADER.size :]))
    except OSError as error:
        raise SwitchUnavailable(f"Cannot list the host's devices: {error.strerror}.") from None


def _addresses() -> defaultdict[int, frozenset[str]]:
    found: defaultdict[int, frozenset[str]] = defaultdict(frozenset)
    for raw in dump(rtnl.RTM_GETADDR, ifaddrmsg()):
        family, scope, index = _SUBJECT.unpack_from(raw, netlink.HEADER.size)
        if scope < _SCOPE_LINK and family in (socket.AF_INET, socket.AF_INET6):
            (message := ifaddrmsg(raw)).decode()
            address = message.get_attr("IFA_LOCAL") or message.get_attr("IFA_ADDRESS")
            found[index] |= {str(ip_address(address))}
    return found


def _decoded(raw: bytes) -> Any:
    message = ifinfmsg(raw)
    message.decode()
    return message


def _link(message: Any, old: Link | None) -> Link:
    info = message.get_attr("IFLA_LINKINFO")
    kind = _text(info and info.get_attr("IFLA_INFO_KIND"))
    data = info.get_attr("IFLA_INFO_DATA") if kind in ("vlan", "bridge", "vxlan") else None
    vlan, gated, hooked, tunnel = None, False, False, None
    if data and kind == "bridge":
        gated, hooked = (
            all(data.get_attr(f"IFLA_{key.upper()}") == value for key, value in settings.items())
            for settings in (GATED, HOOKED)
        )
    elif data and kind == "vxlan":
        vni, four, six, port, learning = (
            data.get_attr(f"IFLA_VXLAN_{key}")
            for key in ("ID", "LOCAL", "LOCAL6", "PORT", "LEARNING")
        )
        tunnel = Tunnel(vni, four or six or "", port, bool(learning))
    elif data and message.get_attr("IFLA_LINK_NETNSID") is None:
        vlan = message.get_attr("IFLA_LINK"), data.get_attr("IFLA_VLAN_ID")
    master = message.get_attr("IFLA_MASTER") or 0
    return Link(
        index=message["index"],
        name=_text(message.get_attr("IFLA_IFNAME")),
        kind=kind,
        mac_address=_text(message.get_attr("IFLA_ADDRESS")),
        mtu=message.get_attr("IFLA_MTU"),
        up=bool(message["flags"] & IFF_UP),
        carrier=bool(message["flags"] & IFF_LOWER_UP),
        arp=not message["flags"] & IFF_NOARP,
        master=master,
        group=message.get_attr("IFLA_GROUP"),
        alias=_text(message.get_attr("IFLA_IFALIAS")),
        addresses=old.addresses if old else frozenset(),
        tunnel=tunnel,
        vlan=vlan,
        gated=gated,
        hooked=hooked,
        bridge_vlans=old.bridge_vlans if old and old.master == master else frozenset(),
    )


def _vlans(message: Any) -> frozenset[int]:
    spec = message.get_attr("IFLA_AF_SPEC")
    return (
        frozenset(info["vid"] for info in spec.get_attrs("IFLA_BRIDGE_VLAN_INFO"))
        if spec
        else frozenset()
    )


def _text(value: str | bytes | None) -> str:
    """The kernel allows any bytes in a name."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value or ""
