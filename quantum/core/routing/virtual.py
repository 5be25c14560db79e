"""Virtual addresses: those of a port that is not bound, which other ports list as allowed pairs.

Whichever guest holds one just now sends its replies to its own host's gateway. With a distributed
router, only the floating IP's host would translate them.
"""

from collections.abc import Iterable
from ipaddress import ip_network

from sqlalchemy import bindparam, delete, insert, select

from quantum.core.context import Context
from quantum.core.routing import translations
from quantum.db.tables import addresses, subnets
from quantum.db.tables.security import virtual_addresses
from quantum.model import Port

_INSERT = insert(virtual_addresses)
_DELETE = delete(virtual_addresses).where(
    *(column == bindparam(column.name) for column in virtual_addresses.c)
)
_OWNER = (
    select(addresses.c.port_id)
    .join_from(addresses, subnets)
    .where(
        addresses.c.ip_address == bindparam("ip_address"),
        subnets.c.network_id == bindparam("network_id"),
    )
)


def follow(
    ctx: Context, edits: Iterable[tuple[Port | None, Port | None]], moved: Iterable[Port]
) -> None:
    """Decide again for the floating IPs of the addresses that these ports may hold."""
    before: set[tuple[str, str, str]] = set()
    after: set[tuple[str, str, str]] = set()
    for old, new in edits:
        before |= _held(old)
        after |= _held(new)
    for statement, keys in ((_DELETE, before - after), (_INSERT, after - before)):
        names = virtual_addresses.c.keys()
        ctx.tx.run_many(statement, [dict(zip(names, key, strict=True)) for key in keys])
    concerned = {key[:2] for key in (before ^ after).union(*map(_held, moved))}
    owners = {ctx.tx.scalar(_OWNER, network_id=id, ip_address=address) for id, address in concerned}
    translations.review_ports(ctx, owners - {None})


def _held(port: Port | None) -> set[tuple[str, str, str]]:
    if port is None:
        return set()
    prefixes = (ip_network(pair.ip_address, strict=False) for pair in port.allowed_address_pairs)
    singles = (str(prefix.network_address) for prefix in prefixes if prefix.num_addresses == 1)
    return {(port.network_id, address, port.id) for address in singles}
