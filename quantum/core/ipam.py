"""Hands out a subnet's addresses, at a cost that does not depend on its size or how full it is.

The free parts of the pools are stored as ranges, and the next address comes from the range with
the lowest `turn`. That is 0 for most. A freed address joins the back of the queue as a range of
its own, so it rests while others are free: neighbours' ARP caches and old connections may still
point at it. After `REST` later frees it merges back, which keeps a /64's rows bounded.

Nothing is given out that `quantum.core.room` has promised. The caller holds the network's lock.
"""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address

from sqlalchemy import bindparam, delete, func, insert, select, update

from quantum.core import room
from quantum.db.tables import addresses, free_ranges, subnets
from quantum.db.transaction import AnyRow, Tx
from quantum.model import Pool, Subnet

REST = 1024
_ANYCAST = 128  # RFC 2526 reserves this many at the top of an IPv6 subnet.

Span = tuple[int, int]

_c = free_ranges.c
_OF_SUBNET = _c.subnet_id == bindparam("subnet")
_THIS = (_OF_SUBNET, _c.low == bindparam("key"))
_ONE = select(free_ranges, room.WAITING.scalar_subquery().label("promised")).limit(1)
_NEXT = _ONE.where(_OF_SUBNET).order_by(_c.turn, _c.low)
_AT_OR_BELOW = _ONE.where(_OF_SUBNET, _c.low <= bindparam("key")).order_by(_c.low.desc())
_LAST_TURN = select(func.max(_c.turn)).where(_OF_SUBNET)
_RESTING = select(free_ranges).where(_OF_SUBNET, _c.turn.between(1, bindparam("turn")))
_INSERT = insert(free_ranges)
_UPDATE = update(free_ranges).where(*_THIS)
_DELETE = delete(free_ranges).where(*_THIS)
_DELETE_ALL = delete(free_ranges).where(_OF_SUBNET)
_SET_FREE = update(subnets).where(subnets.c.id == bindparam("subnet"))
_ADD_FREE = _SET_FREE.values(free=subnets.c.free + bindparam("by"))
_ALLOCATED = select(addresses.c.ip_address).where(addresses.c.subnet_id == bindparam("subnet"))


def set_pools(tx: Tx, subnet: Subnet) -> None:
    """Work out what is free in a new subnet, or in one whose pools have changed."""
    taken = {int(ip_address(row.ip_address)) for row in tx.all(_ALLOCATED, subnet=subnet.id)}
    resting = {_span(row)[0]: row.turn for row in tx.all(_RESTING, subnet=subnet.id, turn=2**62)}
    pools = [span_of(pool) for pool in subnet.allocation_pools]
    rows = [_row(subnet, span, 0) for span in without(pools, taken | set(resting))]
    rows += [_row(subnet, (n, n), turn) for n, turn in resting.items() if _within(pools, n)]
    tx.run(_DELETE_ALL, subnet=subnet.id)
    tx.run_many(_INSERT, rows)
    free = size(subnet) - sum(_within(pools, number) for number in taken)
    if not subnet.is_autoconfigured:
        tx.run(_SET_FREE, subnet=subnet.id, free=free if _is_counted(subnet) else room.PLENTY)


def take_next(tx: Tx, subnet: Subnet) -> str | None:
    """None if the pools are full."""
    return next(iter(take_run(tx, subnet, 1)), None)


def take_run(tx: Tx, subnet: Subnet, most: int) -> list[str]:
    """The next address, and up to `most` with it that cost no more to take."""
    row = tx.first(_NEXT, subnet=subnet.id, network=subnet.network_id)
    if row is None or not room.can_spare(tx, subnet, row.promised):
        return []
    low, high = _span(row)
    numbers = range(low, min(low + (1 if row.promised else most), high + 1))
    _cut(tx, subnet, row, *numbers)
    return [text_of(number, subnet.ip_version) for number in numbers]


def take_last(tx: Tx, subnet: Subnet) -> str | None:
    row = tx.first(_AT_OR_BELOW, subnet=subnet.id, network=subnet.network_id, key=_key(2**128 - 1))
    if row is None or not room.can_spare(tx, subnet, row.promised):
        return None
    low, number = _span(row)
    if subnet.ip_version == 6 and number - low > _ANYCAST:
        number -= _ANYCAST
    _cut(tx, subnet, row, number)
    return text_of(number, subnet.ip_version)


