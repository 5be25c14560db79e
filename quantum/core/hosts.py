"""The server's side of the agent protocol: register, watch, report."""

import uuid
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, insert, select, update

from quantum.core import adoption, bindings, carriers, journal, orders, status, vifs
from quantum.core.access import AGENT, HOST_ROLES
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.core.kinds import Dictionary, ListOf, Text, Word
from quantum.db import changelog, records, tables
from quantum.errors import AgentNotFound, HTTPBadRequest
from quantum.hints import shown
from quantum.model import Host, Segment
from quantum.model.hoststate import (
    MAX_REPORT_ITEMS,
    HostNetwork,
    HostPort,
    HostUpdate,
    Receipt,
    Report,
    Stray,
)

_MAX_SHOWN = 100  # Strays, and problems, that one agent's entry keeps.

_agents, _bindings = tables.agents, tables.bindings
_AGENT = select(_agents.c.id, _agents.c.registration).where(_agents.c.host == bindparam("host"))
_NAMES = select(_agents.c.host)
_STRAYS = select(_agents.c.strays).where(_agents.c.host == bindparam("host"))
_ADD_AGENT = insert(_agents)
_UPDATE_AGENT = update(_agents).where(_agents.c.host == bindparam("name"))
_BOUND_HERE = (
    select(
        tables.ports,
        _bindings.c.id.label("binding_id"),
        _bindings.c.active.is_not(None).label("active"),
    )
    .join_from(_bindings, tables.ports)
    .where(_bindings.c.host == bindparam("host"))
)
_BOUND_AMONG = _BOUND_HERE.where(_bindings.c.port_id.in_(bindparam("ids")))
_NETWORKS = select(tables.networks).where(tables.networks.c.id.in_(bindparam("ids")))


def names(ctx: Context) -> list[str]:
    """The hosts that a token names or, for an admin, all that have registered."""
    ctx.caller.require((*HOST_ROLES, "admin"), "list hosts")
    return sorted(ctx.caller.hosts or (row.host for row in ctx.tx.all(_NAMES)))


def register(ctx: Context, name: str, host: Host) -> Receipt:
    ctx.caller.require_host(name, AGENT)
    if Word().check("host", name) != host.name:
        raise HTTPBadRequest(f"The body names host {shown(host.name)}, not '{name}'. Match them.")
    for field in ("hypervisor", "switch", "vif_type"):
        Word().check(field, getattr(host, field))
    ListOf(Word(), most=16).check("other_drivers", host.other_drivers)
    if host.bridge is not None:
        Text(longest=15).check("bridge", Word().check("bridge", host.bridge))
    if host.vif_type in bindings.NOT_BOUND:
        raise HTTPBadRequest(f"vif_type cannot be '{host.vif_type}'. Give the switch's own.")
    Dictionary(largest=16384).check("the registration", msgspec.to_builtins(host))
    bindings.lock_host(ctx, name)
    known = ctx.tx.first(_AGENT, host=name)
    started = {"registration": host, "started_at": ctx.tx.now, "heard_at": ctx.tx.seconds}
    if known:
        ctx.tx.run(_UPDATE_AGENT, name=name, **started)
    else:
        blank = {"description": "", "admin_state_up": True, "strays": (), "problems": ()}
        identity = {"id": str(uuid.uuid4()), "host": name, "created_at": ctx.tx.now}
        ctx.tx.run(_ADD_AGENT, **identity, **blank, **started)
    if not known or msgspec.convert(known.registration, Host) != host:
        bindings.rebind_all(ctx, name)
    return _receipt(ctx)


