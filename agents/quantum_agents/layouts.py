"""What a network namespace should hold, and the commands that bring it there. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

PROTOCOL = 113
"""Marks the routes and routing rules that are ours."""
MAIN = 254


class Device(Struct, frozen=True, kw_only=True):
    name: str
    kind: Literal["veth", "bridge"] = "veth"
    peer: str = ""
    """A veth's other end, which is made with it. For a leg, its `leg_name`."""
    peer_space: str = ""
    """Where that end is, if not on the host. That namespace names it as a veth with no peer."""
    mac_address: str = ""
    mtu: int = 1500
    master: str = ""
    up: bool = True
    addresses: frozenset[str] = frozenset()
    """As `ipaddress` writes them, with prefix lengths. Not even a link-local one comes unasked."""
    tolerated: frozenset[str] = frozenset()
    """Addresses that another program adds and removes."""
    proxied: frozenset[str] = frozenset()
    """IPv4 addresses that are routed elsewhere, and that it answers ARP for."""


class Route(Struct, frozen=True, kw_only=True):
    destination: str
    """As `ipaddress` writes a network: the default is 0.0.0.0/0 or ::/0."""
    device: str
    via: str = ""
    """It is taken to be on the device's link."""
    others: tuple[tuple[str, str], ...] = ()
    """The device and address of each further next hop. Flows are shared among them all."""
    table: int = MAIN
    """Any other is consulted first, for packets whose mark is its number."""

    def __str__(self) -> str:
        # The metric keeps it from replacing a route that the kernel made for an address.
        start = f"{self.destination} table {self.table} metric 1024"
        hops = [f"via {via} dev {device} onlink" for device, via in self.hops]
        if self.others:
            return " nexthop ".join([start, *hops])
        return f"{start} {hops[0]}" if self.via else f"{start} dev {self.device}"

    @property
    def hops(self) -> tuple[tuple[str, str], ...]:
        return ((self.device, self.via), *self.others)


class Table(Struct, frozen=True, kw_only=True):
    family: str
    name: str
    """It starts with `quantum_`."""
    body: str
    """Its chains, and its sets with no elements. A chain's policy must be to accept, as the kernel
    applies a new chain's policy a moment before its rules."""
    elements: Mapping[str, frozenset[str]] = {}
    """Of each set or map. To change these alone is cheap."""


class Layout(Struct, frozen=True, kw_only=True):
    """Any other veth or bridge is removed, and any other address but those of `lo`."""

    devices: tuple[Device, ...] = ()
    routes: tuple[Route, ...] = ()
    tables: tuple[Table, ...] = ()
    sysctls: Mapping[str, str] = {}
    """By their paths under /proc/sys/net. One that the kernel lacks is skipped."""


class FoundDevice(Struct, kw_only=True):
    index: int
    kind: str
    peer_index: int
    mac_address: str
    mtu: int
    master: str
    up: bool
    addresses: set[str]
    proxied: set[str]


class Found(Struct, kw_only=True):
    devices: dict[str, FoundDevice]
    routes: set[Route]
    marks: set[tuple[int, int]]
    """The IP version and mark of each routing rule."""


def device_commands(layout: Layout, found: Found) -> Iterator[str]:
    """For `ip -batch`, once the devices exist."""
    if not found.devices["lo"].up:
        yield "link set lo up"
    for device in layout.devices:
        if (now := found.devices.get(device.name)) is None:
            continue
        if device.mac_address and now.mac_address != device.mac_address:
            yield f"link set {device.name} address {device.mac_address}"
        if now.master != device.master:
            master = f"master {device.master}" if device.master else "nomaster"
            yield f"link set {device.name} {master}"
        if now.mtu != device.mtu:
            yield f"link set {device.name} mtu {device.mtu}"
        for address in sorted(now.addresses - device.addresses - device.tolerated):
            yield f"address del {address} dev {device.name}"
        for address in sorted(device.addresses - now.addresses):
            yield f"address replace {address} dev {device.name}{' nodad' * (':' in address)}"
        if now.up != device.up:
            yield f"link set {device.name} {'up' if device.up else 'down'}"
        for address in sorted(now.proxied ^ device.proxied):
            verb = "replace" if address in device.proxied else "del"
            yield f"neighbour {verb} proxy {address} dev {device.name}"


def route_commands(layout: Layout, found: Found) -> Iterator[str]:
    """For `ip -batch`, once the devices are right: a change to one may take routes with it."""
    up = {name for name, device in found.devices.items() if device.up}
    wanted = {(route.destination, route.table): route for route in layout.routes}
    wanted = {key: route for key, route in wanted.items() if up >= dict(route.hops).keys()}
    for route in wanted.values():
        if route not in found.routes:
            yield f"route replace proto {PROTOCOL} {route}"
    for route in found.routes:
        if (route.destination, route.table) not in wanted:
            yield f"route del {route.destination} table {route.table} proto {PROTOCOL}"


def rule_commands(layout: Layout, found: Found, version: int) -> Iterator[str]:
    """For `ip -4 -batch` or `ip -6 -batch`: a rule's own words cannot say which it is for."""
    tables = {
        route.table for route in layout.routes if (":" in route.destination) == (version == 6)
    }
    marks = tables - {MAIN}
    for mark in marks ^ {mark for family, mark in found.marks if family == version}:
        verb = "add" if mark in marks else "del"
        yield f"rule {verb} priority 100 fwmark {mark} table {mark} protocol {PROTOCOL}"


def table_commands(wanted: Iterable[Table], loaded: Iterable[Table]) -> Iterator[str]:
    """For `nft -f`, which carries out all of them or none."""
    before = {f"{table.family} {table.name}": table for table in loaded}
    for table in wanted:
        title = f"{table.family} {table.name}"
        old = before.pop(title, None)
        if old is None or old.body != table.body:
            yield f"table {title}\ndelete table {title}\ntable {title} {{\n{table.body}\n}}"
            old = None
        had = old.elements if old else {}
        for name in sorted({*had, *table.elements}):
            was, now = had.get(name, frozenset()), table.elements.get(name, frozenset())
            for verb, elements in (("delete", was - now), ("add", now - was)):
                if elements:
                    yield f"{verb} element {title} {name} {{ {', '.join(sorted(elements))} }}"
    for title in before:
        yield f"table {title}\ndelete table {title}"
