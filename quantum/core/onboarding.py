"""Brings a network's subnets into a subnet pool, which grows to hold them."""

from typing import Any

from msgspec.structs import replace

from quantum.core import journal, pools, prefixes
from quantum.core.access import WRITERS
from quantum.core.context import Context
from quantum.core.kinds import Object, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.pools import SUBNETPOOLS
from quantum.db import records
from quantum.errors import IllegalSubnetPoolUpdate

NAMING = Object(lambda network_id: network_id, {"network_id": Uuid()})


def onboard(ctx: Context, pool_id: str, body: Any) -> list[dict[str, str]]:
    """All of those with the pool's IP version move, from any other pool that the caller owns.

    Returns those moved.
    """
    ctx.caller.require(WRITERS, "change subnet pools")
    network_id = NAMING.check("the request", body)
    ctx.lock_networks(network_id)
    subnets = records.subnets_of(ctx.tx, network_id)
    prefixes.lock(ctx.tx, pool_id, *filter(None, (each.subnetpool_id for each in subnets)))
    pool = SUBNETPOOLS.find(ctx, pool_id)
    SUBNETPOOLS.authorize(ctx, pool)
    NETWORKS.authorize(ctx, NETWORKS.find(ctx, network_id))
    moving = [s for s in subnets if s.ip_version == pool.ip_version and s.subnetpool_id != pool.id]
    wider = (*pool.prefixes, *(subnet.cidr for subnet in moving))
    if len(SUBNETPOOLS.update(ctx, pool, {"prefixes": wider}).prefixes) > pools.MAX_PREFIXES:
        raise IllegalSubnetPoolUpdate(
            f"Illegal subnetpool update: pool {pool.id} would have over {pools.MAX_PREFIXES} "
            "prefixes. First give it a wider one that holds the subnets."
        )
    for subnet in moving:
        ctx.caller.require_owner(subnet.project_id, f"move subnet {subnet.id}")
        if subnet.subnetpool_id:  # That pool would give the prefix out again, while it is in use.
            action = f"take subnet {subnet.id} out of pool {subnet.subnetpool_id}"
            ctx.caller.require_owner(pools.owner_of(ctx, subnet.subnetpool_id), action)
        pools.check_quota(ctx, pool, subnet.project_id, int(subnet.cidr.partition("/")[2]))
        if not prefixes.take(ctx.tx, pool.id, subnet.cidr):
            raise IllegalSubnetPoolUpdate(
                f"Illegal subnetpool update: {subnet.cidr} overlaps a subnet that pool {pool.id} "
                "has given out. Use another pool."
            )
        if subnet.subnetpool_id:
            prefixes.give_back(ctx.tx, subnet.subnetpool_id, subnet.cidr)
        journal.change(ctx, subnet, replace(subnet, subnetpool_id=pool.id))
    return [{"id": subnet.id, "cidr": subnet.cidr} for subnet in moving]
