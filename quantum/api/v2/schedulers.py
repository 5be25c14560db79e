"""Neutron's two agent schedulers: which hosts serve a network's DHCP, and which run a router."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantum.api.about import About, Form, Shown
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described, short_lists
from quantum.api.v2.resources import JSON, member_path
from quantum.core import dhcp_scheduler
from quantum.core.access import ADMINS
from quantum.core.agents import AGENTS
from quantum.core.context import Context
from quantum.core.fields import Values
from quantum.core.kinds import Choice, Kind, Nullable
from quantum.core.networks import NETWORKS
from quantum.core.resource import Resource
from quantum.core.routing import scheduler as l3_scheduler
from quantum.core.routing.routers import ROUTERS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("dhcp_agent_scheduler", "DHCP placement", "Shows and moves who serves a network."),
    Extension("l3_agent_scheduler", "Router placement", "Shows and moves routers' hosts."),
)


@dataclass(frozen=True, kw_only=True)
class _Scheduler:
    word: str
    """What its paths start with, as in dhcp-agents and dhcp-networks."""
    service: str
    """What a host runs, for the routes' summaries."""
    resource: Resource[Any]
    naming: Kind
    """The body that names one of the resource."""
    more: Mapping[str, Form]
    """What `agents_of` shows beyond an agent's own fields."""
    agents_of: Callable[[Context, str], list[Values]]
    hosted_by: Callable[[Context, str], Sequence[Any]]
    move_to: Callable[[Context, str, Any], None]
    move_off: Callable[[Context, str, str], None]

    def endpoints(self) -> Iterator[Endpoint]:
        name, many = self.resource.name, self.resource.collection
        hosts = f"{member_path(self.resource)}/{self.word}-agents"
        hosted = f"{member_path(AGENTS)}/{self.word}-{many}"
        listing: dict[str, Any] = {"query": described.FIELDS, "roles": ADMINS}

        reply: Form = {"agents": [Shown(AGENTS, self.more)]}
        about = About(f"List the agents that run {self.service}", reply=reply, **listing)
        yield Endpoint("GET", hosts + JSON, self._agents, about)
        reply = {many: [Shown(self.resource)]}
        about = About(f"List the {many} that an agent serves", reply=reply, **listing)
        yield Endpoint("GET", hosted + JSON, self._hosted, about)
        about = About(f"Move {self.service} to an agent", body=self.naming, reply={}, roles=ADMINS)
        yield Endpoint("POST", hosted + JSON, self._move_to, about)
        about = About(f"Move {self.service} off an agent", roles=ADMINS)
        yield Endpoint("DELETE", f"{hosted}/{{{name}_id}}{JSON}", self._move_off, about)

    def _agents(self, exchange: Exchange) -> Reply:
        found = exchange.read(lambda ctx: self.agents_of(ctx, exchange.path["id"]))
        return short_lists.reply(exchange, "agents", found)

    def _hosted(self, exchange: Exchange) -> Reply:
        def work(ctx: Context) -> list[Values]:
            return self.resource.view(ctx.caller, self.hosted_by(ctx, exchange.path["id"]))

        return short_lists.reply(exchange, self.resource.collection, exchange.read(work))

    def _move_to(self, exchange: Exchange) -> Reply:
        body = exchange.json(object)
        exchange.write(lambda ctx: self.move_to(ctx, exchange.path["id"], body))
        return Reply(201, {})

    def _move_off(self, exchange: Exchange) -> Reply:
        agent_id, id = exchange.path["id"], exchange.path[f"{self.resource.name}_id"]
        exchange.write(lambda ctx: self.move_off(ctx, agent_id, id))
        return Reply(204)


_DHCP = _Scheduler(
    word="dhcp",
    service="a network's DHCP",
    resource=NETWORKS,
    naming=dhcp_scheduler.NAMING,
    more={},
    agents_of=dhcp_scheduler.agents_of,
    hosted_by=dhcp_scheduler.networks_of,
    move_to=dhcp_scheduler.move_to,
    move_off=dhcp_scheduler.move_off,
)
_L3 = _Scheduler(
    word="l3",
    service="a router",
    resource=ROUTERS,
    naming=l3_scheduler.NAMING,
    more={
        "ha_state": Nullable(Choice(("active", "standby", "unknown"))),
        "router_state": str,
        "router_reason": str,
        "router_central": bool,
    },
    agents_of=l3_scheduler.agents_of,
    hosted_by=l3_scheduler.routers_of,
    move_to=l3_scheduler.move_to,
    move_off=l3_scheduler.move_off,
)


def endpoints() -> Iterator[Endpoint]:
    yield from _DHCP.endpoints()
    yield from _L3.endpoints()
