"""Decides which addresses a port gets."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Network, ip_address, ip_network
from typing import NamedTuple

from sqlalchemy import bindparam, select

from quantum.core import ipam, room
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import addresses, ports
from quantum.db.transaction import AnyRow
from quantum.errors import (
    FixedIpsSubnetsNotOnSameSegment,
    InvalidInput,
    InvalidIpForNetwork,
    InvalidIpForSubnet,
    IpAddressAlreadyAllocated,
)
from quantum.model import FixedIp, Port, Subnet

ROUTER_INTERFACES = (
    "network:router_interface",
    "network:router_interface_distributed",
    "network:ha_router_replicated_interface",
)
# No guest is behind these, so they have no address but those that were asked for.
_GUESTLESS = (*ROUTER_INTERFACES, "network:floatingip")

# No host may have these. Agents number their own links from the IPv4 range.
_RESERVED = {4: ip_network("0.0.0.0/8"), 6: ip_network("::/64")}

_HOLDER = (
    select(ports.c.id, ports.c.device_owner)
    .join_from(addresses, ports)
    .where(
        addresses.c.subnet_id == bindparam("subnet_id"),
        addresses.c.ip_address == bindparam("ip_address"),
    )
)


class Wish(NamedTuple):
    """One entry of a request's `fixed_ips`."""

    subnet_id: str | None = None
    ip_address: str | None = None


class Supply:
    """The `usual` addresses of `count` ports. It takes ahead, so each of them must ask."""

    def __init__(self, ctx: Context, subnets: Sequence[Subnet], count: int) -> None:
        self._subnets = subnets
        managed = [subnet for subnet in subnets if not subnet.is_autoconfigured]
        by_version = ([s for s in managed if s.ip_version == version] for version in (4, 6))
        self._pooled = [_free(ctx, choices, count) for choices in by_version if choices]

    def next_for(self, port: Port) -> tuple[FixedIp, ...]:
        return (*(next(each) for each in self._pooled), *_automatic(port, self._subnets))


def assign(ctx: Context, port: Port, wishes: Sequence[Wish] | None) -> tuple[FixedIp, ...]:
    """The port's new addresses. It keeps those that it has and still wants, and frees the rest.

    With no wishes it gets the `usual` ones, on the first segment that has room.
    """
    ctx.lock_networks(port.network_id)
    subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
    if wishes is None:
        rooms, every = room.by_segment(ctx.tx, port.network_id), [*subnets.values()]
        best = min(every, key=lambda subnet: not rooms[subnet.segment_id], default=None)
        return usual(ctx, port, _on(every, best.segment_id if best else None))

    resolved = [(_subnet_for(wish, subnets, port), wish.ip_address) for wish in wishes]
    segment_ids = {subnet.segment_id for subnet, _ in resolved}
    if len(segment_ids) > 1:
        raise FixedIpsSubnetsNotOnSameSegment(
            "Cannot allocate addresses from different segments. In fixed_ips, keep to one."
        )
    automatic = _automatic(port, _on(subnets.values(), next(iter(segment_ids), None)))
    if port.device_owner in _GUESTLESS:
        resolved = [(s, address or _own_choice(s, port)) for s, address in resolved]
    else:
        resolved = [(s, address) for s, address in resolved if not s.is_autoconfigured]
    named = [
        FixedIp(subnet_id=subnet.id, ip_address=address) for subnet, address in resolved if address
    ]
    if len(set(named)) < len(named):
        raise InvalidInput.because("fixed_ips names one address twice. Give it once")
    spare = [fixed for fixed in port.fixed_ips if fixed not in named]
    slots: list[FixedIp | None] = []
    for subnet, address in resolved:
        kept = None if address else next((f for f in spare if f.subnet_id == subnet.id), None)
        if kept:
            spare.remove(kept)
        slots.append(FixedIp(subnet_id=subnet.id, ip_address=address) if address else kept)

    _give_back(ctx, spare, subnets)
    for fixed in named:  # Before any is picked, so that none of these can be.
        if fixed not in port.fixed_ips:
            _take(ctx, subnets[fixed.subnet_id], fixed.ip_address)
    filled = (
        slot or next(_free(ctx, [s], 1)) for slot, (s, _) in zip(slots, resolved, strict=True)
    )
    return (*filled, *automatic)


def usual(ctx: Context, port: Port, subnets: Sequence[Subnet]) -> tuple[FixedIp, ...]:
    """An address of each IP version from these subnets, for a port that has none."""
    return Supply(ctx, subnets, 1).next_for(port)


def promised(ctx: Context, port: Port, segment_id: str) -> tuple[FixedIp, ...]:
    """The addresses of a waiting port, now that its segment is known."""
    room.withdraw(ctx.tx, port.network_id)
    return usual(ctx, port, _on(records.subnets_of(ctx.tx, port.network_id), segment_id))


def configures_itself(port: Port) -> bool:
    """Whether it has an address on each subnet where guests make their own, as its guest will."""
    return port.device_owner not in _GUESTLESS


def take_spare(ctx: Context, subnet: Subnet) -> FixedIp | None:
    """The last free address of the pools, for a service that can do without one."""
    address = ipam.take_last(ctx.tx, subnet)
    return FixedIp(subnet_id=subnet.id, ip_address=address) if address else None


