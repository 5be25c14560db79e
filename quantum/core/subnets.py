"""Subnets."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from itertools import pairwise

from msgspec.structs import replace
from sqlalchemy import bindparam, not_, or_, select

from quantum.core import addressing, ipam, journal, pools, room, routed_subnets, teardown
from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import Boolean, Choice, Cidr, Integer, Ip, ListOf, Nullable, Object, Uuid
from quantum.core.networks import IPV6_LEAST_MTU, NETWORKS, too_small_for_ipv6
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.db import records, tables
from quantum.db.transaction import Rows
from quantum.errors import (
    BadRequest,
    DNSNameServersExhausted,
    GatewayConflictWithAllocationPools,
    GatewayIpInUse,
    HostRoutesExhausted,
    InvalidAllocationPool,
    InvalidInput,
    IpAddressAlreadyAllocated,
    NetworkSubnetPoolAffinityError,
    OutOfBoundsAllocationPool,
    OverlappingAllocationPools,
    SubnetNotFound,
)
from quantum.model import HostRoute, Pool, Subnet

MAX_NAME_SERVERS = 5
MAX_ROUTES = 20
MAX_ITEMS = 256
MAX_SUBNETS = 100
MAX_AUTOCONFIGURED = 4

_table, _networks = tables.subnets, tables.networks
_IPV6_MODE = Nullable(Choice(("dhcpv6-stateful", "dhcpv6-stateless", "slaac")))
_POOL = Object(Pool, {"start": Ip(), "end": Ip()})
HOST_ROUTE = Object(HostRoute, {"destination": Cidr(), "nexthop": Ip()})
_NETWORK_OF = select(_table.c.network_id).where(_table.c.id == bindparam("id"))


def _shared(ctx: Context, texts: Sequence[str]) -> Clause:
    shared = _table.c.network_id.in_(select(_networks.c.id).where(_networks.c.shared))
    return or_(
        *(shared if Boolean().check("shared", text) else not_(shared) for text in set(texts))
    )


class Subnets(OwnedResource[Subnet]):
    name = "subnet"
    table = _table
    not_found = SubnetNotFound
    filters = {**owned_filters(_table), "shared": _shared}  # noqa: RUF012
    fields = (
        *OWNED_FIELDS,
        Field("network_id", Uuid(), required=True, create=Who.ANYONE),
        Field("ip_version", Choice((4, 6)), required=True, create=Who.ANYONE),
        Field("cidr", Cidr(), create=Who.ANYONE),
        editable("gateway_ip", Nullable(Ip())),
        editable("allocation_pools", ListOf(_POOL, MAX_ITEMS, repeats=True)),
        editable("host_routes", Nullable(ListOf(HOST_ROUTE, MAX_ITEMS), ()), default=()),
        editable("dns_nameservers", Nullable(ListOf(Ip(), MAX_ITEMS), ()), default=()),
        editable("enable_dhcp", Boolean(), default=True),
        editable("distributed", Boolean(), default=True),
        Field("ipv6_ra_mode", _IPV6_MODE, default=None, create=Who.ANYONE),
        Field("ipv6_address_mode", _IPV6_MODE, default=None, create=Who.ANYONE),
        Field(
            "segment_id",
            Nullable(Uuid()),
            default=None,
            read=Who.COMPUTE,
            create=Who.ADMIN,
            update=Who.ADMIN,
        ),
        Field("subnetpool_id", Nullable(Uuid()), default=None, create=Who.ANYONE),
        Field("use_default_subnetpool", Boolean(), read=Who.NOBODY, create=Who.ANYONE),
        Field("prefixlen", Nullable(Integer()), read=Who.NOBODY, create=Who.ANYONE),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Subnet]:
        return records.as_subnets(ctx.tx, rows)

    def seen_by_project(self) -> Clause:
        own = _networks.c.project_id == bindparam("project")
        usable = select(_networks.c.id).where(or_(own, _networks.c.shared))
        return or_(super().seen_by_project(), _table.c.network_id.in_(usable))

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        named = [ctx.tx.scalar(_NETWORK_OF, id=id)] if id else [v["network_id"] for v in items]
        ctx.lock_networks(*named)

    def create(self, ctx: Context, values: Values) -> Subnet:
        network = NETWORKS.find(ctx, values["network_id"])
        ctx.caller.require_owner(network.project_id, "add a subnet to this network")
        values = _with_cidr(ctx, stamped(ctx, values))
        cidr = ip_network(values["cidr"])
        subnet = Subnet(**{"gateway_ip": _default_gateway(cidr), **values})
        if "allocation_pools" not in values:
            subnet = replace(subnet, allocation_pools=_default_pools(subnet))
        _check(subnet)
        if cidr.version == 6 and network.mtu < IPV6_LEAST_MTU:
            raise too_small_for_ipv6(network)
        others = records.subnets_of(ctx.tx, network.id)
        _check_room(ctx, subnet, others)
        _check_beside(subnet, others)
        subnet = routed_subnets.placed(ctx, network, subnet, others)
        journal.add(ctx, subnet)
        ipam.set_pools(ctx.tx, subnet)
        room.check(ctx.tx, network.id)
        journal.change(ctx, network, replace(network, subnet_ids=(*network.subnet_ids, subnet.id)))
        if subnet.is_autoconfigured:
            for port in routed_subnets.ports_within(ctx, subnet, others):
                if port.ip_allocation != "none" and addressing.configures_itself(port):
                    fixed_ips = (*port.fixed_ips, addressing.derived(subnet, port.mac_address))
                    journal.change(ctx, port, replace(port, fixed_ips=fixed_ips))
        return subnet

    def update(self, ctx: Context, record: Subnet, values: Values) -> Subnet:
        new = replace(record, **values)
        _check(new)
        if new.gateway_ip != record.gateway_ip:
            _check_new_gateway(ctx, record, new.gateway_ip)
        if new.allocation_pools != record.allocation_pools:
            ipam.set_pools(ctx.tx, new)
            room.check(ctx.tx, new.network_id)
        if new.segment_id != record.segment_id:
            routed_subnets.check_move(ctx, record, new)
        return journal.change(ctx, record, new)

    def delete(self, ctx: Context, record: Subnet) -> None:
        teardown.remove_subnet(ctx, record)


def _with_cidr(ctx: Context, values: Values) -> Values:
    """Settle where a new subnet's addresses come from."""
    length, by_default = values.pop("prefixlen", None), values.pop("use_default_subnetpool", False)
    cidr, pool_id = values.get("cidr"), values["subnetpool_id"]
    if cidr and (version := ip_network(cidr).version) != values["ip_version"]:
        raise InvalidInput.because(
            f"cidr '{cidr}' does not match the ip_version '{values['ip_version']}'. "
            f"Set ip_version to {version}"
        )
    faults = {
        "Give cidr or prefixlen, not both": cidr and length is not None,
        "Give subnetpool_id or use_default_subnetpool, not both": pool_id and by_default,
        "Give a cidr, a subnetpool_id or use_default_subnetpool": not (
            cidr or pool_id or by_default
        ),
        "gateway_ip needs a cidr. Give one": values.get("gateway_ip") and not cidr,
        "allocation_pools need a cidr. Give one": "allocation_pools" in values and not cidr,
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise BadRequest(f"Bad subnets request: {fault}.")
    if by_default:
        values["subnetpool_id"] = pools.default_for(ctx, values["ip_version"])
    if values["subnetpool_id"]:
        values["cidr"] = pools.allocate(ctx, values, length)
    if not cidr and (chosen := ip_network(values["cidr"])).num_addresses > 2:
        values.setdefault("gateway_ip", str(chosen[1]))  # As in Neutron, for IPv6 too.
    return values


def _check_beside(subnet: Subnet, others: Sequence[Subnet]) -> None:
    cidr = ip_network(subnet.cidr)
    for other in others:
        if other.ip_version != subnet.ip_version:
            continue
        if other.subnetpool_id != subnet.subnetpool_id:
            raise NetworkSubnetPoolAffinityError(
                f"A network's IPv{subnet.ip_version} subnets must all come from one subnet pool, "
                f"or all from none. Give the subnetpool_id that subnet {other.id} has."
            )
        if cidr.overlaps(ip_network(other.cidr)):
            raise InvalidInput.because(
                f"Requested subnet with cidr: {cidr} for network: {subnet.network_id} overlaps "
                f"with another subnet, {other.cidr}. Choose another cidr"
            )


def _check_room(ctx: Context, subnet: Subnet, others: Sequence[Subnet]) -> None:
    """Each subnet adds to the cost of every port, and a self-configured one rewrites them all."""
    if len(others) >= MAX_SUBNETS and not ctx.caller.is_admin:
        raise InvalidInput.because(
            f"network_id names a network that has {MAX_SUBNETS} subnets. Use another network"
        )
    if subnet.is_autoconfigured and sum(s.is_autoconfigured for s in others) >= MAX_AUTOCONFIGURED:
        raise InvalidInput.because(
            f"the network has {MAX_AUTOCONFIGURED} slaac or dhcpv6-stateless subnets already. "
            "Set ipv6_address_mode to dhcpv6-stateful, or use another network"
        )


def _check_new_gateway(ctx: Context, subnet: Subnet, gateway_ip: str | None) -> None:
    old = addressing.holder(ctx, subnet, subnet.gateway_ip)
    if old and old.device_owner in addressing.ROUTER_INTERFACES:
        raise GatewayIpInUse(
            f"Current gateway ip {subnet.gateway_ip} already in use by port {old.id}. "
            "Remove the subnet from its router before changing gateway_ip."
        )
    new = addressing.holder(ctx, subnet, gateway_ip)
    if new and new.device_owner == "network:dhcp" and not subnet.is_autoconfigured:
        return  # It makes way.
    if new and new.device_owner not in addressing.ROUTER_INTERFACES:
        raise IpAddressAlreadyAllocated(
            f"IP address {gateway_ip} already allocated in subnet {subnet.id}, to a port that is "
            "no router's. Choose another gateway_ip."
        )


def _default_gateway(cidr: IPv4Network | IPv6Network) -> str | None:
    """Neutron's choice: for IPv6 that is the subnet-router anycast address."""
    if cidr.version == 6:
        return str(cidr[0])
    return str(cidr[1]) if cidr.prefixlen <= 30 else None


def _default_pools(subnet: Subnet) -> tuple[Pool, ...]:
    gateway = [int(ip_address(subnet.gateway_ip))] if subnet.gateway_ip else []
    spans = ipam.without([addressing.usable_span(subnet.cidr)], gateway)
    version = subnet.ip_version
    return tuple(
        Pool(start=ipam.text_of(low, version), end=ipam.text_of(high, version))
        for low, high in spans
    )


def _check(subnet: Subnet) -> None:
    _check_versions(subnet)
    _check_cidr(subnet)
    _check_ipv6_modes(subnet)
    _check_pools(subnet)
    _check_gateway(subnet)
    if len(subnet.dns_nameservers) > MAX_NAME_SERVERS:
        raise DNSNameServersExhausted(
            f"The subnet has too many dns_nameservers. Give at most {MAX_NAME_SERVERS}."
        )
    if len(subnet.host_routes) > MAX_ROUTES:
        raise HostRoutesExhausted(
            f"The subnet has too many host_routes. Give at most {MAX_ROUTES}."
        )


def _check_versions(subnet: Subnet) -> None:
    given = {
        "gateway_ip": [subnet.gateway_ip] if subnet.gateway_ip else [],
        "dns_nameservers": subnet.dns_nameservers,
        "host_routes": [end for r in subnet.host_routes for end in (r.destination, r.nexthop)],
        "allocation_pools": [end for p in subnet.allocation_pools for end in (p.start, p.end)],
    }
    for field, texts in given.items():
        for text in texts:
            if ip_network(text).version != subnet.ip_version:
                raise InvalidInput.because(
                    f"'{text}' in {field} does not match the ip_version '{subnet.ip_version}'. "
                    f"Give an IPv{subnet.ip_version} address"
                )


def _check_cidr(subnet: Subnet) -> None:
    cidr = ip_network(subnet.cidr)
    addressing.check_unreserved("cidr", subnet.cidr)
    if not subnet.enable_dhcp:
        return
    if cidr.num_addresses < 4:
        raise InvalidInput.because(
            "Subnet has a prefix length that is incompatible with DHCP service enabled. "
            "Widen the cidr, or set enable_dhcp to false"
        )
    if cidr.is_multicast or cidr.is_loopback:
        raise InvalidInput.because(
            f"DHCP cannot serve cidr {cidr}, whose addresses are not for hosts. Choose another"
        )


def _check_ipv6_modes(subnet: Subnet) -> None:
    modes = {subnet.ipv6_ra_mode, subnet.ipv6_address_mode} - {None}
    both = "ipv6_ra_mode and ipv6_address_mode"
    if modes and subnet.ip_version == 4:
        raise InvalidInput.because(f"{both} are not valid when ip_version is 4. Leave them out")
    if modes and not subnet.enable_dhcp:
        raise InvalidInput.because(f"{both} need enable_dhcp. Leave that true")
    if len(modes) > 1:
        raise InvalidInput.because(f"{both} differ. Make them the same, or set only one")
    if subnet.is_autoconfigured and not subnet.cidr.endswith("/64"):
        raise InvalidInput.because(
            f"guests can configure themselves only on a /64, not on cidr {subnet.cidr}. "
            "Use a /64, or dhcpv6-stateful"
        )


def _check_pools(subnet: Subnet) -> None:
    first, last = addressing.usable_span(subnet.cidr)
    pools = sorted(subnet.allocation_pools, key=ipam.span_of)
    for pool in pools:
        low, high = ipam.span_of(pool)
        if low > high:
            raise InvalidAllocationPool(
                f"The allocation pool {_text(pool)} is not valid. Swap its start and end."
            )
        if low < first or high > last:
            ends = "-".join(ipam.text_of(end, subnet.ip_version) for end in (first, last))
            raise OutOfBoundsAllocationPool(
                f"The allocation pool {_text(pool)} spans beyond the subnet cidr {subnet.cidr}. "
                f"Keep allocation_pools within {ends}."
            )
    for one, other in pairwise(pools):
        if ipam.span_of(other)[0] <= ipam.span_of(one)[1]:
            raise OverlappingAllocationPools(
                f"Found overlapping allocation pools: {_text(one)} {_text(other)} for subnet "
                f"{subnet.cidr}. Join them in allocation_pools."
            )


def _check_gateway(subnet: Subnet) -> None:
    """A gateway outside the subnet is allowed, as in Neutron."""
    if subnet.gateway_ip is None:
        return
    gateway, cidr = ip_address(subnet.gateway_ip), ip_network(subnet.cidr)
    if cidr.version == 4 and gateway in (cidr[0], cidr[-1]):
        raise InvalidInput.because(
            f"Gateway is not valid on subnet: gateway_ip {gateway} is the network or broadcast "
            "address. Choose a host address"
        )
    for pool in subnet.allocation_pools:
        low, high = ipam.span_of(pool)
        if low <= int(gateway) <= high:
            raise GatewayConflictWithAllocationPools(
                f"Gateway ip {gateway} conflicts with allocation pool {_text(pool)}. "
                "Change gateway_ip, or leave it out of allocation_pools."
            )


def _text(pool: Pool) -> str:
    return f"{pool.start}-{pool.end}"


SUBNETS = Subnets()
