"""Routers and floating IPs, beyond the usual verbs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from quantum.api.about import About, Maybe
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described, short_lists
from quantum.api.v2.reading import revisions, unwrap
from quantum.api.v2.resources import JSON, member_path
from quantum.core.access import WRITERS
from quantum.core.context import Context
from quantum.core.kinds import Boolean, Uuid
from quantum.core.routing import interfaces
from quantum.core.routing.routers import ROUTERS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("router", "Routers", "Routers and floating IPs."),
    Extension("ext-gw-mode", "Gateway mode", "A router's gateway has enable_snat."),
    Extension("extraroute", "Extra routes", "A router has routes."),
    Extension("extraroute-atomic", "Atomic routes", "Adds and removes some of a router's routes."),
    Extension("dvr", "Distributed routers", "A router may run on each of its guests' hosts."),
    Extension("l3-ha", "Failover", "A router may have a hot standby."),
    Extension("fip-port-details", "Port details", "A floating IP describes its port."),
    Extension("service-type", "Service providers", "Lists the modes that a router can have."),
    Extension("router-status-reason", "Routers' reasons", "Says why one is not ACTIVE."),
    Extension("router-beside-gateway", "Hardware gateways", "An interface takes as_gateway."),
    Extension("router-source-addresses", "Source addresses", "Shows what outside sees."),
)

_INTERFACE = {
    **dict.fromkeys(("id", "port_id", "network_id", "subnet_id"), Uuid()),
    "subnet_ids": [Uuid()],
    "project_id": str,
    "tenant_id": str,
}
_PROVIDERS = About(
    "List the modes of routers",
    reply={
        "service_providers": [
            {"service_type": Maybe(str), "name": Maybe(str), "default": Maybe(bool)}
        ]
    },
    query={**described.FIELDS, "service_type": [str], "name": [str], "default": [Boolean()]},
)
_PROVIDER_NAMES = {"distributed": "dvr", "ha": "ha", "single": "single_node"}  # Neutron's.


def endpoints() -> Iterator[Endpoint]:
    router = member_path(ROUTERS)
    for verb, edit, naming in (
        ("add", interfaces.add, interfaces.TO_ADD),
        ("remove", interfaces.remove, interfaces.TO_REMOVE),
    ):
        about = About(
            f"{verb.title()} an interface",
            body=naming,
            reply=_INTERFACE,
            roles=WRITERS,
            conditional=True,
        )
        yield Endpoint(
            "PUT", f"{router}/{verb}_router_interface{JSON}", partial(_interface, edit), about
        )
        about = described.action(f"{verb.title()} routes", ROUTERS, {"router": interfaces.ROUTES})
        about = replace(about, conditional=True)
        yield Endpoint(
            "PUT", f"{router}/{verb}_extraroutes{JSON}", partial(_routes, verb == "add"), about
        )
    yield Endpoint("GET", f"/v2.0/service-providers{JSON}", _providers, _PROVIDERS)


def _interface(edit: Callable[[Context, str, Any, list[int]], object], exchange: Exchange) -> Reply:
    id, body = exchange.path["id"], exchange.json(object)
    return Reply(200, exchange.write(lambda ctx: edit(ctx, id, body, revisions(exchange))))


def _routes(adding: bool, exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> Any:
        id, given = exchange.path["id"], unwrap(body, "router")
        router = interfaces.edit_routes(ctx, id, given, revisions(exchange), adding=adding)
        return ROUTERS.view(ctx.caller, [router])[0]

    return Reply(200, {"router": exchange.write(work)})


def _providers(exchange: Exchange) -> Reply:
    default = exchange.read(lambda ctx: ctx.setup.default_router_mode)
    found = [
        {"service_type": "L3_ROUTER_NAT", "name": name, "default": mode == default}
        for mode, name in _PROVIDER_NAMES.items()
    ]
    return short_lists.reply(
        exchange, "service_providers", found, ("service_type", "name", "default")
    )
