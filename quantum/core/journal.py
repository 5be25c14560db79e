"""Stores a change and logs it in one step, so that neither happens without the other."""

from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core.context import Context
from quantum.db import changelog, records
from quantum.db.tables import bindings
from quantum.db.transaction import Entry
from quantum.model import Change, Network, Port, PortArrived, PortLeft, Subnet

T = TypeVar("T", Network, Subnet, Port)

_HOSTS_OF = select(bindings.c.host).where(bindings.c.port_id == bindparam("port_id"))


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
    return f"network:{network_id}"


def add(ctx: Context, record: T) -> T:
    records.add(ctx.tx, record)
    _log(ctx, "created", record)
    return record


def change(ctx: Context, old: T, new: T) -> T:
    """Store `new` as the next revision, unless nothing differs."""
    if new == old:
        return old
    new = replace(new, revision_number=old.revision_number + 1, updated_at=ctx.tx.now)
    records.change(ctx.tx, old, new)
    _log(ctx, "updated", new)
    if _wiring(old) != _wiring(new):
        if isinstance(new, Port):
            for row in ctx.tx.all(_HOSTS_OF, port_id=new.id):
                tell_host(ctx, row.host, new.network_id, new.id)
        else:
            ctx.tx.entries.append(Entry(topic=network_topic(new.id), network_id=new.id))
    return new


def remove(ctx: Context, record: T) -> None:
    records.remove(ctx.tx, record)
    _log(ctx, "deleted", record)


def moved(ctx: Context, event: PortArrived | PortLeft, binding_id: str) -> None:
    port, text = event.port, msgspec.json.encode(event).decode()
    ctx.tx.entries.append(Entry(text, host_topic(event.host), port.network_id, port.id, binding_id))


def tell_host(ctx: Context, host: str, network_id: str, port_id: str) -> None:
    """Wake a host, and whoever waits on the port, for a change that is no event."""
    ctx.tx.entries.append(Entry(None, host_topic(host), network_id, port_id))


def wake_host(ctx: Context, host: str) -> None:
    ctx.tx.entries.append(Entry(topic=host_topic(host)))


def tell_waiters(ctx: Context, port_id: str) -> None:
    ctx.tx.entries.append(Entry(port_id=port_id))


def _wiring(record: Network | Subnet | Port) -> tuple[object, ...]:
    """What hosts are told of a record. A change to anything else wakes none of them."""
    if isinstance(record, Port):
        return record.host, record.mac_address, record.admin_state_up, record.fixed_ips
    if isinstance(record, Network):
        return record.mtu, record.admin_state_up
    return ()


def _log(
    ctx: Context,
    action: Literal["created", "updated", "deleted"],
    record: Network | Subnet | Port,
) -> None:
    event = Change(
        action=action,
        request_id=ctx.request_id,
        network=record if isinstance(record, Network) else None,
        subnet=record if isinstance(record, Subnet) else None,
        port=record if isinstance(record, Port) else None,
    )
    ctx.tx.entries.append(
        Entry(msgspec.json.encode(event).decode(), port_id=record.id if event.port else None)
    )
