"""Stores a change and logs it in one step, so that neither happens without the other."""

from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, select

from quantum.core import history
from quantum.core.context import Context
from quantum.core.facts import Edit, Move
from quantum.db import changelog, records
from quantum.db.tables import bindings
from quantum.db.transaction import Entry
from quantum.model import (
    Change,
    FloatingIp,
    Network,
    Port,
    PortArrived,
    PortLeft,
    Router,
    Subnet,
    TargetReady,
)
from quantum.model.hoststate import Endpoint, HostSubnet
from quantum.model.resources import Owned
from quantum.model.security import SecurityGroup, SecurityGroupRule

T = TypeVar("T", bound=Owned)

_HOSTS_OF = select(bindings.c.host).where(bindings.c.port_id == bindparam("port_id"))
_EVENT_FIELD: dict[type[Owned], str] = {
    Network: "network",
    Subnet: "subnet",
    Port: "port",
    Router: "router",
    FloatingIp: "floating_ip",
    SecurityGroup: "security_group",
    SecurityGroupRule: "security_group_rule",
}
# What hosts are told of each kind of record. A change to anything else wakes none of them.
_TOLD: dict[type[Owned], tuple[str, ...]] = {
    Network: ("mtu", "admin_state_up", "dns_domain"),
    Subnet: (*HostSubnet.__struct_fields__, "segment_id", "distributed"),
    Port: (
        *Endpoint.__struct_fields__,
        "host",
        "device_owner",
        "interface_id",
        "port_security_enabled",
        "security_groups",
    ),
}


class Interest(NamedTuple):
    """What to wait for: a change on one of these topics, later than this one."""

    topics: frozenset[str]
    after: int


def interest_in(ctx: Context, *port_ids: str) -> Interest:
    """Any later change to these ports, their bindings or their VIFs. For a reader's snapshot."""
    return Interest(frozenset(port_ids), changelog.head(ctx.tx))


def host_topic(host: str) -> str:
    return f"host:{host}"


def network_topic(network_id: str) -> str:
    """For every host that carries the network."""
    return f"network:{network_id}"


def peers_topic(network_id: str) -> str:
    """For the hosts that must know even its nameless ports."""
    return f"peers:{network_id}"


def rules_topic(group_id: str) -> str:
    """For the hosts that have a port in the security group."""
    return f"rules:{group_id}"


def members_topic(group_id: str) -> str:
    """For the hosts that have a rule which names it as its remote."""
    return f"members:{group_id}"


def add(ctx: Context, record: T) -> T:
    records.add(ctx.tx, record)
    _log(ctx, "created", None, record)
    return record


def change(ctx: Context, old: T, new: T) -> T:
    """Store `new` as the next revision, unless nothing differs."""
    if new == old:
        return old
    new = replace(new, revision_number=old.revision_number + 1, updated_at=ctx.tx.now)
    history.note(ctx, old, new)
    records.change(ctx.tx, old, new)
    _log(ctx, "updated", old, new)
    if isinstance(new, Port) and _concerns_hosts(old, new):
        for row in ctx.tx.all(_HOSTS_OF, port_id=new.id):
            tell_host(ctx, row.host, new.network_id, new.id)
    return new


def remove(ctx: Context, record: Owned) -> None:
    history.note(ctx, record, None)
    records.remove(ctx.tx, record)
    _log(ctx, "deleted", record, None)


def moved(ctx: Context, move: Move, binding_id: str) -> None:
    port = move.port
    place: dict[str, Any] = {"port": port, "host": move.host, "segment": move.segment}
    event = (
        PortArrived(**place, first=move.alone, request_id=ctx.request_id)
        if move.arrived
        else PortLeft(**place, last=move.alone, request_id=ctx.request_id)
    )
    topic = host_topic(move.host)
    ctx.tx.entries.append(Entry(_text(event), topic, port.network_id, port.id, binding_id))
    if move.alone or move.role != "guest":
        renew_on(ctx, move.host, port.network_id)
    tell_peers(ctx, port)
    ctx.facts.append(move)


