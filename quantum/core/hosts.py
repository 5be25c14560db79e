"""The server's side of the agent protocol: register, watch, report."""

import uuid
from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, insert, select, update

from quantum.core import (
    adoption,
    bindings,
    carriers,
    hoststate,
    leases,
    network_hosts,
    orders,
    routing,
    scopes,
    status,
    vifs,
)
from quantum.core.access import AGENT, HOST_ROLES
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.core.kinds import Dictionary, Ip, ListOf, Text, Word
from quantum.core.why import questions
from quantum.db import tables
from quantum.db.transaction import AnyRow
from quantum.errors import AgentNotFound, HTTPBadRequest
from quantum.hints import shown
from quantum.model import Host
from quantum.model.hoststate import (
    MAX_REPORT_ITEMS,
    HostUpdate,
    Receipt,
    Report,
    Stray,
)

_MAX_SHOWN = 100  # Strays, and problems, that one agent's entry keeps.

_agents = tables.agents
_AGENT = select(_agents).where(_agents.c.host == bindparam("host"))
_NAMES = select(_agents.c.host)
_ADD_AGENT = insert(_agents)
_UPDATE_AGENT = update(_agents).where(_agents.c.host == bindparam("name"))


def names(ctx: Context) -> list[str]:
    """The hosts that a token names or, for an admin, all that have registered."""
    ctx.caller.require((*HOST_ROLES, "admin"), "list hosts")
    return sorted(ctx.caller.hosts or (row.host for row in ctx.tx.all(_NAMES)))


def register(ctx: Context, name: str, host: Host, protocol: int) -> Receipt:
    ctx.caller.require_host(name, AGENT)
    if Word().check("host", name) != host.name:
        raise HTTPBadRequest(f"The body names host {shown(host.name)}, not '{name}'. Match them.")
    for field in ("hypervisor", "switch", "vif_type"):
        Word().check(field, getattr(host, field))
    ListOf(Word(), most=16).check("other_drivers", host.other_drivers)
    if host.bridge is not None:
        Text(longest=15).check("bridge", Word().check("bridge", host.bridge))
    for bridge in host.bridges.values():
        Text(longest=15).check("bridges", Word().check("bridges", bridge))
    if (
        host.tunnel_address
        and Ip().check("tunnel_address", host.tunnel_address) != host.tunnel_address
    ):
        raise HTTPBadRequest("tunnel_address is not in its shortest form. Write it so.")
    if host.network_host and not host.runs_services:
        raise HTTPBadRequest("A host that runs no services cannot be a network_host.")
    if host.vif_type in bindings.NOT_BOUND:
        raise HTTPBadRequest(f"vif_type cannot be '{host.vif_type}'. Give the switch's own.")
    Dictionary(largest=16384).check("the registration", msgspec.to_builtins(host))
    ctx.lock_hosts(name)
    known = ctx.tx.first(_AGENT, host=name)
    if is_news := not known or msgspec.convert(known.registration, Host) != host:
        bindings.lock_host(ctx, name)
    fresh = {"heard_at": ctx.tx.seconds, "steady_since": ctx.tx.seconds, "lost": False}
    started = {
        "registration": host,
        "protocol": protocol,
        "started_at": ctx.tx.now,
        "runs_services": host.runs_services,
        "network_host": host.network_host,
        "tunnel_address": host.tunnel_address,
        **(network_hosts.heard(ctx, known) if known else fresh),
    }
    if known:
        ctx.tx.run(_UPDATE_AGENT, name=name, **started)
    else:
        blank = {"description": "", "admin_state_up": True, "strays": (), "problems": ()}
        identity = {"id": str(uuid.uuid4()), "host": name, "created_at": ctx.tx.now}
        ctx.tx.run(_ADD_AGENT, **identity, **blank, **started, last_report=0)
    if is_news:
        bindings.rebind_all(ctx, name)
    return _receipt(ctx, known)


def watch(
    ctx: Context, host: str, cursor: str, remembered: scopes.Remembered, can_queue: bool
) -> tuple[HostUpdate, Interest]:
    ctx.caller.require_host(host, AGENT)
    if agent := ctx.tx.first(hoststate.WATCHER, host=host):
        return hoststate.since(ctx, agent, cursor, remembered, can_queue)
    remembered.pop(host, None)
    raise _unregistered(host)


def take_report(ctx: Context, host: str, report: Report) -> Receipt:
    ctx.caller.require_host(host, AGENT)
    lists = (report.ports, report.released, report.outcomes, report.leases, report.routers)
    if max(map(len, (*lists, report.surrenders, report.answers))) > MAX_REPORT_ITEMS:
        raise HTTPBadRequest(f"A report's list is over {MAX_REPORT_ITEMS} long. Send it in parts.")
    if not 0 <= report.number < 2**62:
        raise HTTPBadRequest("A report's number is out of range. Go on from the receipt's.")
    ctx.tx.lock(f"report:{host}")
    if (agent := ctx.tx.first(_AGENT, host=host)) is None:
        raise _unregistered(host)
    if 0 < report.number <= agent.last_report:
        return _receipt(ctx, agent)
    confirmed = set(report.released)
    leaving = carriers.leaving(ctx.tx, host) if confirmed else ()
    released = [row for row in leaving if row.release_id in confirmed]
    own = status.outdated(ctx, host, report.ports)
    ordered = orders.by_order(ctx, host, (status.plain(each.order_id) for each in report.outcomes))
    strays = _strays(agent, report)
    claims = adoption.claims(ctx, host, strays)
    if claims or ordered:  # These may bind a port.
        ctx.lock_hosts(host)
    concerned = [*own.values(), *released, *ordered]
    ctx.lock_networks(*(row.network_id for row in concerned), *(p.network_id for p in claims))
    status.observe(ctx, host, [each for each in report.ports if each.binding_id in own])
    carriers.confirm(ctx, host, released)
    if ordered:
        vifs.take_outcomes(ctx, host, report.outcomes)
    if claims:
        adoption.adopt(ctx, host, strays)
    leases.note(ctx, host, report.leases)
    if report.routers or report.surrenders:
        routing.observe(ctx, host, report.routers, report.surrenders)
    questions.take(ctx, host, report.answers)
    news = network_hosts.heard(ctx, agent)
    news["lag"] = max(0, report.lag)
    if report.number:
        news["last_report"] = report.number
    if report.strays is not None:
        # That a NIC has moved is news only once.
        news["strays"] = [replace(stray, moved_from="") for stray in strays]
    if report.problems is not None:
        news["problems"] = [status.plain(problem) for problem in report.problems[:_MAX_SHOWN]]
    ctx.tx.run(_UPDATE_AGENT, name=host, **news)
    return _receipt(ctx, agent)


def _strays(agent: AnyRow, report: Report) -> Sequence[Stray]:
    """The last list still counts, as a stray's port may have been made or opened since."""
    if report.strays is None:
        return msgspec.convert(agent.strays, tuple[Stray, ...])
    return [
        Stray(**{name: status.plain(text) for name, text in asdict(stray).items()})
        for stray in report.strays[:_MAX_SHOWN]
    ]


def _receipt(ctx: Context, before: AnyRow | None) -> Receipt:
    return Receipt(
        heartbeat_seconds=ctx.setup.heartbeat_seconds,
        last_report=before.last_report if before else 0,
    )


def _unregistered(host: str) -> AgentNotFound:
    return AgentNotFound(f"No agent has registered host {shown(host)}. Register it first.")