def take(tx: Tx, subnet: Subnet, address: str) -> None:
    """Take a chosen address out of the pools, if it is free in one."""
    number = int(ip_address(address))
    if row := _holding(tx, subnet, number):
        if not room.can_spare(tx, subnet, row.promised):
            raise room.full(tx, subnet.network_id)
        _cut(tx, subnet, row, number)


def give_back(tx: Tx, subnet: Subnet, address: str) -> None:
    number = int(ip_address(address))
    if not in_pools(subnet, number):
        return
    _count(tx, subnet, 1)
    turn = (tx.scalar(_LAST_TURN, subnet=subnet.id) or 0) + 1
    tx.run(_INSERT, **_row(subnet, (number, number), turn))
    if turn > REST:
        for row in tx.all(_RESTING, subnet=subnet.id, turn=turn - REST):
            _merge(tx, subnet, _span(row)[0])


def size(subnet: Subnet) -> int:
    """How many addresses its pools hold."""
    return sum(high - low + 1 for low, high in map(span_of, subnet.allocation_pools))


def in_pools(subnet: Subnet, number: int) -> bool:
    return _within(map(span_of, subnet.allocation_pools), number)


def span_of(pool: Pool) -> Span:
    return int(ip_address(pool.start)), int(ip_address(pool.end))


def text_of(number: int, ip_version: int) -> str:
    return str(IPv4Address(number) if ip_version == 4 else IPv6Address(number))


def without(spans: Iterable[Span], numbers: Iterable[int]) -> Iterator[Span]:
    """What is left of the spans once the numbers are cut out."""
    cuts = sorted(numbers)
    for low, high in spans:
        for cut in cuts:
            if low <= cut <= high:
                if low < cut:
                    yield low, cut - 1
                low = cut + 1
        if low <= high:
            yield low, high


def _is_counted(subnet: Subnet) -> bool:
    return subnet.ip_version == 4 or size(subnet) < room.PLENTY


def _count(tx: Tx, subnet: Subnet, freed: int) -> None:
    if _is_counted(subnet):
        tx.run(_ADD_FREE, subnet=subnet.id, by=freed)


def _cut(tx: Tx, subnet: Subnet, row: AnyRow, *numbers: int) -> None:
    _count(tx, subnet, -len(numbers))
    left = list(without([_span(row)], numbers))
    if not left:
        tx.run(_DELETE, subnet=subnet.id, key=row.low)
        return
    low, high = left[0]
    tx.run(_UPDATE, subnet=subnet.id, key=row.low, low=_key(low), high=_key(high))
    tx.run_many(_INSERT, [_row(subnet, span, 0) for span in left[1:]])


def _merge(tx: Tx, subnet: Subnet, number: int) -> None:
    """End an address's rest, joining it to the rested ranges on either side."""
    low = high = number
    tx.run(_DELETE, subnet=subnet.id, key=_key(number))
    for beside in (number - 1, number + 1):
        row = _holding(tx, subnet, beside)
        if row and row.turn == 0:
            low, high = min(low, _span(row)[0]), max(high, _span(row)[1])
            tx.run(_DELETE, subnet=subnet.id, key=row.low)
    tx.run(_INSERT, **_row(subnet, (low, high), 0))


def _holding(tx: Tx, subnet: Subnet, number: int) -> AnyRow | None:
    if not 0 <= number < 2**128:
        return None
    row = tx.first(_AT_OR_BELOW, subnet=subnet.id, network=subnet.network_id, key=_key(number))
    return row if row and number <= _span(row)[1] else None


def _within(spans: Iterable[Span], number: int) -> bool:
    return any(low <= number <= high for low, high in spans)


def _key(number: int) -> bytes:
    return number.to_bytes(16)


def _span(row: AnyRow) -> Span:
    return int.from_bytes(row.low), int.from_bytes(row.high)


def _row(subnet: Subnet, span: Span, turn: int) -> dict[str, object]:
    return {"subnet_id": subnet.id, "low": _key(span[0]), "high": _key(span[1]), "turn": turn}
