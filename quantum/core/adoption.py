"""Binds ports to where their guests turn up, though nobody asked.

An agent only says what it sees. The server binds an unbound port if an admin has opened its
network to adoption, and moves a bound one only between hosts that the agent's own token names.
It also binds a port into which v1 has plugged the interface that was seen.
"""

import logging
from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import bindparam, or_, select

from quantum.core import bindings, orders
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import interfaces, ports
from quantum.errors import BindingFailed
from quantum.model import Port
from quantum.model.hoststate import Stray

log = logging.getLogger(__name__)

_WITH_MAC = select(ports).where(
    ports.c.mac_address.in_(bindparam("ids")), ~ports.c.device_owner.startswith("network:")
)
_PLUGGED = (
    select(ports)
    .join_from(interfaces, ports)
    .where(or_(interfaces.c.id == bindparam("id"), interfaces.c.device == bindparam("device")))
    .where(interfaces.c.vouched)
)


def claims(ctx: Context, host: str, strays: Sequence[Stray]) -> list[Port]:
    """The ports that these strays belong to, and that may be bound to the host."""
    found = {}
    for stray in strays:
        if plugged := _plugged(ctx, stray):
            if len(plugged) == 1 and plugged[0].host != host and _is_loose(ctx, plugged[0]):
                found[plugged[0].id] = plugged[0]
            continue
        alike = records.as_ports(ctx.tx, ctx.tx.all_among(_WITH_MAC, _guest_macs(stray)))
        if stray.moved_from:
            alike = [port for port in alike if port.host in (host, stray.moved_from)]
        # Members choose MACs. Were any of several ports enough, one could capture another's guest.
        if len(alike) == 1 and alike[0].host != host and _may_take(ctx, stray, alike[0]):
            found[alike[0].id] = alike[0]
    return list(found.values())


def adopt(ctx: Context, host: str, strays: Sequence[Stray]) -> None:
    """The caller holds the locks for what `claims` gave, which is read again here."""
    for port in claims(ctx, host, strays):
        ctx.lock_networks(port.network_id)
        there = replace(port, host=host)
        try:
            bindings.decide(ctx, there, is_there=False)
        except BindingFailed as error:
            log.debug("Cannot adopt port %s: %s", port.id, error)
            continue
        bindings.store(ctx, port, there)
        log.info("Bound port %s to host %s, where its guest has appeared", port.id, host)


def _plugged(ctx: Context, stray: Stray) -> list[Port]:
    rows = ctx.tx.all(_PLUGGED, id=stray.interface_id, device=stray.device)
    return records.as_ports(
        ctx.tx, [r for r in rows if r.interface_id == stray.interface_id] or rows
    )


def _is_loose(ctx: Context, port: Port) -> bool:
    """No host has its interface: it is not bound, or its host lacks nothing but the device."""
    gone = port.vif_type in bindings.NOT_BOUND or (port.host_ready and port.status != "ACTIVE")
    return gone and orders.of_port(ctx, port.id) is None


def _guest_macs(stray: Stray) -> list[str]:
    """libvirt gives a tap its guest's MAC, but with `fe` for the first byte."""
    mac = stray.mac_address.lower()
    return [f"{first:02x}{mac[2:]}" for first in range(0, 256, 2)] if mac[:2] == "fe" else [mac]


def _may_take(ctx: Context, stray: Stray, port: Port) -> bool:
    if not port.host:
        return records.network(ctx.tx, port.network_id).adoptable
    vif = orders.of_port(ctx, port.id)
    settled = vif is None or vif.state == orders.PLUGGED
    return stray.moved_from == port.host and ctx.caller.has_host(port.host) and settled