def release(ctx: Context, port: Port) -> None:
    if port.fixed_ips:
        subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
        _give_back(ctx, port.fixed_ips, subnets)


def holder(ctx: Context, subnet: Subnet, address: str | None) -> AnyRow | None:
    """The `id` and `device_owner` of the port that has this address."""
    return ctx.tx.first(_HOLDER, subnet_id=subnet.id, ip_address=address)


def derived(subnet: Subnet, mac_address: str) -> FixedIp:
    """The address that a guest makes from its MAC (modified EUI-64, RFC 4291)."""
    mac = bytes.fromhex(mac_address.replace(":", ""))
    interface_id = bytes([mac[0] ^ 2, mac[1], mac[2], 0xFF, 0xFE, *mac[3:]])
    return FixedIp(
        subnet_id=subnet.id, ip_address=str(ip_network(subnet.cidr)[int.from_bytes(interface_id)])
    )


def check_underived(subnet: Subnet, address: str) -> None:
    """A router may choose any address but one that some MAC leads to."""
    if subnet.is_autoconfigured and ip_address(address).packed[11:13] == b"\xff\xfe":
        raise InvalidInput.because(
            f"IPv6 address {address} is one that a guest of subnet {subnet.id} would make from "
            "its MAC. Give the router one with no ff:fe in the middle of its second half"
        )


def check_unreserved(field: str, cidr: str) -> None:
    network = ip_network(cidr)
    if network.overlaps(reserved := _RESERVED[network.version]):
        raise InvalidInput.because(
            f"{cidr} in {field} overlaps {reserved}, which is reserved. Choose another"
        )


def usable_span(cidr: str) -> ipam.Span:
    """The addresses of a subnet that a port can have."""
    network = ip_network(cidr)
    first, last = int(network.network_address), int(network.broadcast_address)
    if isinstance(network, IPv4Network):
        return (first + 1, last - 1) if network.prefixlen <= 30 else (first, last)
    return min(first + 1, last), last


def _on(subnets: Iterable[Subnet], segment_id: str | None) -> list[Subnet]:
    return [subnet for subnet in subnets if subnet.segment_id in (None, segment_id)]


def _automatic(port: Port, subnets: Sequence[Subnet]) -> list[FixedIp]:
    wanted = configures_itself(port)
    return [derived(s, port.mac_address) for s in subnets if wanted and s.is_autoconfigured]


def _own_choice(subnet: Subnet, port: Port) -> str | None:
    if not subnet.is_autoconfigured:
        return None
    held = (fixed for fixed in port.fixed_ips if fixed.subnet_id == subnet.id)
    return next(held, derived(subnet, port.mac_address)).ip_address


def _subnet_for(wish: Wish, subnets: dict[str, Subnet], port: Port) -> Subnet:
    address = wish.ip_address
    if wish.subnet_id is None:
        subnet = next((s for s in subnets.values() if address and _fits(s, address)), None)
        if subnet is None:
            raise InvalidIpForNetwork(
                f"IP address {address} is not a valid IP for any of the subnets on the specified "
                "network. In fixed_ips, give a host address of one of its subnets."
            )
    elif (subnet := subnets.get(wish.subnet_id)) is None:
        raise InvalidInput.because(
            f"subnet {wish.subnet_id} in fixed_ips is not on network {port.network_id}. "
            "Name one of that network's subnets"
        )
    elif address and not _fits(subnet, address):
        raise InvalidIpForSubnet(
            f"IP address {address} is not a valid IP for the specified subnet. "
            "In fixed_ips, give one of its host addresses."
        )
    if address and subnet.is_autoconfigured:
        fixed = FixedIp(subnet_id=subnet.id, ip_address=address)
        if fixed == derived(subnet, port.mac_address):
            return subnet
        if not configures_itself(port):
            check_underived(subnet, address)
        elif fixed not in port.fixed_ips:
            raise InvalidInput.because(
                f"IPv6 address {address} cannot be directly assigned to a port, as addresses on "
                f"subnet {subnet.id} follow from the MAC. In fixed_ips, give just the subnet_id"
            )
    return subnet


def _fits(subnet: Subnet, address: str) -> bool:
    parsed, (low, high) = ip_address(address), usable_span(subnet.cidr)
    return parsed.version == subnet.ip_version and low <= int(parsed) <= high


def _free(ctx: Context, choices: Sequence[Subnet], count: int) -> Iterator[FixedIp]:
    for subnet in choices:
        while taken := ipam.take_run(ctx.tx, subnet, count):
            count -= len(taken)
            yield from (FixedIp(subnet_id=subnet.id, ip_address=address) for address in taken)
    raise room.full(ctx.tx, choices[0].network_id)


def _take(ctx: Context, subnet: Subnet, address: str) -> None:
    if holder(ctx, subnet, address):
        raise IpAddressAlreadyAllocated(
            f"IP address {address} already allocated in subnet {subnet.id}. "
            "In fixed_ips, choose another or give just the subnet_id."
        )
    if not subnet.is_autoconfigured:
        ipam.take(ctx.tx, subnet, address)


def _give_back(ctx: Context, fixed_ips: Sequence[FixedIp], subnets: dict[str, Subnet]) -> None:
    for fixed in fixed_ips:
        if not (subnet := subnets[fixed.subnet_id]).is_autoconfigured:
            ipam.give_back(ctx.tx, subnet, fixed.ip_address)
