"""Neutron's L3 agent scheduler: an admin sees where routers run, and moves them."""

from collections.abc import Sequence
from typing import Any

from quantum.core import crud
from quantum.core.access import ADMINS
from quantum.core.agents import AGENTS
from quantum.core.context import Context
from quantum.core.kinds import Object, Uuid
from quantum.core.listing import Query
from quantum.core.routing import choice, homes, placement, standing, wiring
from quantum.core.routing.routers import ROUTERS
from quantum.core.routing.wiring import Wiring
from quantum.errors import HostUnavailable, RouterNotHostedByL3Agent
from quantum.model import Router

NAMING = Object(lambda router_id: router_id, {"router_id": Uuid()})


def agents_of(ctx: Context, router_id: str) -> list[dict[str, Any]]:
    ctx.caller.require(ADMINS, "see where a router runs")
    is_ha = ROUTERS.find_row(ctx, router_id).ha
    found = homes.of_router(ctx, router_id)
    agents = crud.index(ctx, AGENTS, Query({"host": list(found)}, [("host", True)]))
    shown = AGENTS.view(ctx.caller, agents)
    for agent in shown:
        home = found[agent["host"]]
        known = agent["alive"] and home.state in ("active", "standby")
        agent["ha_state"] = (home.state if known else "unknown") if is_ha else None
        agent["router_state"] = home.state if agent["alive"] else "unknown"
        agent["router_reason"] = standing.detail(home)
        agent["router_central"] = home.central
    return shown


def routers_of(ctx: Context, agent_id: str) -> Sequence[Router]:
    ctx.caller.require(ADMINS, "see what a host runs")
    host = crud.show(ctx, AGENTS, agent_id).host
    return crud.index(ctx, ROUTERS, Query({"id": list(homes.on_host(ctx, host))}))


def move_to(ctx: Context, agent_id: str, body: Any) -> None:
    """Make this one of the router's network hosts. Of a pair, the standby makes way."""
    ctx.caller.require(ADMINS, "move routers")
    host, wired = _take(ctx, agent_id, NAMING.check("the request", body))
    if host in homes.central(ctx, wired.router.id):
        return
    ranks = choice.ranked(ctx, wired)
    target = next((rank for rank in ranks if rank.host == host), None)
    if target is None or target.unreached > ranks[0].unreached:
        raise HostUnavailable(
            f"Host {host} cannot take router {wired.router.id}. Choose a network host that is "
            "alive and enabled, and reaches the router's networks."
        )
    others = [rank for rank in ranks if rank is not target]
    placement.everywhere(ctx, wired, [target, *others][: choice.wanted(wired)])


def move_off(ctx: Context, agent_id: str, router_id: str) -> None:
    """The best of the other network hosts takes over, so that the router is never left out."""
    ctx.caller.require(ADMINS, "move routers")
    host, wired = _take(ctx, agent_id, router_id)
    if host not in homes.central(ctx, router_id):
        raise RouterNotHostedByL3Agent(
            f"Host {host} is not a network host of router {router_id}. List the router's agents. "
            "A distributed router leaves any other host with its last guest there."
        )
    others = [rank for rank in choice.ranked(ctx, wired) if rank.host != host and not rank.lost]
    if not others:
        raise HostUnavailable(
            f"No other network host can take router {router_id}. Add one, or enable one."
        )
    placement.everywhere(ctx, wired, others[: choice.wanted(wired)])


def _take(ctx: Context, agent_id: str, router_id: str) -> tuple[str, Wiring]:
    placement.lock(ctx, router_id, (), ())
    host = AGENTS.find_row(ctx, agent_id).host
    ROUTERS.find_row(ctx, router_id)
    return host, wiring.read(ctx, router_id)
