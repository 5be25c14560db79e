"""Which hosts serve a network's DHCP."""

from collections.abc import Iterator
from typing import Any

from quantum.api.about import About, Shown
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import short_lists
from quantum.api.v2.resources import JSON, member_path
from quantum.core import dhcp_scheduler
from quantum.core.access import ADMINS
from quantum.core.agents import AGENTS
from quantum.core.context import Context
from quantum.core.networks import NETWORKS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("dhcp_agent_scheduler", "DHCP placement", "Shows and moves who serves a network."),
)


def endpoints() -> Iterator[Endpoint]:
    serving, served = f"{member_path(NETWORKS)}/dhcp-agents", f"{member_path(AGENTS)}/dhcp-networks"
    listing: dict[str, Any] = {"query": {"fields": [str]}, "roles": ADMINS}
    about = About("List who serves a network's DHCP", reply={"agents": [Shown(AGENTS)]}, **listing)
    yield Endpoint("GET", serving + JSON, _agents, about)
    reply = {"networks": [Shown(NETWORKS)]}
    about = About("List the networks whose DHCP a host serves", reply=reply, **listing)
    yield Endpoint("GET", served + JSON, _networks, about)
    body = dhcp_scheduler.NAMING
    about = About("Move a network's DHCP to a network host", body=body, reply={}, roles=ADMINS)
    yield Endpoint("POST", served + JSON, _move_to, about)
    about = About("Move a network's DHCP off a network host", roles=ADMINS)
    yield Endpoint("DELETE", f"{served}/{{network_id}}{JSON}", _move_off, about)


def _agents(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> Any:
        found = dhcp_scheduler.agents_of(ctx, exchange.path["id"])
        return AGENTS.view(ctx.caller, found)

    return short_lists.reply(exchange, "agents", exchange.read(work))


def _networks(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> Any:
        found = dhcp_scheduler.networks_of(ctx, exchange.path["id"])
        return NETWORKS.view(ctx.caller, found)

    return short_lists.reply(exchange, "networks", exchange.read(work))


def _move_to(exchange: Exchange) -> Reply:
    body = exchange.json(object)
    exchange.write(lambda ctx: dhcp_scheduler.move_to(ctx, exchange.path["id"], body))
    return Reply(201, {})


def _move_off(exchange: Exchange) -> Reply:
    path = exchange.path
    exchange.write(lambda ctx: dhcp_scheduler.move_off(ctx, path["id"], path["network_id"]))
    return Reply(204)
