"""Makes and removes groups and rules, and tells the hosts that use them.

One lock covers all of a project's groups, as no rule or port names another project's. A port takes
no such lock: it holds its groups' rows, which a deletion waits for.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import astuple, replace
from sqlalchemy import bindparam, or_, select

from quantum.core import journal
from quantum.core.access import SERVER
from quantum.core.context import Context
from quantum.core.facts import Edit
from quantum.core.owned import stamped
from quantum.core.security.meanings import normalised
from quantum.db import records
from quantum.db.tables.security import groups, members, rules
from quantum.errors import (
    DuplicateSecurityGroupRuleInPost,
    SecurityGroupInUse,
    SecurityGroupNotFound,
    SecurityGroupRuleExists,
)
from quantum.model import SecurityGroup, SecurityGroupRule

DEFAULT = "default"

_BY_ID = select(groups).where(groups.c.id == bindparam("id"))
_DOOMED = _BY_ID.with_for_update()
_HELD = select(groups.c.id).with_for_update(read=True, key_share=True)
_OWN = _HELD.where(groups.c.id.in_(bindparam("ids")), groups.c.project_id == bindparam("project"))
_DEFAULT = select(groups.c.id).where(groups.c.default_of == bindparam("project"))
_HELD_DEFAULT = _HELD.where(groups.c.default_of == bindparam("project"))
_A_MEMBER = select(members.c.port_id).where(members.c.group_id == bindparam("id")).limit(1)
_IN_GROUP = rules.c.security_group_id == bindparam("id")
_ALIKE = select(rules.c.id).where(_IN_GROUP, rules.c.meaning == bindparam("meaning"))
_NAMING = select(rules.c.id).where(_IN_GROUP, rules.c.remote_group_id == bindparam("remote"))
_MENTIONING = select(rules).where(or_(_IN_GROUP, rules.c.remote_group_id == bindparam("id")))
_RULES_OF = (
    select(rules)
    .where(rules.c.security_group_id.in_(bindparam("ids")))
    .order_by(rules.c.created_at, rules.c.meaning)
)


def lock(ctx: Context, *project_ids: str) -> None:
    ctx.tx.lock(*(f"groups:{id}" for id in project_ids))


def rules_of(ctx: Context, group_ids: Collection[str]) -> dict[str, list[SecurityGroupRule]]:
    found: dict[str, list[SecurityGroupRule]] = {id: [] for id in group_ids}
    for rule in records.convert(ctx.tx.all_among(_RULES_OF, group_ids), SecurityGroupRule):
        found[rule.security_group_id].append(rule)
    return found


def hold(ctx: Context, project_id: str, ids: Iterable[str]) -> None:
    """Refuse any that is not the project's, and keep the others from being deleted meanwhile."""
    wanted = set(ids)
    for id in wanted - {row.id for row in ctx.tx.all_among(_OWN, wanted, project=project_id)}:
        raise SecurityGroupNotFound(
            f"Security group {id[:80]} does not exist in project {project_id}. "
            "List that project's security_groups to see their ids."
        )


def has_default(ctx: Context, project_id: str) -> bool:
    return ctx.tx.first(_DEFAULT, project=project_id) is not None


def default_of(ctx: Context, project_id: str) -> str:
    """The id of a project's default group, which is made if need be, and held."""
    if not (id := ctx.tx.scalar(_HELD_DEFAULT, project=project_id)):
        lock(ctx, project_id)
        id = ctx.tx.scalar(_HELD_DEFAULT, project=project_id)
    if id:
        return str(id)
    fields = {"project_id": project_id, "name": DEFAULT, "description": "Default security group"}
    group = SecurityGroup(**stamped(ctx.acting_as(SERVER), fields), default_of=project_id)
    with ctx.tally.excused():  # Without it, the project could make no port.
        add_group(ctx, group)
    return group.id


def add_group(ctx: Context, group: SecurityGroup) -> None:
    """With its first rules: all may leave and, in a default group, its members may come in."""
    journal.add(ctx, group)
    remotes = {"egress": None, "ingress": group.id} if group.default_of else {"egress": None}
    for direction, remote in remotes.items():
        for ethertype in ("IPv4", "IPv6"):
            rule = SecurityGroupRule(
                **stamped(ctx.acting_as(SERVER), {"project_id": group.project_id}),
                security_group_id=group.id,
                direction=direction,
                ethertype=ethertype,
                remote_group_id=remote,
            )
            journal.add(ctx, _with_meaning(rule))


def remove_group(ctx: Context, group: SecurityGroup) -> None:
    """Other groups' rules that name it go too."""
    ctx.tx.run(_DOOMED, id=group.id)
    if port_id := ctx.tx.scalar(_A_MEMBER, id=group.id):
        raise SecurityGroupInUse(
            f"Security Group {group.id} in use. Take it off its ports first, such as {port_id}."
        )
    found = records.convert(ctx.tx.all(_MENTIONING, id=group.id), SecurityGroupRule)
    for rule in found:
        journal.remove(ctx, rule)
    for id in sorted({rule.security_group_id for rule in found} - {group.id}):
        _revise(ctx, id)
    journal.remove(ctx, group)


def add_rule(ctx: Context, rule: SecurityGroupRule, groups_owner: str) -> SecurityGroupRule:
    rule, id, remote = _with_meaning(rule), rule.security_group_id, rule.remote_group_id
    hold(ctx, groups_owner, [remote] if remote else [])
    if twin := ctx.tx.scalar(_ALIKE, id=id, meaning=rule.meaning):
        if any(isinstance(f, Edit) and f.new and f.new.id == twin for f in ctx.facts):
            raise DuplicateSecurityGroupRuleInPost(
                "Duplicate Security Group Rule in POST. Give each rule once."
            )
        # Clients take the id from the message's end.
        raise SecurityGroupRuleExists(f"Security group rule already exists. Rule id is {twin}.")
    is_news = remote and not ctx.tx.first(_NAMING, id=id, remote=remote)
    journal.add(ctx, rule)
    _revise(ctx, id, new_remote=remote if is_news else None)
    return rule


def remove_rule(ctx: Context, rule: SecurityGroupRule) -> None:
    journal.remove(ctx, rule)
    _revise(ctx, rule.security_group_id)


def _with_meaning(rule: SecurityGroupRule) -> SecurityGroupRule:
    _id, *parts = astuple(normalised(rule))
    return replace(rule, meaning=" ".join(map(str, parts)))


def _revise(ctx: Context, id: str, new_remote: str | None = None) -> None:
    [group] = records.convert(ctx.tx.all(_BY_ID, id=id), SecurityGroup)
    journal.change(ctx, group, replace(group, revision_number=group.revision_number + 1))
    journal.tell_rules(ctx, id, new_remote)
