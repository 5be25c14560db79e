"""Subnet pools, and how a new subnet gets its CIDR from one."""

from collections.abc import Sequence
from ipaddress import collapse_addresses, ip_network
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, insert, or_, select, update

from quantum.core import addressing, listing, prefixes
from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values, constant
from quantum.core.kinds import Boolean, Choice, Cidr, Integer, ListOf, Nullable, Uuid
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.db import records, tables
from quantum.db.transaction import Rows
from quantum.errors import (
    BadRequest,
    EmptySubnetPoolPrefixList,
    IllegalSubnetPoolPrefixBounds,
    IllegalSubnetPoolPrefixUpdate,
    InvalidInput,
    MaxPrefixSubnetAllocationError,
    MinPrefixSubnetAllocationError,
    PrefixVersionMismatch,
    SubnetAllocationError,
    SubnetPoolDeleteError,
    SubnetPoolNotFound,
    SubnetPoolQuotaExceeded,
)
from quantum.model.resources import Owned

MAX_PREFIXES = 256
_BITS = {4: 32, 6: 128}
_USUAL_MIN_PREFIXLEN = {4: 8, 6: 64}
_QUOTA_UNIT = {4: 1, 6: 2**64}

_table, _subnets = tables.pools.subnetpools, tables.subnets
_INSERT = insert(_table)
_UPDATE = update(_table).where(_table.c.id == bindparam("key"))
_DELETE = delete(_table).where(_table.c.id == bindparam("key"))
_DEFAULT = select(_table).where(_table.c.is_default, _table.c.ip_version == bindparam("version"))
_OWNER = select(_table.c.project_id).where(_table.c.id == bindparam("id"))
_TAKEN = select(_subnets.c.cidr).where(_subnets.c.subnetpool_id == bindparam("id"))
_TAKEN_BY = _TAKEN.where(_subnets.c.project_id == bindparam("project_id"))
_ANY_TAKEN = _TAKEN.limit(1)


class SubnetPool(Owned, frozen=True, kw_only=True):
    ip_version: int
    prefixes: tuple[str, ...]
    min_prefixlen: int
    default_prefixlen: int
    max_prefixlen: int
    default_quota: int | None = None
    """For each project: IPv4 addresses, or IPv6 /64s. As in Neutron, 0 is no limit."""
    shared: bool = False
    is_default: bool = False


def _length(name: str) -> Field:
    """Neutron shows these numbers as text."""

    def where(ctx: Context, texts: Sequence[str]) -> Clause:
        return listing.matching(_table.c[name], field, texts)

    field = editable(
        name, Integer(), get=lambda pool: str(getattr(pool, name)), shows=str, where=where
    )
    return field


