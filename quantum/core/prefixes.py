"""Hands out a subnet pool's prefixes, at a cost that does not depend on how many are out.

What is free is stored as the fewest CIDR blocks. A request splits the smallest block that holds it,
and a block that comes back joins its other half if that is free. The caller holds the pool's lock.
"""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network, summarize_address_range

from sqlalchemy import bindparam, delete, insert, select

from quantum.db.tables import subnets
from quantum.db.tables.pools import free_prefixes
from quantum.db.transaction import Tx

Block = IPv4Network | IPv6Network

_c = free_prefixes.c
_OF_POOL = _c.subnetpool_id == bindparam("pool")
_SMALLEST = (
    select(_c.cidr)
    .where(_OF_POOL, _c.spare_bits >= bindparam("bits"))
    .order_by(_c.spare_bits, _c.low)
    .limit(1)
)
_AMONG = select(_c.cidr).where(_OF_POOL, _c.cidr.in_(bindparam("ids")))
_INSERT = insert(free_prefixes)
_DELETE_ALL = delete(free_prefixes).where(_OF_POOL)
_DELETE = _DELETE_ALL.where(_c.cidr == bindparam("key"))
_TAKEN = select(subnets.c.cidr).where(subnets.c.subnetpool_id == bindparam("pool"))


def lock(tx: Tx, *pool_ids: str) -> None:
    tx.lock(*(f"subnetpool:{id}" for id in pool_ids))


def reset(tx: Tx, pool_id: str, cidrs: Iterable[str]) -> None:
    """Work out what is free in a new pool, or in one whose prefixes have changed."""
    taken = [ip_network(row.cidr) for row in tx.all(_TAKEN, pool=pool_id)]
    tx.run(_DELETE_ALL, pool=pool_id)
    for whole in map(ip_network, cidrs):
        _add(tx, pool_id, _without(whole, [each for each in taken if each.overlaps(whole)]))


def take_any(tx: Tx, pool_id: str, ip_version: int, length: int) -> str | None:
    found = tx.scalar(_SMALLEST, pool=pool_id, bits=(32 if ip_version == 4 else 128) - length)
    if found is None:
        return None
    block = ip_network(found)
    wanted = ip_network((block.network_address, length))
    _split(tx, pool_id, block, wanted)
    return str(wanted)


def take(tx: Tx, pool_id: str, cidr: str) -> str | None:
    """None unless all of it is free."""
    wanted = ip_network(cidr)
    around = (str(wanted.supernet(steps)) for steps in range(wanted.prefixlen + 1))
    for row in tx.all_among(_AMONG, around, pool=pool_id):
        _split(tx, pool_id, ip_network(row.cidr), wanted)
        return cidr
    return None


def give_back(tx: Tx, pool_id: str, cidr: str) -> None:
    lock(tx, pool_id)
    block = ip_network(cidr)
    while block.prefixlen:
        (other,) = _without(block.supernet(), [block])
        if not tx.run(_DELETE, pool=pool_id, key=str(other)).rowcount:
            break
        block = block.supernet()
    _add(tx, pool_id, [block])


def _split(tx: Tx, pool_id: str, block: Block, wanted: Block) -> None:
    tx.run(_DELETE, pool=pool_id, key=str(block))
    _add(tx, pool_id, _without(block, [wanted]))


def _without(whole: Block, parts: Iterable[Block]) -> Iterator[Block]:
    address, low = type(whole.network_address), int(whole.network_address)
    cuts = sorted((int(part.network_address), int(part.broadcast_address)) for part in parts)
    for first, last in [*cuts, (int(whole.broadcast_address) + 1, 0)]:
        if low < first:
            yield from summarize_address_range(address(low), address(first - 1))
        low = last + 1


def _add(tx: Tx, pool_id: str, blocks: Iterable[Block]) -> None:
    rows = [
        {
            "subnetpool_id": pool_id,
            "cidr": str(block),
            "spare_bits": block.max_prefixlen - block.prefixlen,
            "low": block.network_address.packed,
        }
        for block in blocks
    ]
    tx.run_many(_INSERT, rows)
