"""Security groups and their rules, as a project sees them."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import Any

from msgspec.structs import replace
from sqlalchemy import bindparam, false, select, true

from quantum.core import journal
from quantum.core.access import SERVER, Caller, Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import Boolean, Choice, Dictionary, Kind, ListOf, Nullable, Text
from quantum.core.owned import OWNED_FIELDS, OwnedResource, owned_filters, stamped
from quantum.core.security import store
from quantum.core.security.meanings import Ethertype, PortNumber, Prefix, Protocol
from quantum.db import records
from quantum.db.tables.security import groups, rules
from quantum.db.transaction import Rows
from quantum.errors import (
    InvalidInput,
    SecurityGroupCannotRemoveDefault,
    SecurityGroupCannotUpdateDefault,
    SecurityGroupDefaultAlreadyExists,
    SecurityGroupNotFound,
    SecurityGroupRuleNotFound,
)
from quantum.model import SecurityGroup, SecurityGroupRule
from quantum.model.security import MOST_RULES

_GROUPS_OWNERS = select(groups.c.project_id).where(groups.c.id.in_(bindparam("ids")))
_RULES_OWNERS = (
    select(groups.c.project_id)
    .join_from(rules, groups, groups.c.id == rules.c.security_group_id)
    .where(rules.c.id.in_(bindparam("ids")))
)
_ICMP_IN_IPV6 = {"icmp": "ipv6-icmp", "icmpv6": "ipv6-icmp", "1": "58"}
_NULL_IF_EMPTY = ("remote_group_id", "remote_ip_prefix", "remote_address_group_id")


def _given(name: str, kind: Kind, **options: Any) -> Field:
    return Field(name, kind, create=Who.ANYONE, **options)


def _always(name: str, value: bool, **options: Any) -> Field:
    def where(ctx: Context, texts: Sequence[str]) -> Clause:
        return true() if value in (Boolean().check(name, text) for text in texts) else false()

    return Field(name, Boolean(), get=lambda group: value, where=where, **options)


def _normalized_cidr(rule: SecurityGroupRule) -> str | None:
    return rule.remote_ip_prefix and str(ip_network(rule.remote_ip_prefix, strict=False))


class Rules(OwnedResource[SecurityGroupRule]):
    name = "security_group_rule"
    table = rules
    not_found = SecurityGroupRuleNotFound
    verbs = ("create", "delete")
    filters = owned_filters(rules)
    fields = (
        *(field for field in OWNED_FIELDS if field.name not in ("name", "description")),
        _given("description", Nullable(Text(), ""), default=""),
        # As in Neutron, what is no id is a group that is not found.
        _given("security_group_id", Text(), required=True),
        _given("direction", Choice(("ingress", "egress")), required=True),
        _given("ethertype", Ethertype()),
        _given("protocol", Protocol()),
        _given("port_range_min", Nullable(PortNumber(0, 65535))),
        _given("port_range_max", Nullable(PortNumber(0, 65535))),
        _given("remote_ip_prefix", Nullable(Prefix())),
        _given("remote_group_id", Nullable(Text())),
        _given("remote_address_group_id", Nullable(Text()), get=lambda rule: None),
        Field("normalized_cidr", Nullable(Prefix()), get=_normalized_cidr),
    )

    def check_new(self, caller: Caller, body: Any) -> Values:
        if isinstance(body, dict):
            body = {k: v for k, v in body.items() if not (k in _NULL_IF_EMPTY and v == "")}
        return super().check_new(caller, body)

    def load(self, ctx: Context, rows: Rows) -> Sequence[SecurityGroupRule]:
        return records.convert(rows, SecurityGroupRule)

    def seen_by_project(self) -> Clause:
        """An admin may give a rule to another project than its group's. The group's owner rules."""
        return rules.c.security_group_id.in_(select(groups.c.id).where(GROUPS.seen_by_project()))

    def authorize(self, ctx: Context, record: SecurityGroupRule) -> None:
        owner = GROUPS.find_row(ctx, record.security_group_id).project_id
        ctx.caller.require_owner(owner, f"change or delete this {self.name}")

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        ids = {id} if id else {values["security_group_id"] for values in items}
        owners = ctx.tx.all_among(_RULES_OWNERS if id else _GROUPS_OWNERS, ids)
        store.lock(ctx, *(row.project_id for row in owners))

    def create(self, ctx: Context, values: Values) -> SecurityGroupRule:
        group = GROUPS.find_row(ctx, values["security_group_id"])
        values = stamped(ctx, {"project_id": group.project_id, **values})
        if values.pop("remote_address_group_id", None):
            raise InvalidInput.because("there are no address groups. Use remote_ip_prefix")
        rule = SecurityGroupRule(**values)
        if rule.ethertype == "IPv6" and rule.protocol in _ICMP_IN_IPV6:
            rule = replace(rule, protocol=_ICMP_IN_IPV6[rule.protocol])
        return store.add_rule(ctx, rule, group.project_id)

    def update(self, ctx: Context, record: SecurityGroupRule, values: Values) -> SecurityGroupRule:
        """Only its tags can change."""
        return journal.change(ctx, record, replace(record, **values))

    def delete(self, ctx: Context, record: SecurityGroupRule) -> None:
        store.remove_rule(ctx, record)


RULES = Rules()


class Groups(OwnedResource[SecurityGroup]):
    name = "security_group"
    table = groups
    not_found = SecurityGroupNotFound
    filters = owned_filters(groups)
    fields = (
        *OWNED_FIELDS,
        _always("stateful", True, create=Who.ANYONE, update=Who.ANYONE),
        _always("shared", False),
        Field(
            "security_group_rules",
            ListOf(Dictionary(), MOST_RULES),
            shows=[RULES],
            get=lambda group: RULES.view(SERVER, group.rules),
        ),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[SecurityGroup]:
        found = store.rules_of(ctx, [row.id for row in rows])
        return records.convert(rows, SecurityGroup, rules=found)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if id:
            store.lock(ctx, *(row.project_id for row in ctx.tx.all_among(_GROUPS_OWNERS, [id])))

    def create(self, ctx: Context, values: Values) -> SecurityGroup:
        group = SecurityGroup(**stamped(ctx, _stateful(values)))
        _check_name(group.name)
        store.add_group(ctx, group)
        return self.find(ctx, group.id)

    def update(self, ctx: Context, record: SecurityGroup, values: Values) -> SecurityGroup:
        old = replace(record, rules=())
        new = replace(old, **_stateful(values))
        if new.name != old.name:
            if old.default_of:
                raise SecurityGroupCannotUpdateDefault(
                    "Updating default security group not allowed. Leave its name as it is."
                )
            _check_name(new.name)
        return replace(journal.change(ctx, old, new), rules=record.rules)

    def delete(self, ctx: Context, record: SecurityGroup) -> None:
        if record.default_of and not ctx.caller.is_admin:
            raise SecurityGroupCannotRemoveDefault(
                "Insufficient rights for removing default security group. "
                "Delete its rules instead, or ask an admin."
            )
        store.remove_group(ctx, replace(record, rules=()))


def _stateful(values: Values) -> Values:
    if not values.get("stateful", True):
        raise InvalidInput.because("every security group is stateful. Leave stateful out")
    return {key: value for key, value in values.items() if key != "stateful"}


def _check_name(name: str) -> None:
    if name.lower() == store.DEFAULT:
        raise SecurityGroupDefaultAlreadyExists(
            "Default security group already exists. Choose another name."
        )


GROUPS = Groups()
