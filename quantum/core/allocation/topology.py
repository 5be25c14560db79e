"""Builds a project's network, subnets and router exactly once, and takes them away again.

All of a build is one transaction under the project's lock. So a caller that waited finds all of it,
and one that follows a failure, or a server's death, finds none of it.
"""

from collections.abc import Sequence
from typing import NoReturn

from sqlalchemy import bindparam, delete, insert, select

from quantum.core import crud, followers, prefixes, quotas, room
from quantum.core.access import SERVER
from quantum.core.allocation import defaults
from quantum.core.allocation.defaults import Defaults
from quantum.core.context import Context
from quantum.core.fields import Values
from quantum.core.networks import NETWORKS
from quantum.core.routing import homes, interfaces, placement, routers, wiring
from quantum.core.routing.routers import ROUTERS
from quantum.core.routing.wiring import Wiring
from quantum.core.subnets import SUBNETS
from quantum.db import records
from quantum.db.tables import networks
from quantum.db.tables.allocation import topologies
from quantum.db.tables.pools import subnetpools
from quantum.db.tables.routing import router_ports
from quantum.errors import (
    AutoAllocationFailure,
    BadRequest,
    IpAddressGenerationFailure,
    SubnetAllocationError,
    SubnetPoolQuotaExceeded,
)
from quantum.model import Router

_COMMAND = "`quantum auto-allocation set`"

_OF_PROJECT = topologies.c.project_id == bindparam("project_id")
_READ = select(topologies).where(_OF_PROJECT)
_FORGET = delete(topologies).where(_OF_PROJECT)
_INSERT = insert(topologies)
_IS_EXTERNAL = select(networks.c.external).where(networks.c.id == bindparam("id"))
_POOL = select(subnetpools).where(subnetpools.c.id == bindparam("id"))
_DEFAULT_POOLS = select(*subnetpools.c["ip_version", "id"]).where(subnetpools.c.is_default)
_AN_EDGE = (
    select(router_ports.c.port_id)
    .where(router_ports.c.network_id == bindparam("id"), router_ports.c.edge_of.is_not(None))
    .limit(1)
)


class Rehearsed(Exception):
    """Ends a dry run that has passed, so that its transaction is rolled back."""


def lock(ctx: Context, project_id: str) -> None:
    ctx.tx.lock_or_queue(f"allocation:{project_id}")


def built(ctx: Context, project_id: str) -> str | None:
    """The id of the network that was built for the project, unless that has been deleted."""
    row = ctx.tx.first(_READ, project_id=project_id)
    return row.network_id if row else None


def ensure(ctx: Context, project_id: str) -> str:
    """The id of the network that was built for the project, now or earlier."""
    lock(ctx, project_id)
    row = ctx.tx.first(_READ, project_id=project_id)
    if row and row.network_id:
        return str(row.network_id)
    try:
        return _build(ctx.acting_as(SERVER), project_id, row.router_id if row else None)
    except (BadRequest, SubnetAllocationError, SubnetPoolQuotaExceeded) as error:
        # The caller chose none of what was refused.
        raise _failure(str(error)) from None


def rehearse(ctx: Context, project_id: str) -> NoReturn:
    """A real build is the only check that misses nothing. It raises `Rehearsed` if all is well."""
    ensure(ctx, project_id)
    followers.run(ctx)
    quotas.settle(ctx)
    raise Rehearsed


def remove(ctx: Context, project_id: str) -> None:
    """A router to which the project has attached other networks stays."""
    lock(ctx, project_id)
    if (row := ctx.tx.first(_READ, project_id=project_id)) is None:
        return
    placement.lock(ctx, row.router_id or "", [*filter(None, [row.network_id])], ())
    (row,) = ctx.tx.all(_READ, project_id=project_id)  # Either may have gone meanwhile.
    if row.router_id:
        attached = wiring.read(ctx, row.router_id).interfaces
        for each in (ours := [each for each in attached if each.network_id == row.network_id]):
            interfaces.remove(ctx, row.router_id, {"subnet_id": each.subnet_id})
        if ours == attached:
            crud.delete(ctx, ROUTERS, row.router_id)
    if row.network_id:
        crud.delete(ctx, NETWORKS, row.network_id)
    ctx.tx.run(_FORGET, project_id=project_id)


