"""What a host is told of groups: the rules of those that it uses, and their remotes' members."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import journal
from quantum.core.context import Context
from quantum.core.security import store
from quantum.core.security.meanings import normalised
from quantum.db.tables.security import group_hosts, members, rules
from quantum.db.transaction import Rows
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
_MEMBERS_OF = select(members).where(members.c.group_id.in_(bindparam("ids")))
_MEMBERS_AMONG = select(members).where(
    members.c.group_id == bindparam("group_id"), members.c.port_id.in_(bindparam("ids"))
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


def may_have_changed(host: str, used: Used, touched: Rows) -> bool:
    """Whether `used_on` could now give something else."""
    return bool(_come_or_gone(host, touched) or _revised(used, touched))


def add_to(ctx: Context, update: HostUpdate, host: str, used: Used, touched: Rows) -> HostUpdate:
    come_or_gone, revised = _come_or_gone(host, touched), _revised(used, touched)
    fresh = set(used) if update.complete else come_or_gone & used.keys()
    renewed = {remote for id in fresh for remote in used[id]}
    if revised:
        renewed |= {remote for _, remote in revised} & _remotes(used)
    changed = defaultdict(set)
    for row in touched:
        if row.port_id and row.group_id and row.group_id not in renewed:
            changed[row.group_id].add(row.port_id)
    rows, gone = list(ctx.tx.all_among(_MEMBERS_OF, renewed)), []
    for id, port_ids in changed.items():
        rows += (found := ctx.tx.all_among(_MEMBERS_AMONG, port_ids, group_id=id))
        gone += [(id, port_id) for port_id in port_ids - {row.port_id for row in found}]
    given = store.rules_of(ctx, fresh | {id for id, _ in revised})
    return replace(
        update,
        groups=tuple(Group(id=id, rules=tuple(map(normalised, its))) for id, its in given.items()),
        removed_groups=tuple(come_or_gone - used.keys()),
        members=tuple(
            Member(group_id=id, port_id=port_id, prefixes=tuple(prefixes.split()))
            for id, port_id, prefixes in rows
        ),
        removed_members=tuple(gone),
        renewed_members=tuple(renewed),
    )


def _come_or_gone(host: str, touched: Rows) -> set[str]:
    own = journal.host_topic(host)
    return {row.group_id for row in touched if row.topic == own and row.group_id}


def _revised(used: Used, touched: Rows) -> list[tuple[str, str]]:
    """Each group whose rules have changed, with any remote that they have newly named."""
    named = ((row.topic.partition(":")[2], row) for row in touched)
    return [
        (id, r.group_id) for id, r in named if id in used and r.topic == journal.rules_topic(id)
    ]


def _remotes(used: Used) -> set[str]:
    return {remote for remotes in used.values() for remote in remotes}
