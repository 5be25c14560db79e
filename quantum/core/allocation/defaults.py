"""What a project's first network is made from. It is stored, so every server sees a change."""

from ipaddress import IPv4Network, ip_network
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import delete, insert, select

from quantum.core import addressing
from quantum.core.access import ADMINS, Who
from quantum.core.context import Context
from quantum.core.fields import Field, Shape
from quantum.core.kinds import Cidr, Nullable, Text, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.pools import SUBNETPOOLS
from quantum.db import records
from quantum.db.tables import networks
from quantum.db.tables.allocation import allocation_defaults
from quantum.errors import InvalidInput
from quantum.plugin import Plugin

_LONGEST_PREFIX = 29  # A /30 is full once it has a gateway and a DHCP server.

_READ = select(allocation_defaults)
_CLEAR = delete(allocation_defaults)
_INSERT = insert(allocation_defaults)
_DEFAULT_EXTERNAL = select(networks.c.id).where(networks.c.is_default)


class Defaults(Struct, frozen=True, kw_only=True):
    network_name: str = "private_network"
    subnet_name: str = "private_subnet"
    router_name: str = "private_router"
    cidr: str | None = "10.0.0.0/24"
    external_network_id: str | None = None
    ipv4_subnetpool_id: str | None = None
    ipv6_subnetpool_id: str | None = None

    @property
    def pool_ids(self) -> dict[int, str]:
        """By IP version."""
        named = {4: self.ipv4_subnetpool_id, 6: self.ipv6_subnetpool_id}
        return {version: id for version, id in named.items() if id}


class _Shape(Shape[Defaults]):
    name = "auto_allocation_defaults"
    fields = (
        Field("network_name", Text(empty=False), update=Who.ADMIN),
        Field("subnet_name", Text(empty=False), update=Who.ADMIN),
        Field("router_name", Text(empty=False), update=Who.ADMIN),
        Field("cidr", Nullable(Cidr()), update=Who.ADMIN),
        Field("external_network_id", Nullable(Uuid()), update=Who.ADMIN),
        Field("ipv4_subnetpool_id", Nullable(Uuid()), update=Who.ADMIN),
        Field("ipv6_subnetpool_id", Nullable(Uuid()), update=Who.ADMIN),
    )


DEFAULTS = _Shape()


def read(ctx: Context) -> Defaults:
    return next(iter(records.convert(ctx.tx.all(_READ), Defaults)), Defaults())


def show(ctx: Context) -> Defaults:
    ctx.caller.require(ADMINS, "read the auto-allocation defaults")
    return read(ctx)


def change(ctx: Context, body: Any) -> Defaults:
    """Only what differs is checked, so one value that has gone stale blocks no other change."""
    ctx.caller.require(ADMINS, "change the auto-allocation defaults")
    values = DEFAULTS.check_changes(body)
    ctx.tx.lock("allocation defaults")
    old = read(ctx)
    new = replace(old, **values)
    _check(ctx, new, {key for key, value in values.items() if value != getattr(old, key)})
    ctx.tx.run(_CLEAR)
    ctx.tx.run(_INSERT, id=1, **asdict(new))
    return new


def external_network_id(ctx: Context, defaults: Defaults) -> str | None:
    found: str | None = defaults.external_network_id or ctx.tx.scalar(_DEFAULT_EXTERNAL)
    return found


def _check(ctx: Context, new: Defaults, changed: set[str]) -> None:
    name, plugin = next(iter(ctx.setup.plugins.items()))
    # To call it instead could make the pool, and so fix its range, before any project needs it.
    has_own_range = type(plugin).subnet_pool is not Plugin.subnet_pool
    for key in ("cidr", "ipv4_subnetpool_id") if has_own_range else ():
        if key in changed and getattr(new, key):
            raise InvalidInput.because(
                f"the plugin '{name}' cuts IPv4 subnets from its own range, so {key} would not be "
                f"used. Set the range in [{name}]"
            )
    if "cidr" in changed and new.cidr:
        _check_cidr(new.cidr)
    for version, id in new.pool_ids.items():
        if f"ipv{version}_subnetpool_id" in changed:
            _check_pool(ctx, version, id)
    named = new.external_network_id
    if "external_network_id" in changed and named and not NETWORKS.find_row(ctx, named).external:
        raise InvalidInput.because(
            f"external_network_id {named} is not an external network. Name one with router:external"
        )
    uses_cidr = not (new.ipv4_subnetpool_id or has_own_range)
    if uses_cidr and new.cidr and changed & {"cidr", "external_network_id", "ipv4_subnetpool_id"}:
        for subnet in records.subnets_of(ctx.tx, external_network_id(ctx, new) or ""):
            if subnet.ip_version == 4 and ip_network(subnet.cidr).overlaps(ip_network(new.cidr)):
                raise InvalidInput.because(
                    f"cidr {new.cidr} overlaps {subnet.cidr} of the external network. "
                    "Choose another cidr"
                )


def _check_cidr(text: str) -> None:
    cidr = ip_network(text)
    if not isinstance(cidr, IPv4Network):
        raise InvalidInput.because(
            "cidr must be IPv4. IPv6 is not translated, so each project needs a prefix of its own. "
            "Set ipv6_subnetpool_id"
        )
    addressing.check_unreserved("cidr", text)
    if cidr.is_multicast or cidr.is_loopback or cidr.is_reserved:
        raise InvalidInput.because(f"the addresses of cidr {cidr} are not for hosts. Use another")
    if cidr.prefixlen > _LONGEST_PREFIX:
        raise InvalidInput.because(
            f"cidr {cidr} has no room for a gateway, DHCP and a guest. "
            f"Give a /{_LONGEST_PREFIX} or wider"
        )


def _check_pool(ctx: Context, version: int, id: str) -> None:
    pool = SUBNETPOOLS.find(ctx, id)
    if pool.ip_version != version:
        raise InvalidInput.because(
            f"ipv{version}_subnetpool_id names an IPv{pool.ip_version} pool. "
            f"Give it as ipv{pool.ip_version}_subnetpool_id"
        )
    longest = _LONGEST_PREFIX if version == 4 else _LONGEST_PREFIX + 96
    if pool.default_prefixlen > longest:
        raise InvalidInput.because(
            f"a /{pool.default_prefixlen} of pool {id} has no room for a gateway, DHCP and a "
            f"guest. Set the pool's default_prefixlen to {longest} or less"
        )