def _build(ctx: Context, project_id: str, old_router_id: str | None) -> str:
    chosen, owner = defaults.read(ctx), {"project_id": project_id}
    external_id = defaults.external_network_id(ctx, chosen)
    if external_id is None:
        raise _failure(
            "No default router:external network. Have an admin make an external network with "
            f"is_default, or name one with {_COMMAND}."
        )
    plans = _subnet_plans(ctx, chosen)
    placement.lock(ctx, old_router_id or "", (), [external_id])
    _check_external(ctx, external_id, [plan["ip_version"] for plan in plans])

    (network,) = crud.create(ctx, NETWORKS, [{**owner, "name": chosen.network_name}])
    subnets = crud.create(ctx, SUBNETS, [{**p, **owner, "network_id": network.id} for p in plans])
    wired = _idle(ctx, old_router_id, external_id)
    if wired is None:
        outward = {"name": chosen.router_name, "external_gateway_info": {"network_id": external_id}}
        try:
            wired = routers.unplaced(ctx, ROUTERS.check_new(ctx.caller, {**owner, **outward}))
        except IpAddressGenerationFailure:
            raise _no_address(external_id) from None
    interfaces.add_new(ctx, wired, subnets)
    _check_way_out(ctx, wired.router, external_id)
    ctx.tx.run(_FORGET, **owner)
    ctx.tx.run(_INSERT, **owner, network_id=network.id, router_id=wired.router.id)
    return network.id


def _subnet_plans(ctx: Context, chosen: Defaults) -> list[Values]:
    """The fields of each subnet, IPv4 first."""
    plugin, handle = ctx.plugin(next(iter(ctx.setup.plugins)))
    pool_ids = chosen.pool_ids
    if own_pool := plugin.subnet_pool(handle):
        pool_ids[4] = own_pool
    if not (pool_ids or chosen.cidr):
        pool_ids = {row.ip_version: row.id for row in ctx.tx.all(_DEFAULT_POOLS)}
    prefixes.lock(ctx.tx, *pool_ids.values())
    plans = [_from_pool(ctx, id) for _, id in sorted(pool_ids.items())]
    if chosen.cidr and 4 not in pool_ids:
        plans.insert(0, {"ip_version": 4, "cidr": chosen.cidr})
    if not plans:
        raise _failure(
            "No default subnetpools defined. Have an admin make a pool with is_default, or give a "
            f"cidr or a pool with {_COMMAND}."
        )
    if len(plans) == 1:
        return [{**plans[0], "name": chosen.subnet_name}]
    return [{**p, "name": f"{chosen.subnet_name[:252]}_v{p['ip_version']}"} for p in plans]


def _from_pool(ctx: Context, id: str) -> Values:
    if (pool := ctx.tx.first(_POOL, id=id)) is None:
        raise _failure(f"Subnet pool {id} is deleted. Have an admin name another with {_COMMAND}.")
    plan = {"ip_version": pool.ip_version, "subnetpool_id": id}
    if pool.ip_version == 4:
        return plan
    if pool.min_prefixlen <= 64 <= pool.max_prefixlen:
        return {**plan, "prefixlen": 64, "ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
    return {**plan, "ipv6_ra_mode": "dhcpv6-stateful", "ipv6_address_mode": "dhcpv6-stateful"}


def _idle(ctx: Context, router_id: str | None, external_id: str) -> Wiring | None:
    """The router of an earlier build, if it would do as well as a new one."""
    for router, attached in wiring.read_all(ctx, filter(None, [router_id])).values():
        if router.admin_state_up and router.external_network_id == external_id and not attached:
            return Wiring(router, [])
    return None


def _check_external(ctx: Context, id: str, versions: Sequence[int]) -> None:
    if not ctx.tx.scalar(_IS_EXTERNAL, id=id):
        raise _failure(
            f"Network {id} is deleted, or no longer external. "
            f"Have an admin name another external network with {_COMMAND}."
        )
    if versions[0] not in {subnet.ip_version for subnet in records.subnets_of(ctx.tx, id)}:
        raise _failure(
            f"The external network {id} has no IPv{versions[0]} subnet, so it has no address for "
            "a router. Have an admin add one."
        )


def _check_way_out(ctx: Context, router: Router, external_id: str) -> None:
    """A distributed router is made even with no address to be had, as its hosts take them."""
    found = homes.of_router(ctx, router.id).values()
    if any(home.starved_on for home in found):
        raise _no_address(external_id)
    if any(home.gateway_id for home in found) or not router.distributed:
        return
    spare = room.total(ctx.tx, external_id) - room.waiting(ctx.tx, external_id)
    if spare < 1 and not ctx.tx.first(_AN_EDGE, id=external_id):
        raise _no_address(external_id)


def _no_address(external_id: str) -> AutoAllocationFailure:
    return _failure(
        f"The external network {external_id} has no free address for a router. "
        "Have an admin widen its allocation_pools, or add a subnet to it."
    )


def _failure(reason: str) -> AutoAllocationFailure:
    return AutoAllocationFailure(f"Deployment error: {reason}")
