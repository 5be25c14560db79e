"""Keeps account of which ports are in each group, and of which hosts have them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sqlalchemy import bindparam, delete, insert, text

from quantum.core import bindings, journal
from quantum.core.context import Context
from quantum.core.facts import Edit, Fact, Move
from quantum.core.routing import virtual
from quantum.db.tables.security import group_hosts, members
from quantum.model import Port, filters

_JOIN = insert(members)
_LEAVE = delete(members).where(
    members.c.group_id == bindparam("group_id"), members.c.port_id == bindparam("port_id")
)
# Ports of different networks share no lock, so the count changes in one step.
_COUNT = text("""
    INSERT INTO group_hosts (host, group_id, ports) VALUES (:host, :group_id, :by)
    ON CONFLICT (host, group_id) DO UPDATE SET ports = group_hosts.ports + excluded.ports
    RETURNING ports""")
_FORGET = delete(group_hosts).where(
    group_hosts.c.host == bindparam("host"), group_hosts.c.group_id == bindparam("group_id")
)

Edits = Mapping[str, tuple[Port | None, Port | None]]
"""By id, a port as it was at first and as it is now."""


def follow(ctx: Context, facts: Sequence[Fact]) -> None:
    edits: dict[str, tuple[Port | None, Port | None]] = {}
    moves = [fact for fact in facts if isinstance(fact, Move)]
    for fact in facts:
        match fact:
            case Edit(old=Port() | None as old, new=Port() | None as new) if port := old or new:
                edits[port.id] = (edits[port.id][0] if port.id in edits else old), new
    virtual.follow(ctx, edits.values(), (move.port for move in moves))
    _keep_members(ctx, edits)
    _keep_counts(ctx, edits, moves)


def _groups(port: Port | None) -> set[str]:
    return set(port.security_groups if port else ())


def _addresses(port: Port | None) -> object:
    return port and (port.fixed_ips, port.allowed_address_pairs)


def _prefixes(port: Port) -> str:
    addresses = [fixed.ip_address for fixed in port.fixed_ips]
    addresses += (pair.ip_address for pair in port.allowed_address_pairs)
    return " ".join(filters.member("", port.id, addresses).prefixes)


def _keep_members(ctx: Context, edits: Edits) -> None:
    left, joined = [], []
    for id, (old, new) in edits.items():
        had, has = _groups(old), _groups(new)
        for group_id in had ^ has if _addresses(old) == _addresses(new) else had | has:
            key = {"group_id": group_id, "port_id": id}
            if group_id in had:
                left.append(key)
            if new and group_id in has:
                joined.append({**key, "prefixes": _prefixes(new)})
            journal.tell_member(ctx, group_id, id)
    ctx.tx.run_many(_LEAVE, left)
    ctx.tx.run_many(_JOIN, joined)


def _keep_counts(ctx: Context, edits: Edits, moves: Sequence[Move]) -> None:
    """As if each port moved with the groups that it had at first, and then changed them."""
    changes: Counter[tuple[str, str]] = Counter()
    for move in moves:
        old, new = edits.get(move.port.id, (move.port, None))
        for group_id in _groups(old or new):
            changes[move.host, group_id] += 1 if move.arrived else -1
    for id, (old, new) in edits.items():
        if old and new and (differ := _groups(old) ^ _groups(new)):
            for host in bindings.of_port(ctx, id):
                for group_id in differ:
                    changes[host, group_id] += 1 if group_id in new.security_groups else -1
    for (host, group_id), by in sorted(changes.items()):
        count = ctx.tx.scalar(_COUNT, host=host, group_id=group_id, by=by) if by else None
        if count == 0:
            ctx.tx.run(_FORGET, host=host, group_id=group_id)
        if count in (0, by):
            journal.tell_group(ctx, host, group_id)
