"""Decides which addresses a port gets."""

from collections.abc import Sequence
from ipaddress import IPv4Network, ip_address, ip_network
from typing import NamedTuple

from sqlalchemy import bindparam, select

from quantum.core import ipam
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import addresses, ports
from quantum.db.transaction import AnyRow
from quantum.errors import (
    InvalidInput,
    InvalidIpForNetwork,
    InvalidIpForSubnet,
    IpAddressAlreadyAllocated,
    IpAddressGenerationFailure,
)
from quantum.model import FixedIp, Port, Subnet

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


def assign(ctx: Context, port: Port, wishes: Sequence[Wish] | None) -> tuple[FixedIp, ...]:
    """The port's new addresses. It keeps those that it has and still wants, and frees the rest.

    With no wishes it gets one address of each IP version. It always has one on each subnet where
    guests configure themselves, because its guest will take that address anyway.
    """
    subnets = {subnet.id: subnet for subnet in records.subnets_of(ctx.tx, port.network_id)}
    managed = [subnet for subnet in subnets.values() if not subnet.is_autoconfigured]
    automatic = [derived(s, port.mac_address) for s in subnets.values() if s.is_autoconfigured]
    if wishes is None:
        by_version = ([s for s in managed if s.ip_version == version] for version in (4, 6))
        return (*(_next(ctx, choices) for choices in by_version if choices), *automatic)

    resolved = [(_subnet_for(wish, subnets, port), wish.ip_address) for wish in wishes]
    resolved = [(subnet, address) for subnet, address in resolved if not subnet.is_autoconfigured]
    named = [FixedIp(subnet.id, address) for subnet, address in resolved if address]
    if len(set(named)) < len(named):
        raise InvalidInput.because("fixed_ips names one address twice. Give it once")
    spare = [fixed for fixed in port.fixed_ips if fixed not in named]
    slots: list[FixedIp | None] = []
    for subnet, address in resolved:
        kept = None if address else next((f for f in spare if f.subnet_id == subnet.id), None)
        if kept:
            spare.remove(kept)
        slots.append(FixedIp(subnet.id, address) if address else kept)

    _give_back(ctx, spare, subnets)
    for fixed in named:  # Before any is picked, so that none of these can be.
        if fixed not in port.fixed_ips:
            _take(ctx, subnets[fixed.subnet_id], fixed.ip_address)
    filled = (slot or _next(ctx, [s]) for slot, (s, _) in zip(slots, resolved, strict=True))
    return (*filled, *automatic)


def take_spare(ctx: Context, subnet: Subnet) -> FixedIp | None:
    """The last free address of the pools, for a service that can do without one."""
    address = ipam.take_last(ctx.tx, subnet)
    return FixedIp(subnet.id, address) if address else None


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
    return FixedIp(subnet.id, str(ip_network(subnet.cidr)[int.from_bytes(interface_id)]))


def usable_span(cidr: str) -> ipam.Span:
    """The addresses of a subnet that a port can have."""
    network = ip_network(cidr)
    first, last = int(network.network_address), int(network.broadcast_address)
    if isinstance(network, IPv4Network):
        return (first + 1, last - 1) if network.prefixlen <= 30 else (first, last)
    return min(first + 1, last), last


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
        fixed = FixedIp(subnet.id, address)
        if fixed != derived(subnet, port.mac_address) and fixed not in port.fixed_ips:
            raise InvalidInput.because(
                f"IPv6 address {address} cannot be directly assigned to a port, as addresses on "
                f"subnet {subnet.id} follow from the MAC. In fixed_ips, give just the subnet_id"
            )
    return subnet


def _fits(subnet: Subnet, address: str) -> bool:
    parsed, (low, high) = ip_address(address), usable_span(subnet.cidr)
    return parsed.version == subnet.ip_version and low <= int(parsed) <= high


def _next(ctx: Context, choices: Sequence[Subnet]) -> FixedIp:
    for subnet in choices:
        if address := ipam.take_next(ctx.tx, subnet):
            return FixedIp(subnet.id, address)
    raise IpAddressGenerationFailure(
        f"No more IP addresses available on network {choices[0].network_id}. "
        "Delete a port, widen a subnet's allocation_pools, or add a subnet."
    )


def _take(ctx: Context, subnet: Subnet, address: str) -> None:
    if holder(ctx, subnet, address):
        raise IpAddressAlreadyAllocated(
            f"IP address {address} already allocated in subnet {subnet.id}. "
            "In fixed_ips, choose another or give just the subnet_id."
        )
    ipam.take(ctx.tx, subnet, address)


def _give_back(ctx: Context, fixed_ips: Sequence[FixedIp], subnets: dict[str, Subnet]) -> None:
    for fixed in fixed_ips:
        if not (subnet := subnets[fixed.subnet_id]).is_autoconfigured:
            ipam.give_back(ctx.tx, subnet, fixed.ip_address)