class SubnetPools(OwnedResource[SubnetPool]):
    name = "subnetpool"
    table = _table
    not_found = SubnetPoolNotFound
    filters = owned_filters(_table)
    fields = (
        *OWNED_FIELDS,
        editable("prefixes", ListOf(Cidr(), MAX_PREFIXES, repeats=True), required=True),
        Field("ip_version", Choice((4, 6))),
        _length("min_prefixlen"),
        _length("default_prefixlen"),
        _length("max_prefixlen"),
        editable("default_quota", Nullable(Integer(0, 2**63 - 1))),
        Field("shared", Boolean(), default=False, create=Who.ADMIN),
        Field("is_default", Boolean(), default=False, create=Who.ADMIN, update=Who.ADMIN),
        constant("address_scope_id", Nullable(Uuid()), None),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[SubnetPool]:
        return records.convert(rows, SubnetPool)

    def seen_by_project(self) -> Clause:
        return or_(super().seen_by_project(), _table.c.shared)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if sum(len(values.get("prefixes", ())) for values in items) > 4 * MAX_PREFIXES:
            raise InvalidInput.because(
                f"the pools have over {4 * MAX_PREFIXES} prefixes in all. Use several requests"
            )
        if id:
            prefixes.lock(ctx.tx, id)

    def create(self, ctx: Context, values: Values) -> SubnetPool:
        merged = _merged(values["prefixes"])
        version = ip_network(merged[0]).version
        least = values.get("min_prefixlen", _USUAL_MIN_PREFIXLEN[version])
        usual = {
            "min_prefixlen": least,
            "default_prefixlen": least,
            "max_prefixlen": _BITS[version],
        }
        pool = SubnetPool(**stamped(ctx, usual | values | {"prefixes": merged}), ip_version=version)
        _check(ctx, pool)
        ctx.tx.run(_INSERT, **asdict(pool))
        ctx.tally.add(pool.project_id, self.name, 1)
        prefixes.reset(ctx.tx, pool.id, pool.prefixes)
        return pool

    def update(self, ctx: Context, record: SubnetPool, values: Values) -> SubnetPool:
        pool = replace(record, **values)
        pool = replace(pool, prefixes=_merged(pool.prefixes))
        if pool == record:
            return record
        if _merged([*pool.prefixes, *record.prefixes]) != pool.prefixes:
            raise IllegalSubnetPoolPrefixUpdate(
                "Illegal update to prefixes: a pool can only grow. Keep those that it has."
            )
        _check(ctx, pool)
        pool = replace(pool, revision_number=pool.revision_number + 1, updated_at=ctx.tx.now)
        ctx.tx.run(_UPDATE, key=pool.id, **asdict(pool))
        if pool.prefixes != record.prefixes:
            prefixes.reset(ctx.tx, pool.id, pool.prefixes)
        return pool

    def delete(self, ctx: Context, record: SubnetPool) -> None:
        if cidr := ctx.tx.scalar(_ANY_TAKEN, id=record.id):
            raise SubnetPoolDeleteError(
                f"Unable to delete subnet pool {record.id}, which has given out {cidr}. "
                "Delete its subnets first."
            )
        ctx.tx.run(_DELETE, key=record.id)
        ctx.tally.add(record.project_id, self.name, -1)


SUBNETPOOLS = SubnetPools()


def default_for(ctx: Context, ip_version: int) -> str:
    """The default pool's id, if the caller may use it."""
    row = ctx.tx.first(_DEFAULT, version=ip_version)
    if row and (row.shared or ctx.caller.owns(row.project_id)):
        return str(row.id)
    raise BadRequest(
        f"Bad subnets request: No default subnetpool found for IPv{ip_version}. "
        "Give a cidr, or have an admin make a pool that is shared and is_default."
    )


def allocate(ctx: Context, values: Values, length: int | None) -> str:
    """The CIDR of the subnet with these values: the one that they name, or any of that length."""
    prefixes.lock(ctx.tx, values["subnetpool_id"])
    pool, cidr = SUBNETPOOLS.find(ctx, values["subnetpool_id"]), values.get("cidr")
    if values["ip_version"] != pool.ip_version:
        raise BadRequest(
            f"Bad subnets request: Cannot allocate IPv{values['ip_version']} subnet from "
            f"IPv{pool.ip_version} subnet pool. Change ip_version, or name another pool."
        )
    if cidr:
        length = ip_network(cidr).prefixlen
    elif length is None:
        length = pool.default_prefixlen
    if not pool.min_prefixlen <= length <= pool.max_prefixlen:
        short = length < pool.min_prefixlen
        raise (MinPrefixSubnetAllocationError if short else MaxPrefixSubnetAllocationError)(
            f"Unable to allocate subnet with prefix length {length}. "
            f"Ask for one from {pool.min_prefixlen} to {pool.max_prefixlen}."
        )
    check_quota(ctx, pool, values["project_id"], length)
    if cidr:
        found = prefixes.take(ctx.tx, pool.id, cidr)
    else:
        found = prefixes.take_any(ctx.tx, pool.id, pool.ip_version, length)
    if found is None:
        raise SubnetAllocationError(
            f"Failed to allocate subnet: pool {pool.id} has no free {cidr or f'/{length}'}. "
            "Ask for another or a smaller one, or add prefixes to the pool."
        )
    return found


def owner_of(ctx: Context, pool_id: str) -> str:
    """Whether or not the caller may see the pool."""
    return str(ctx.tx.scalar(_OWNER, id=pool_id))


def check_quota(ctx: Context, pool: SubnetPool, project_id: str, length: int) -> None:
    if not pool.default_quota:
        return
    held = ctx.tx.all(_TAKEN_BY, id=pool.id, project_id=project_id)
    wanted = 2 ** (_BITS[pool.ip_version] - length)
    wanted += sum(ip_network(row.cidr).num_addresses for row in held)
    if wanted > pool.default_quota * _QUOTA_UNIT[pool.ip_version]:
        unit = "addresses" if pool.ip_version == 4 else "/64s"
        raise SubnetPoolQuotaExceeded(
            f"Per-project subnet pool prefix quota exceeded: a project may have "
            f"{pool.default_quota} {unit} of pool {pool.id}. Ask for less, or delete a subnet."
        )


def _merged(cidrs: Sequence[str]) -> tuple[str, ...]:
    blocks: list[Any] = [ip_network(cidr) for cidr in cidrs]
    if not blocks:
        raise EmptySubnetPoolPrefixList("Empty subnet pool prefix list. Give prefixes a CIDR.")
    if len({block.version for block in blocks}) > 1:
        raise PrefixVersionMismatch(
            "Cannot mix IPv4 and IPv6 prefixes in a subnet pool. Make a pool for each."
        )
    for cidr in cidrs:
        addressing.check_unreserved("prefixes", cidr)
    return tuple(map(str, collapse_addresses(blocks)))


def _check(ctx: Context, pool: SubnetPool) -> None:
    lengths = [pool.min_prefixlen, pool.default_prefixlen, pool.max_prefixlen]
    if lengths != sorted(lengths) or pool.max_prefixlen > _BITS[pool.ip_version]:
        raise IllegalSubnetPoolPrefixBounds(
            "Illegal prefix bounds: min_prefixlen, default_prefixlen and max_prefixlen are "
            f"{', '.join(map(str, lengths))}. Put them in that order, "
            f"and none over {_BITS[pool.ip_version]}."
        )
    if pool.is_default:
        ctx.tx.lock("default subnetpool")
        other = ctx.tx.first(_DEFAULT, version=pool.ip_version)
        if other and other.id != pool.id:
            raise InvalidInput.because(
                f"pool {other.id} is the default for IPv{pool.ip_version} already. "
                "Clear its is_default first"
            )
