"""The routes that plugins add."""

from collections.abc import Iterator, Mapping
from functools import partial

import msgspec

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
                yield Endpoint(route.method, f"/v2.0{route.path}", partial(_call, name, route))


def _call(name: str, route: Route, exchange: Exchange) -> Reply:
    body = exchange.json(object)

    def work(ctx: Context) -> object:
        ctx.caller.require(
            PROJECT_ROLES[PROJECT_ROLES.index(route.role) :], f"call {route.method} {route.path}"
        )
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
