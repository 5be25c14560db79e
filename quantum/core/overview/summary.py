"""Counts, hosts' health, how full things are, and what among them needs attention."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from sqlalchemy import func, select

from quantum.core import availability, projects, ranges
from quantum.core.agents import AGENTS
from quantum.core.context import Context
from quantum.core.networks import NETWORKS
from quantum.core.overview import guests
from quantum.core.overview.scope import Scope
from quantum.db.tables import agents, networks, subnets
from quantum.db.tables.routing import routers
from quantum.model.overview import (
    NEARLY_FULL,
    STATES,
    HostHealth,
    Overview,
    RangeUsage,
    SubnetUsage,
    fullness,
)

_NAMED = 3  # A sentence names this many, and counts the rest.


def summarise(ctx: Context, scope: Scope) -> Overview:
    """Hosts and ranges are the whole cloud's, whatever the scope."""
    is_admin, found = ctx.caller.is_admin, guests.ranked(ctx, scope)
    counted = ctx.tx.all(select(found.c.rank, func.count().label("n")).group_by(found.c.rank))
    ranks = Counter({row.rank: row.n for row in counted})
    own_routers = ctx.tx.all(select(*routers.c["id", "name", "status"]).where(scope.has(routers)))
    overview = Overview(
        role=ctx.caller.role,
        project_id=scope.project_id,
        projects=projects.in_use(ctx),
        attention=[],
        networks=ctx.tx.scalar(select(func.count(networks.c.id)).where(scope.has(networks))),
        routers=len(own_routers),
        ports={state: ranks[rank] for rank, state in enumerate(STATES)},
        subnets=_subnets(ctx, scope),
        hosts=_hosts(ctx) if is_admin else None,
        ranges=sorted(ranges.usage(ctx), key=fullness, reverse=True) if is_admin else None,
    )
    failed = sorted(row.name or row.id for row in own_routers if row.status == "ERROR")
    return replace(overview, attention=list(_attention(overview, failed)))


def _subnets(ctx: Context, scope: Scope) -> list[SubnetUsage]:
    rows = ctx.tx.all(select(subnets).where(scope.has(subnets)))
    owners = {row.id: row.project_id for row in rows}
    named = select(networks.c.id, networks.c.name).where(
        NETWORKS.seen_by(ctx.caller.role),
        networks.c.id.in_(select(subnets.c.network_id).where(scope.has(subnets))),
    )
    names = {row.id: row.name for row in ctx.tx.all(named, **ctx.caller.scope)}
    found = (
        SubnetUsage(
            id=each.subnet_id,
            cidr=each.cidr,
            network_id=network_id,
            network_name=names.get(network_id, ""),
            project_id=owners[each.subnet_id],
            size=each.ip_availability_details.total_ips_in_allocation_pool,
            used=each.ip_availability_details.used_ips_in_allocation_pool,
        )
        for network_id, listed in availability.by_network(ctx, rows).items()
        for each in listed
    )
    return sorted(found, key=lambda each: (-fullness(each), each.label, each.id))


def _hosts(ctx: Context) -> list[HostHealth]:
    found = guests.ranked(ctx, Scope(None))
    down = func.count().filter(found.c.rank == guests.RANK["down"])
    counted = ctx.tx.all(select(found.c.host, func.count(), down).group_by(found.c.host))
    counts = {host: (ports, ports_down) for host, ports, ports_down in counted}
    hosts = [
        HostHealth(
            name=agent.host,
            alive=agent.alive,
            enabled=agent.admin_state_up,
            silent_seconds=max(0, int(ctx.tx.seconds - agent.heard_at)),
            hypervisor=agent.registration.hypervisor,
            switch=agent.registration.switch,
            network_host=agent.registration.network_host,
            ports=counts.get(agent.host, (0, 0))[0],
            ports_down=counts.get(agent.host, (0, 0))[1],
            problems=list(agent.problems),
            strays=[f"{stray.device}: {stray.reason}" for stray in agent.strays],
        )
        for agent in AGENTS.load(ctx, ctx.tx.all(select(agents)))
    ]
    return sorted(hosts, key=lambda h: (h.alive, not h.problems, not h.ports_down, h.name))


def _attention(overview: Overview, failed_routers: Sequence[str]) -> Iterator[str]:
    hosts = overview.hosts or []
    if dead := [host.name for host in hosts if not host.alive]:
        yield f"No word from the agent of {_some(dead)}."
    if troubled := [host.name for host in hosts if host.alive and host.problems]:
        yield f"Problems are reported on {_some(troubled)}."
    if down := overview.ports["down"]:
        yield "1 port is down." if down == 1 else f"{down:,} ports are down."
    if failed_routers:
        noun, verb = ("Router", "has") if len(failed_routers) == 1 else ("Routers", "have")
        yield f"{noun} {_some(failed_routers)} {verb} failed."
    spaces: list[RangeUsage | SubnetUsage] = [*(overview.ranges or ()), *overview.subnets]
    if full := [each.label for each in spaces if fullness(each) == 1]:
        yield f"Nothing is free in {_some(full)}."
    if tight := [each.label for each in spaces if NEARLY_FULL <= fullness(each) < 1]:
        yield f"Little is free in {_some(tight)}."


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    *first, last = [*names[:_NAMED], f"{rest:,} more"] if rest > 0 else names
    return f"{', '.join(first)} and {last}" if first else last
