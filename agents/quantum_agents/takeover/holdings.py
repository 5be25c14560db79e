"""A device's addresses and routes, as the kernel's own messages.

They are handed back with only the device changed. So no attribute is lost on the way, even one that
neither this code nor pyroute2 has heard of.
"""

import errno
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from msgspec import Struct

from quantum_agents import netlink
from quantum_agents.netlink import ATTRIBUTE, HEADER

_NEWADDR, _DELADDR, _GETADDR, _NEWROUTE, _DELROUTE, _GETROUTE, _GETRULE = 20, 21, 22, 24, 25, 26, 34
_REPLACE, _CREATE, _APPEND = 0x100, 0x400, 0x800
_IFA_ADDRESS, _IFA_LOCAL, _IFA_LABEL, _IFA_FLAGS = 1, 2, 3, 8
_NODAD, _DADFAILED, _PERMANENT = 0x2, 0x8, 0x80
_DST, _OIF, _GATEWAY, _PRIORITY, _MULTIPATH, _CACHEINFO = 1, 4, 5, 6, 9, 12
_TABLE, _VIA, _EXPIRES, _NH_ID = 15, 18, 23, 30
_ONLINK, _CLONED = 0x4, 0x200
_BY_KERNEL, _BY_RA, _BY_DHCP = 2, 9, 16
_UNICAST, _SCOPE_LINK = 1, 253
_RULE_DEVICES = (3, 17)  # FRA_IIFNAME and FRA_OIFNAME.
_WORST_METRIC = 0xFFFF_FFFF
_FAMILIES = (socket.AF_INET, socket.AF_INET6)

_HOP = struct.Struct("=HBBi")  # Length, flags, weight, device.
_ADDRESS = struct.Struct("=BBBBi")
_ROUTE = struct.Struct("=BBBBBBBBI")
_NUMBER = struct.Struct("=I")


class Address(NamedTuple):
    family: int
    length: int
    flags: int
    scope: int
    device: int
    attributes: dict[int, bytes]

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return cls._make([*_ADDRESS.unpack_from(raw), _attributes(raw[_ADDRESS.size :])])

    def encode(self) -> bytes:
        return _ADDRESS.pack(*self[:-1]) + _packed(self.attributes)

    def on(self, device: int) -> Self:
        attributes = dict(self.attributes)
        _, colon, alias = attributes.pop(_IFA_LABEL, b"").rstrip(b"\0").partition(b":")
        if colon:
            label = os.fsencode(socket.if_indextoname(device)) + colon + alias
            attributes[_IFA_LABEL] = label[:15] + b"\0"
        if self.family == socket.AF_INET6:  # It is known to be ours, and is needed at once.
            (flags,) = _NUMBER.unpack(attributes[_IFA_FLAGS])
            attributes[_IFA_FLAGS] = _NUMBER.pack(flags | _NODAD)
        return self._replace(device=device, attributes=attributes)

    @property
    def is_automatic(self) -> bool:
        """Every device that is up has one."""
        return self.family == socket.AF_INET6 and self.scope == _SCOPE_LINK

    @property
    def is_leased(self) -> bool:
        """What expires is from DHCP, unless it is IPv6 with room for a router's prefix."""
        return not self.flags & _PERMANENT and (self.family == socket.AF_INET or self.length == 128)

    def __str__(self) -> str:
        packed = self.attributes.get(_IFA_LOCAL) or self.attributes[_IFA_ADDRESS]
        return f"{socket.inet_ntop(self.family, packed)}/{self.length}"


