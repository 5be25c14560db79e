"""The routes that plugins add."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from quantum.api.about import About
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.core.access import PROJECT_ROLES
from quantum.core.context import Context
from quantum.plugin import Call, Extension, Plugin, Route


def extensions(plugins: Mapping[str, Plugin]) -> list[Extension]:
    return [extension for plugin in plugins.values() for extension in plugin.extensions()]


def endpoints(plugins: Mapping[str, Plugin]) -> Iterator[Endpoint]:
    for name, plugin in plugins.items():
        for extension in plugin.extensions():
            for route in extension.routes:
                handler, about = partial(_call, name, route), _about(extension, route)
                yield Endpoint(route.method, f"/v2.0{route.path}", handler, about)


def _about(extension: Extension, route: Route) -> About:
    """A route that does not say may take any JSON, and answer with any or with none."""
    unsaid = route.reply is Any
    return About(
        route.summary or extension.description,
        body=None if route.body is Any and route.method in ("GET", "DELETE") else route.body,
        reply=route.reply,
        status=(201 if route.method == "POST" else 200, 204) if unsaid else None,
        roles=_roles(route),
        errors=[409],
    )


def _roles(route: Route) -> Sequence[str]:
    return PROJECT_ROLES[PROJECT_ROLES.index(route.role) :]


def _call(name: str, route: Route, exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> object:
        ctx.caller.require(_roles(route), f"call {route.method} {route.path}")
        call = Call(
            project_id=ctx.caller.project_id,
            is_admin=ctx.caller.is_admin,
            path=exchange.path,
            query=exchange.query,
            body=body,
        )
        # Converted before the commit, so that an answer which cannot be sent changes nothing.
        return msgspec.to_builtins(route.handler(ctx.plugin(name)[1], call))

    answer = exchange.read(work) if route.method == "GET" else exchange.write(work)
    return Reply(204) if answer is None else Reply(201 if route.method == "POST" else 200, answer)
