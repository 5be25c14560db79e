"""Reads what the calling thread's network namespace holds.

Every namespace is read at every audit. That takes a fraction of a millisecond this way, and ten
times as long by `ip` or pyroute2.
"""

import socket
import struct
import sys
from ipaddress import ip_address

from quantum_agents import netlink
from quantum_agents.layouts import PROTOCOL, Found, FoundDevice, Route
from quantum_agents.netlink import ACK, DUMP, HEADER

_LINK = struct.Struct("=4xiI4x")  # Index and flags.
_ADDRESS = struct.Struct("=xB2xi")  # Prefix length and device.
_ROUTE = struct.Struct("=BB3xB6x")  # Family, prefix length and protocol. A rule's is as long.
_NEIGHBOUR = struct.Struct("=4xi4x")  # Device.
_HOP = struct.Struct("=H2xi")  # Length and device.
_NETFILTER = struct.Struct("=B3x")  # Family.

_GET_LINKS, _GET_ADDRESSES, _GET_ROUTES, _GET_NEIGHBOURS, _GET_RULES = 18, 22, 26, 30, 34
_PROXIES = struct.pack("=B9xBx", socket.AF_INET, 8)
_GET_TABLES, _GET_GENERATION = 0xA01, 0xA10
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU = 1, 3, 4
_IFLA_LINK, _IFLA_MASTER, _IFLA_LINKINFO = 5, 10, 18
_IFLA_INFO_KIND = _IFA_ADDRESS = _NDA_DST = _NFTA_TABLE_NAME = _NFTA_GEN_ID = 1
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_MULTIPATH, _RTA_TABLE = 1, 4, 5, 9, 15
_FRA_FWMARK, _FRA_PROTOCOL = 10, 21
_FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
_VERSIONS: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}

_Message = tuple[tuple[int, ...], dict[int, bytes]]


def survey() -> Found:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as line:
        links = _ask(line, _GET_LINKS, _LINK)
        addresses = _ask(line, _GET_ADDRESSES, _ADDRESS)
        routes = _ask(line, _GET_ROUTES, _ROUTE)
        rules = _ask(line, _GET_RULES, _ROUTE)
        proxies = _ask(line, _GET_NEIGHBOURS, _NEIGHBOUR, about=_PROXIES)
    names = {index: _text(link[_IFLA_IFNAME]) for (index, _), link in links}
    devices = {
        names[index]: FoundDevice(
            index=index,
            kind=_text(netlink.attributes(link.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"")),
            peer_index=_number(link, _IFLA_LINK),
            mac_address=link.get(_IFLA_ADDRESS, b"").hex(":"),
            mtu=_number(link, _IFLA_MTU),
            master=names.get(_number(link, _IFLA_MASTER), ""),
            up=bool(flags & 1),
            addresses=set(),
            proxied=set(),
        )
        for (index, flags), link in links
    }
    for (length, index), address in addresses:
        if index in names:
            devices[names[index]].addresses.add(f"{ip_address(address[_IFA_ADDRESS])}/{length}")
    for (index,), proxy in proxies:
        if index in names:
            devices[names[index]].proxied.add(str(ip_address(proxy[_NDA_DST])))
    return Found(
        devices=devices,
        routes={
            _route(family, length, route, names)
            for (family, length, protocol), route in routes
            if protocol == PROTOCOL
        },
        marks={
            (_VERSIONS[family], _number(rule, _FRA_FWMARK))
            for (family, _, _), rule in rules
            if _number(rule, _FRA_PROTOCOL) == PROTOCOL
        },
    )


def rules_generation() -> int:
    """It rises by one with each transaction that changes anything in nftables."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as line:
        return int.from_bytes(_ask(line, _GET_GENERATION, _NETFILTER, ACK)[0][1][_NFTA_GEN_ID])


def table_names() -> list[tuple[str, str]]:
    """The family and name of each nftables table."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as line:
        tables = _ask(line, _GET_TABLES, _NETFILTER)
    return [(_FAMILIES[family], _text(table[_NFTA_TABLE_NAME])) for (family,), table in tables]


def _route(family: int, length: int, route: dict[int, bytes], names: dict[int, str]) -> Route:
    ways = netlink.records(_HOP, route.get(_RTA_MULTIPATH, b""))
    hops = [(index, netlink.attributes(hop[_HOP.size :])) for (_, index), hop in ways]
    (device, via), *others = (
        (names.get(index, ""), str(ip_address(hop[_RTA_GATEWAY])) if _RTA_GATEWAY in hop else "")
        for index, hop in hops or [(_number(route, _RTA_OIF), route)]
    )
    start = route.get(_RTA_DST, bytes(4 if family == socket.AF_INET else 16))
    return Route(
        destination=f"{ip_address(start)}/{length}",
        device=device,
        via=via,
        others=tuple(others),
        table=_number(route, _RTA_TABLE),
    )


def _ask(
    line: socket.socket, kind: int, head: struct.Struct, flags: int = DUMP, about: bytes = b""
) -> list[_Message]:
    answer = netlink.ask(line, kind, flags, about or bytes(head.size))
    bodies = (message[HEADER.size :] for message in answer)
    return [(netlink.fields(head, body), netlink.attributes(body[head.size :])) for body in bodies]


def _number(attributes: dict[int, bytes], kind: int) -> int:
    return int.from_bytes(attributes.get(kind, b""), sys.byteorder)


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="backslashreplace")
