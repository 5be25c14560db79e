"""What a host is told of groups: the rules of those that it uses, and their remotes' members."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import journal
from quantum.core.context import Context
from quantum.core.security import store
from quantum.core.security.meanings import normalised
from quantum.db import records
from quantum.db.tables import ports
from quantum.db.tables.security import group_hosts, members, rules
from quantum.db.transaction import Rows
from quantum.model import filters
from quantum.model.filters import Group, Member
from quantum.model.hoststate import HostUpdate

_USED = (
    select(group_hosts.c.group_id, rules.c.remote_group_id)
    .outerjoin_from(
        group_hosts,
        rules,
        (rules.c.security_group_id == group_hosts.c.group_id) & (rules.c.remote_group_id > ""),
    )
    .where(group_hosts.c.host == bindparam("host"))
    .distinct()
)
_PORTS = select(*ports.c["id", "security_groups", "allowed_address_pairs"])
_PORTS_AMONG = _PORTS.where(ports.c.id.in_(bindparam("ids")))
_PORTS_IN = _PORTS.where(
    ports.c.id.in_(select(members.c.port_id).where(members.c.group_id.in_(bindparam("ids"))))
)

Used = Mapping[str, Collection[str]]
"""Each group that a host's ports are in, and the groups that its rules name."""


def used_on(ctx: Context, host: str) -> Used:
    used: defaultdict[str, list[str]] = defaultdict(list)
    for group_id, remote in ctx.tx.all(_USED, host=host):
        used[group_id] += [remote] if remote else []
    return dict(used)


def topics(used: Used) -> set[str]:
    return {*map(journal.rules_topic, used), *map(journal.members_topic, _remotes(used))}


def add_to(ctx: Context, update: HostUpdate, host: str, used: Used, touched: Rows) -> HostUpdate:
    own, named = journal.host_topic(host), _remotes(used)
    by_topic = {journal.rules_topic(id): id for id in used}
    come_or_gone = {row.group_id for row in touched if row.topic == own and row.group_id}
    fresh = set(used) if update.complete else come_or_gone & used.keys()
    revised = [row for row in touched if row.topic in by_topic]
    renewed = {remote for id in fresh for remote in used[id]}
    renewed |= {row.group_id for row in revised} & named
    keys = {
        (row.group_id, row.port_id)
        for row in touched
        if row.port_id and row.group_id and row.group_id not in renewed
    }
    whole = _members(ctx, ctx.tx.all_among(_PORTS_IN, renewed), renewed)
    some = _members(ctx, ctx.tx.all_among(_PORTS_AMONG, {id for _, id in keys}), named)
    given = store.rules_of(ctx, fresh | {by_topic[row.topic] for row in revised})
    return replace(
        update,
        groups=tuple(Group(id=id, rules=tuple(map(normalised, its))) for id, its in given.items()),
        removed_groups=tuple(come_or_gone - used.keys()),
        members=(*whole.values(), *(some[key] for key in keys & some.keys())),
        removed_members=tuple(keys - some.keys()),
        renewed_members=tuple(renewed),
    )


def _remotes(used: Used) -> set[str]:
    return {remote for remotes in used.values() for remote in remotes}


def _members(ctx: Context, rows: Rows, group_ids: set[str]) -> dict[filters.MemberKey, Member]:
    fixed_ips = records.fixed_ips(ctx.tx, rows)
    found = {}
    for row in rows:
        addresses = [fixed.ip_address for fixed in fixed_ips[row.id]]
        addresses += (pair["ip_address"] for pair in row.allowed_address_pairs)
        for group_id in group_ids.intersection(row.security_groups):
            found[group_id, row.id] = filters.member(group_id, row.id, addresses)
    return found
