"""Stores routing's ports, with a copy of what nothing else may change in them."""

import msgspec
from sqlalchemy import bindparam, delete, insert, select, update

from quantum.core import journal, teardown
from quantum.core.context import Context
from quantum.core.security.port_fields import without_security
from quantum.db import records
from quantum.db.tables.routing import router_ports
from quantum.model import FixedIp, Port

INTERFACE, GATEWAY, EDGE, FLOATING = OWNERS = (
    "network:router_interface",
    "network:router_gateway",
    "network:floatingip_agent_gateway",
    "network:floatingip",
)

_c = router_ports.c
_OF_PORT = select(router_ports).where(_c.port_id == bindparam("id"))
_EDGE = select(_c.port_id).where(
    _c.network_id == bindparam("network_id"), _c.edge_of == bindparam("host")
)
_INSERT = insert(router_ports)
_UPDATE = update(router_ports).where(_c.port_id == bindparam("key"))
_DELETE = delete(router_ports).where(_c.port_id == bindparam("id"))


class Claim(msgspec.Struct, frozen=True):
    device_owner: str
    device_id: str
    fixed_ips: tuple[FixedIp, ...]


def as_it_is(port: Port) -> Claim:
    return Claim(port.device_owner, port.device_id, port.fixed_ips)


def of_port(ctx: Context, port_id: str) -> Claim | None:
    return next(iter(records.convert(ctx.tx.all(_OF_PORT, id=port_id), Claim)), None)


def edge(ctx: Context, network_id: str, host: str) -> Port | None:
    id = ctx.tx.scalar(_EDGE, network_id=network_id, host=host)
    return records.port(ctx.tx, id) if id else None


def add(ctx: Context, new: Port, *, old: Port | None = None, edge_of: str | None = None) -> Port:
    """Store a new port or, given what it was, take over a user's."""
    place = {"port_id": new.id, "network_id": new.network_id, "edge_of": edge_of}
    ctx.tx.run(_INSERT, **place, **msgspec.structs.asdict(as_it_is(new)))
    return journal.change(ctx, old, without_security(new)) if old else journal.add(ctx, new)


def change(ctx: Context, old: Port, new: Port) -> Port:
    ctx.tx.run(_UPDATE, key=new.id, fixed_ips=new.fixed_ips)
    return journal.change(ctx, old, new)


def forget(ctx: Context, port_id: str) -> None:
    ctx.tx.run(_DELETE, id=port_id)


def remove(ctx: Context, port_id: str) -> None:
    forget(ctx, port_id)
    teardown.remove_port(ctx, records.port(ctx.tx, port_id))
