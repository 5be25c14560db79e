"""Puts a service's port on the hosts that run the service.

It has a binding on each. So those hosts carry its segment, listeners hear of it, and its VLAN is
not reused under it, all just as for a guest's port.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from quantum.core import bindings, journal, status
from quantum.core.context import Context
from quantum.core.macs import free_mac
from quantum.core.owned import stamped
from quantum.db import records, tables
from quantum.db.transaction import AnyRow
from quantum.model import Port
from quantum.model.hoststate import Role

_table = tables.bindings
_ON_HOST = select(_table).where(
    _table.c.port_id == bindparam("port_id"), _table.c.host == bindparam("host")
)
_UPDATE = update(_table).where(_table.c.id == bindparam("key"))


def new_port(ctx: Context, network_id: str, **fields: Any) -> Port:
    """A service's port, not yet stored."""
    mac = free_mac(ctx, network_id, None)
    return Port(
        **stamped(ctx, fields),
        network_id=network_id,
        mac_address=mac,
        status_reason=status.NOT_PLACED,
    )


def on_host(ctx: Context, port_id: str, host: str) -> AnyRow | None:
    return ctx.tx.first(_ON_HOST, port_id=port_id, host=host)


def attach(
    ctx: Context,
    port: Port,
    host: str,
    role: Role,
    *,
    central: bool = False,
    segment_id: str | None = None,
) -> None:
    """It can be repeated. Raises `BindingFailed`, having changed nothing, if the host cannot."""
    ctx.lock_networks(port.network_id)
    row = on_host(ctx, port.id, host)
    if row is None:
        there = replace(port, host=host)
        binding = bindings.decide(ctx, there, is_there=True, segment_id=segment_id)
        bindings.arrive(ctx, port, host, binding, role=role, central=central)
        _refresh(ctx, port.id)
    elif (row.role, row.central) != (role, central):
        ctx.tx.run(_UPDATE, key=row.id, role=role, central=central)
        journal.tell_host(ctx, host, port.network_id, port.id)
        journal.renew_on(ctx, host, port.network_id)


def detach(ctx: Context, port: Port, host: str) -> None:
    ctx.lock_networks(port.network_id)
    if row := on_host(ctx, port.id, host):
        bindings.leave(ctx, port, row)
        _refresh(ctx, port.id)


def hosts_of(ctx: Context, port_id: str) -> Mapping[str, bool]:
    """Each host that has the port, and whether it is central there."""
    return {host: row.central for host, row in bindings.of_port(ctx, port_id).items()}


def _refresh(ctx: Context, port_id: str) -> None:
    status.refresh_service(ctx, records.port(ctx.tx, port_id))
