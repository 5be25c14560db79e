"""Stores a change and logs it in one step, so that neither happens without the other."""

from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from quantum.core.context import Context
from quantum.db import records
from quantum.db.transaction import Entry
from quantum.model import Change, Network, Port, PortArrived, PortLeft, Subnet

T = TypeVar("T", Network, Subnet, Port)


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
    _log(ctx, "updated", new, _concerning(new) if _wiring(old) != _wiring(new) else None)
    return new


def remove(ctx: Context, record: T) -> None:
    records.remove(ctx.tx, record)
    _log(ctx, "deleted", record)


def moved(ctx: Context, event: PortArrived | PortLeft, binding_id: str) -> None:
    port, text = event.port, msgspec.json.encode(event).decode()
    ctx.tx.entries.append(Entry(text, host_topic(event.host), port.network_id, port.id, binding_id))


def _wiring(record: Network | Subnet | Port) -> tuple[object, ...]:
    """What hosts are told of a record. A change to anything else wakes none of them."""
    if isinstance(record, Port):
        return record.mac_address, record.admin_state_up, record.fixed_ips
    if isinstance(record, Network):
        return record.mtu, record.admin_state_up
    return ()


def _concerning(record: Network | Subnet | Port) -> Entry | None:
    if isinstance(record, Network):
        return Entry(topic=network_topic(record.id), network_id=record.id)
    if isinstance(record, Port) and record.host:
        return Entry(topic=host_topic(record.host), network_id=record.network_id, port_id=record.id)
    return None


def _log(
    ctx: Context,
    action: Literal["created", "updated", "deleted"],
    record: Network | Subnet | Port,
    entry: Entry | None = None,
) -> None:
    event = Change(
        action=action,
        request_id=ctx.request_id,
        network=record if isinstance(record, Network) else None,
        subnet=record if isinstance(record, Subnet) else None,
        port=record if isinstance(record, Port) else None,
    )
    ctx.tx.entries.append((entry or Entry())._replace(event=msgspec.json.encode(event).decode()))