def watch(ctx: Context, host: str, cursor: str) -> tuple[HostUpdate, Interest | None]:
    """What has changed for a host since `cursor` and, if nothing has, what to wait for."""
    ctx.caller.require_host(host, AGENT)
    agent = ctx.tx.first(_AGENT, host=host)
    if agent is None:
        raise _not_registered(host)
    head = changelog.head(ctx.tx)
    since = _position(cursor, agent.id, head)
    segments = carriers.in_use(ctx.tx, host)
    topics = frozenset({journal.host_topic(host), *map(journal.network_topic, segments)})
    if since is None:
        network_ids, port_ids = set(segments), set()
        rows = ctx.tx.all(_BOUND_HERE, host=host)
    else:
        touched = changelog.touched(ctx.tx, topics, since)
        network_ids = {row.network_id for row in touched}
        port_ids = {row.port_id for row in touched if row.port_id}
        rows = ctx.tx.all_among(_BOUND_AMONG, port_ids, host=host)
    ports = records.convert(rows, HostPort, fixed_ips=records.fixed_ips(ctx.tx, rows))
    answer = HostUpdate(
        cursor=f"{agent.id}.{head}",
        complete=since is None,
        networks=_networks(ctx, network_ids & segments.keys(), segments),
        ports=tuple(ports),
        removed_networks=tuple(network_ids - segments.keys()),
        removed_ports=tuple(port_ids - {port.id for port in ports}),
        releases=carriers.releases(ctx.tx, host),
        orders=orders.open_on(ctx, host),
    )
    return answer, None if answer.complete or network_ids else Interest(topics, head)


def take_report(ctx: Context, host: str, report: Report) -> Receipt:
    ctx.caller.require_host(host, AGENT)
    if max(map(len, (report.ports, report.released, report.outcomes))) > MAX_REPORT_ITEMS:
        raise HTTPBadRequest(f"A report's list is over {MAX_REPORT_ITEMS} long. Send it in parts.")
    confirmed = set(report.released)
    leaving = carriers.leaving(ctx.tx, host) if confirmed else ()
    released = [row for row in leaving if row.release_id in confirmed]
    bound = status.bindings_by_id(ctx, {status.plain(each.binding_id) for each in report.ports})
    own = {row.id: row for row in bound if row.host == host}
    ordered = orders.by_order(ctx, host, (status.plain(each.order_id) for each in report.outcomes))
    strays = _strays(ctx, host, report)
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
    news: dict[str, object] = {"heard_at": ctx.tx.seconds}
    if report.strays is not None:
        news["strays"] = [
            replace(stray, moved_from="") for stray in strays
        ]  # It is news only once.
    if report.problems is not None:
        news["problems"] = [status.plain(problem) for problem in report.problems[:_MAX_SHOWN]]
    if not ctx.tx.run(_UPDATE_AGENT, name=host, **news).rowcount:
        raise _not_registered(host)
    return _receipt(ctx)


def _strays(ctx: Context, host: str, report: Report) -> Sequence[Stray]:
    """The last list still counts, as a stray's port may have been made or opened since."""
    if report.strays is None:
        return msgspec.convert(ctx.tx.scalar(_STRAYS, host=host) or (), tuple[Stray, ...])
    return [
        Stray(**{name: status.plain(text) for name, text in asdict(stray).items()})
        for stray in report.strays[:_MAX_SHOWN]
    ]


def _position(cursor: str, agent_id: str, head: int) -> int | None:
    """None for a cursor from another store, from before an eviction, or from the future."""
    issued_to, _, number = cursor.partition(".")
    valid = issued_to == agent_id and number.isdecimal() and len(number) < 20
    return int(number) if valid and int(number) <= head else None


def _networks(
    ctx: Context, ids: Iterable[str], segments: dict[str, Segment]
) -> tuple[HostNetwork, ...]:
    return tuple(records.convert(ctx.tx.all_among(_NETWORKS, ids), HostNetwork, segment=segments))


def _receipt(ctx: Context) -> Receipt:
    return Receipt(heartbeat_seconds=ctx.setup.agent_down_seconds / 3)


def _not_registered(host: str) -> AgentNotFound:
    return AgentNotFound(f"No agent has registered host {shown(host)}. Register it first.")