def target_ready(ctx: Context, port: Port, host: str) -> None:
    event = TargetReady(port=port, host=host, request_id=ctx.request_id)
    ctx.tx.entries.append(Entry(_text(event), port_id=port.id))


def tell_host(ctx: Context, host: str, network_id: str, port_id: str) -> None:
    """Wake a host, and whoever waits on the port, for a change that is no event."""
    ctx.tx.entries.append(Entry(None, host_topic(host), network_id, port_id))


def tell_router(ctx: Context, host: str, router_id: str) -> None:
    """Give a host a router afresh, or tell it that it no longer runs that one."""
    ctx.tx.entries.append(Entry(topic=host_topic(host), router_id=router_id))


def tell_group(ctx: Context, host: str, group_id: str) -> None:
    """A host has its first port in a security group, or has lost its last."""
    ctx.tx.entries.append(Entry(topic=host_topic(host), group_id=group_id))


def tell_rules(ctx: Context, group_id: str, new_remote: str | None) -> None:
    """A group's rules have changed. Its hosts are given every member of `new_remote`."""
    ctx.tx.entries.append(Entry(topic=rules_topic(group_id), group_id=new_remote))


def tell_member(ctx: Context, group_id: str, port_id: str) -> None:
    ctx.tx.entries.append(Entry(topic=members_topic(group_id), group_id=group_id, port_id=port_id))


def tell_peers(ctx: Context, port: Port) -> None:
    ctx.tx.entries.append(Entry(None, _topic_of(port), port.network_id, port.id))


def renew(ctx: Context, network_id: str) -> None:
    """Give a network afresh to every host that carries it."""
    ctx.tx.entries.append(Entry(topic=network_topic(network_id), network_id=network_id))


def renew_on(ctx: Context, host: str, network_id: str) -> None:
    ctx.tx.entries.append(Entry(topic=host_topic(host), network_id=network_id))


def wake_host(ctx: Context, host: str) -> None:
    ctx.tx.entries.append(Entry(topic=host_topic(host)))


def tell_waiters(ctx: Context, port_id: str) -> None:
    ctx.tx.entries.append(Entry(port_id=port_id))


def _topic_of(port: Port, was_named: bool = False) -> str:
    return (network_topic if port.dns_name or was_named else peers_topic)(port.network_id)


def _concerns_hosts(old: Owned | None, new: Owned | None) -> bool:
    if old is None or new is None:
        return True
    return any(getattr(old, name) != getattr(new, name) for name in _TOLD.get(type(new), ()))


def _associated(ctx: Context, *versions: Owned | None) -> tuple[Port, ...]:
    was, now = (
        (each.port_id, each.fixed_ip_address) if isinstance(each, FloatingIp) else (None, None)
        for each in versions
    )
    ids = () if was == now else filter(None, {was[0], now[0]})
    return tuple(records.ports_by_id(ctx.tx, ids).values())


def _text(event: object) -> str:
    return msgspec.json.encode(event).decode()


def _log(
    ctx: Context,
    action: Literal["created", "updated", "deleted"],
    old: Owned | None,
    new: Owned | None,
) -> None:
    record = new or old
    assert record
    ctx.facts.append(Edit(old, new))
    ctx.tally.note(old, new)
    told, entry = _concerns_hosts(old, new), Entry()
    details: dict[str, Any] = {_EVENT_FIELD[type(record)]: record}
    if old and new:
        details["earlier"] = {k: was for k, was in asdict(old).items() if was != getattr(new, k)}
    if isinstance(record, FloatingIp):
        details["associated"] = _associated(ctx, old, new)
    if isinstance(record, Port):
        before = old if isinstance(old, Port) else None
        had = before.fixed_ips if before else ()
        details["new_addresses"] = tuple(fixed for fixed in record.fixed_ips if fixed not in had)
        topic = _topic_of(record, bool(before and before.dns_name)) if told else None
        entry = Entry(None, topic, record.network_id, record.id)
    elif told and isinstance(record, Subnet):
        renew(ctx, record.network_id)
    elif told and action == "updated" and isinstance(record, Network):
        renew(ctx, record.id)
    event = Change(action=action, request_id=ctx.request_id, **details)
    ctx.tx.entries.append(entry._replace(event=_text(event)))