class Route(NamedTuple):
    family: int
    length: int
    source_length: int
    tos: int
    table: int
    protocol: int
    scope: int
    kind: int
    flags: int
    attributes: dict[int, bytes]

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return cls._make([*_ROUTE.unpack_from(raw), _attributes(raw[_ROUTE.size :])])

    def encode(self) -> bytes:
        return _ROUTE.pack(*self[:-1]) + _packed(self.attributes)

    def uses(self, device: int) -> bool:
        return self.attributes.get(_OIF) == _NUMBER.pack(device) or any(
            _HOP.unpack_from(hop)[-1] == device for hop in self._hops()
        )

    def moved(self, old: int, new: int) -> Self:
        """Less the flags that only the kernel may set, such as that a link is down."""
        attributes = dict(self.attributes)
        if attributes.get(_OIF) == _NUMBER.pack(old):
            attributes[_OIF] = _NUMBER.pack(new)
        if _MULTIPATH in attributes:
            attributes[_MULTIPATH] = b""
            for hop in self._hops():
                size, flags, weight, device = _HOP.unpack_from(hop)
                start = _HOP.pack(size, flags & _ONLINK, weight, new if device == old else device)
                attributes[_MULTIPATH] += start + hop[_HOP.size :]
        if ticks := struct.unpack_from("=i", attributes.pop(_CACHEINFO, bytes(12)), 8)[0]:
            attributes[_EXPIRES] = _NUMBER.pack(max(1, ticks // os.sysconf("SC_CLK_TCK")))
        return self._replace(flags=self.flags & _ONLINK, attributes=attributes)

    @property
    def is_leased(self) -> bool:
        return self.protocol == _BY_DHCP

    @property
    def names_a_nexthop_object(self) -> bool:
        return _NH_ID in self.attributes

    @property
    def way(self) -> tuple[object, ...]:
        return self.length, *map(self.attributes.get, (_DST, _GATEWAY, _TABLE))

    def __str__(self) -> str:
        packed = self.attributes.get(_DST)
        return f"{socket.inet_ntop(self.family, packed)}/{self.length}" if packed else "default"

    def _hops(self) -> Iterator[bytes]:
        return (hop for _, hop in netlink.records(_HOP, self.attributes.get(_MULTIPATH, b"")))


class Holdings(Struct, frozen=True):
    """What a device had at one moment."""

    device: int
    raw_addresses: tuple[bytes, ...]
    raw_routes: tuple[bytes, ...]

    def check(self) -> None:
        """Raise `ValueError` now if any is malformed, rather than half-way through an undo."""
        try:
            for address in self.addresses:
                str(address)
                if address.family == socket.AF_INET6:
                    _NUMBER.unpack(address.attributes[_IFA_FLAGS])
            for route in self.routes:
                str(route)
                _stand_in(route.moved(self.device, self.device)).encode()
        except (OSError, LookupError, struct.error):
            raise ValueError("an address or a route is malformed") from None

    @classmethod
    def of(cls, device: int) -> Self:
        routes = (
            route
            for route in map(Route.decode, _dump(_GETROUTE, _ROUTE.size))
            if route.uses(device)
            and not route.flags & _CLONED
            and (route.kind == _UNICAST or route.protocol != _BY_KERNEL)
        )
        addresses = addresses_of(device)
        return cls(device, tuple(map(Address.encode, addresses)), tuple(map(Route.encode, routes)))

    @property
    def addresses(self) -> list[Address]:
        return [*map(Address.decode, self.raw_addresses)]

    @property
    def routes(self) -> list[Route]:
        return [*map(Route.decode, self.raw_routes)]

    def give_addresses(self, device: int) -> None:
        # The kernel puts a new IPv4 address last, and a new IPv6 one first.
        four = [each for each in self.addresses if each.family == socket.AF_INET]
        six = [each for each in self.addresses if each.family == socket.AF_INET6]
        for address in (*four, *reversed(six)):
            if not address.flags & _DADFAILED:
                message = address.on(device).encode()
                _change(f"add {address}", _NEWADDR, _CREATE, message, errno.EEXIST)

    def give_routes(self, device: int) -> None:
        """It does all that it can before it raises."""
        there = {route.way for route in Holdings.of(device).routes}
        errors = []
        for route in sorted(self.routes, key=_needs_others):
            try:
                if route.protocol != _BY_RA:
                    _add_route(route.moved(self.device, device))
                elif route.way not in there:
                    _add_route(_stand_in(route.moved(self.device, device)))
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def addresses_of(device: int) -> list[Address]:
    found = map(Address.decode, _dump(_GETADDR, _ADDRESS.size))
    return [address for address in found if address.device == device]


def strip(device: int) -> None:
    held = Holdings.of(device)
    for route in held.routes:
        # A route by several devices is replaced later, so that the others carry on meanwhile.
        if _MULTIPATH not in route.attributes:
            message = route.moved(device, device).encode()
            _change(f"delete the route to {route}", _DELROUTE, 0, message, errno.ESRCH)
    for address in reversed(held.addresses):
        _change(f"delete {address}", _DELADDR, 0, address.encode(), errno.EADDRNOTAVAIL)


def named_by_a_rule(name: str) -> bool:
    rules = (_attributes(raw[_ROUTE.size :]) for raw in _dump(_GETRULE, _ROUTE.size))
    return any(os.fsencode(name) + b"\0" in map(rule.get, _RULE_DEVICES) for rule in rules)


def _needs_others(route: Route) -> tuple[bool, int]:
    return bool(route.attributes.keys() & {_GATEWAY, _VIA, _MULTIPATH}), -route.scope


def _stand_in(route: Route) -> Route:
    """It serves until the router next advertises, and expires when the original would have.

    With the same metric it would be in the way, and the kernel would drop the whole advertisement.
    """
    (metric,) = _NUMBER.unpack(route.attributes.get(_PRIORITY, bytes(4)))
    worse = _NUMBER.pack(min(metric + 1, _WORST_METRIC))
    return route._replace(attributes={**route.attributes, _PRIORITY: worse})


def _add_route(route: Route) -> None:
    flags = _CREATE | (_REPLACE if _MULTIPATH in route.attributes else _APPEND)
    arguments = f"add the route to {route}", _NEWROUTE, flags, route.encode(), errno.EEXIST
    # An IPv6 address takes a moment before a route may name it as its source.
    for _ in range(20 if route.family == socket.AF_INET6 else 0):
        with suppress(OSError):
            return _change(*arguments)
        time.sleep(0.05)
    return _change(*arguments)


def _change(doing: str, kind: int, flags: int, body: bytes, already: int) -> None:
    try:
        _ask(kind, netlink.ACK | flags, body)
    except OSError as error:
        if error.errno != already:
            raise OSError(f"cannot {doing}: {error.strerror}") from None


def _dump(kind: int, size: int) -> list[bytes]:
    return [raw for raw in _ask(kind, netlink.DUMP, bytes(size)) if raw[0] in _FAMILIES]


def _ask(kind: int, flags: int, body: bytes) -> list[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        return [message[HEADER.size :] for message in netlink.ask(kernel, kind, flags, body)]


def _attributes(data: bytes) -> dict[int, bytes]:
    """With their flags, which the kernel wants back."""
    return netlink.attributes(data, mask=0xFFFF)


def _packed(attributes: dict[int, bytes]) -> bytes:
    return b"".join(
        ATTRIBUTE.pack(len(value) + 4, kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )
