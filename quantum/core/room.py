"""Promises addresses to ports that wait for a host, and keeps anything else from taking them.

A network counts its waiting ports, and a subnet its free addresses. The rule is that the network
always has room for as many ports as are waiting. The caller holds the network's lock.
"""

from collections import Counter, defaultdict

from sqlalchemy import bindparam, select, update

from quantum.db.tables import networks, subnets
from quantum.db.transaction import Tx
from quantum.errors import IpAddressGenerationFailure
from quantum.model import Port, Subnet

PLENTY = 2**53
"""Pools as large as this never run out, so they are not counted down."""

WAITING = select(networks.c.waiting).where(networks.c.id == bindparam("network"))
_FREE = select(*subnets.c["id", "segment_id", "ip_version", "free"]).where(
    subnets.c.network_id == bindparam("network")
)
_ADD_WAITING = (
    update(networks)
    .where(networks.c.id == bindparam("network"))
    .values(waiting=networks.c.waiting + bindparam("by"))
    .returning(networks.c.waiting)
)


def is_waiting(port: Port) -> bool:
    return port.ip_allocation == "deferred" and not port.fixed_ips


def waiting(tx: Tx, network_id: str) -> int:
    return int(tx.scalar(WAITING, network=network_id))


def by_segment(tx: Tx, network_id: str, less_one_of: str = "") -> dict[str | None, int]:
    """How many more ports each segment's subnets can take. Under None are those that span all.

    A port needs an address of each IP version, so the scarcer one decides.
    """
    free: defaultdict[str | None, Counter[int]] = defaultdict(Counter)
    for row in tx.all(_FREE, network=network_id):
        versions = free[row.segment_id]
        if row.free is not None:
            versions[row.ip_version] += row.free - (row.id == less_one_of)
    return {id: min([PLENTY, *versions.values()]) for id, versions in free.items()}


def total(tx: Tx, network_id: str) -> int:
    return sum(by_segment(tx, network_id).values())


def can_spare(tx: Tx, subnet: Subnet, promised: int) -> bool:
    """Whether one of the subnet's free addresses can go to a port that is not waiting."""
    return not promised or sum(by_segment(tx, subnet.network_id, subnet.id).values()) >= promised


def promise(tx: Tx, network_id: str) -> None:
    if tx.scalar(_ADD_WAITING, network=network_id, by=1) > total(tx, network_id):
        withdraw(tx, network_id)
        raise full(tx, network_id)


def withdraw(tx: Tx, network_id: str) -> None:
    tx.run(_ADD_WAITING, network=network_id, by=-1)


def check(tx: Tx, network_id: str) -> None:
    """Refuse the change to a subnet that has just been made, if it breaks a promise."""
    promised = waiting(tx, network_id)
    if promised and (left := total(tx, network_id)) < promised:
        raise IpAddressGenerationFailure(
            f"That would leave network {network_id} with room for {left} port(s), and {promised} "
            "with a deferred ip_allocation are waiting. Give larger allocation_pools, or delete "
            "some of those ports."
        )


def full(tx: Tx, network_id: str) -> IpAddressGenerationFailure:
    promised = waiting(tx, network_id)
    kept = f" Room is kept for {promised} port(s) with a deferred ip_allocation."
    return IpAddressGenerationFailure(
        f"No more IP addresses available on network {network_id}.{kept if promised else ''} "
        "Delete a port, widen a subnet's allocation_pools, or add a subnet."
    )
