"""What a port has beyond the common verbs: waiting for it, its bindings, and its VIF."""

from collections.abc import Callable, Iterator
from typing import Any

from quantum.api.about import About, Changes, New, Noted, Shown
from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.api.v2 import described, short_lists
from quantum.api.v2.reading import fields, unwrap
from quantum.api.v2.resources import JSON, member_path
from quantum.core import bindings, crud, journal, moves
from quantum.core.access import PLUGGERS
from quantum.core.context import Context
from quantum.core.kinds import Choice, Seconds
from quantum.core.moves import BINDINGS, PortBinding
from quantum.core.ports import PORTS
from quantum.model import Vif

WAIT_SECONDS = 30
_BINDING_FILTERS = ("host", "status", "vif_type", "vnic_type")

Look = Callable[[Context], tuple[Any, dict[str, bool], str]]
"""Gives the body, whether each thing that can be waited for holds, and the `vif_type`."""

_BINDING = {"binding": Shown(BINDINGS)}
_TIMEOUT = Noted(Seconds(), f"How long to wait, {WAIT_SECONDS} by default. Then it answers anyway.")
_SHOW_PORT = described.show(
    PORTS, wait_for=Choice(("ready", "active", "address")), timeout=_TIMEOUT
)
_VIF = About(
    "Show all that a VIF driver needs to plug a port",
    reply={"vif": Vif},
    query={"host": Noted(str, "Use the binding on this host, not the active one.")},
    roles=PLUGGERS,
    errors=[409],
)
_INDEX = About(
    "List a port's bindings",
    reply={"bindings": [Shown(BINDINGS)]},
    query={**{name: [str] for name in _BINDING_FILTERS}, **described.FIELDS},
    roles=PLUGGERS,
)
_CREATE = About(
    "Bind a port on a host", body={"binding": New(BINDINGS)}, reply=_BINDING, roles=PLUGGERS
)
_SHOW_BINDING = About(
    "Show a binding",
    reply=_BINDING,
    query={**described.FIELDS, "wait_for": Choice(("ready", "active")), "timeout": _TIMEOUT},
    roles=PLUGGERS,
)
_UPDATE = About(
    "Change a binding", body={"binding": Changes(BINDINGS)}, reply=_BINDING, roles=PLUGGERS
)
_DELETE = About("Delete a binding", roles=PLUGGERS)
_ACTIVATE = About("Activate a binding", reply=Shown(BINDINGS, _BINDING), roles=PLUGGERS)


def endpoints() -> Iterator[Endpoint]:
    port = member_path(PORTS)
    every, one = f"{port}/bindings{JSON}", f"{port}/bindings/{{host}}"
    yield Endpoint("GET", port + JSON, _show_port, _SHOW_PORT)
    yield Endpoint("GET", f"{port}/vif", _vif, _VIF)
    yield Endpoint("GET", every, _index, _INDEX)
    yield Endpoint("POST", every, _create, _CREATE)
    yield Endpoint("GET", one, _show_binding, _SHOW_BINDING)
    yield Endpoint("PUT", one, _update, _UPDATE)
    yield Endpoint("DELETE", one, _delete, _DELETE)
    yield Endpoint("PUT", f"{one}/activate", _activate, _ACTIVATE)


def _show_port(exchange: Exchange) -> Reply | Wait:
    def look(ctx: Context) -> tuple[Any, dict[str, bool], str]:
        port = crud.show(ctx, PORTS, exchange.path["id"])
        body = {"port": PORTS.view(ctx.caller, [port], fields(exchange))[0]}
        holds = {"ready": port.host_ready, "active": port.status == "ACTIVE"}
        settled = bool(port.fixed_ips) or port.ip_allocation == "none"
        return body, {**holds, "address": settled}, port.vif_type

    return _waiting(exchange, look)


def _show_binding(exchange: Exchange) -> Reply | Wait:
    def look(ctx: Context) -> tuple[Any, dict[str, bool], str]:
        binding = moves.show(ctx, exchange.path["id"], exchange.path["host"])
        body = {"binding": BINDINGS.view(ctx.caller, [binding], fields(exchange))[0]}
        return body, {"ready": binding.host_ready, "active": binding.wired}, binding.vif_type

    return _waiting(exchange, look)


def _waiting(exchange: Exchange, look: Look) -> Reply | Wait:
    """Answer with things as they are once `wait_for` holds, cannot hold, or has timed out."""

    def work(ctx: Context) -> Reply | Wait:
        body, holds, vif_type = look(ctx)
        if "wait_for" not in exchange.query:
            return Reply(200, body)
        wanted = Choice(holds).check("wait_for", exchange.query["wait_for"][-1])
        if wanted == "ready":
            ctx.caller.require(PLUGGERS, "wait for a host")
        left = exchange.seconds_left(exchange.seconds("timeout", WAIT_SECONDS))
        hopeless = vif_type == bindings.FAILED and ctx.caller.role in PLUGGERS
        if holds[wanted] or hopeless or left <= 0:
            return Reply(200, body)
        return Wait(journal.interest_in(ctx, exchange.path["id"]), left)

    return exchange.read(work)


def _vif(exchange: Exchange) -> Reply:
    host = exchange.query.get("host", [""])[-1]
    return Reply(200, {"vif": exchange.read(lambda ctx: moves.vif(ctx, exchange.path["id"], host))})


def _index(exchange: Exchange) -> Reply:
    id = exchange.path["id"]
    found = exchange.read(lambda ctx: BINDINGS.view(ctx.caller, moves.index(ctx, id)))
    return short_lists.reply(exchange, "bindings", found, _BINDING_FILTERS)


def _create(exchange: Exchange) -> Reply:
    body, id = exchange.json(object), exchange.path["id"]
    made = _write(exchange, lambda ctx: moves.create(ctx, id, unwrap(body, "binding")))
    return Reply(201, {"binding": made})


def _update(exchange: Exchange) -> Reply:
    body, id, host = exchange.json(object), exchange.path["id"], exchange.path["host"]
    changed = _write(exchange, lambda ctx: moves.update(ctx, id, host, unwrap(body, "binding")))
    return Reply(200, {"binding": changed})


def _activate(exchange: Exchange) -> Reply:
    id, host = exchange.path["id"], exchange.path["host"]
    active = _write(exchange, lambda ctx: moves.activate(ctx, id, host))
    # Neutron's reference wraps this answer. Neutron itself does not, and openstacksdk follows it.
    return Reply(200, {**active, "binding": active})


def _delete(exchange: Exchange) -> Reply:
    exchange.write(lambda ctx: moves.delete(ctx, exchange.path["id"], exchange.path["host"]))
    return Reply(204)


def _write(exchange: Exchange, work: Callable[[Context], PortBinding]) -> dict[str, Any]:
    return exchange.write(lambda ctx: BINDINGS.view(ctx.caller, [work(ctx)])[0])
