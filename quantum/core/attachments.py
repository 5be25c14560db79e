"""v1's attachments: a port names an interface, and is bound to whichever host finds that.

A host cannot tell whose an interface is, so its id is all that stands between a guest and another
project's network. An id therefore belongs to one project, even while it is not plugged. An admin
can give a project any id. A member can take only one that is hard to guess and that nothing has
used; any other is recorded, and never wired.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, insert, or_, select, update

from quantum.core import adoption, bindings, crud, journal
from quantum.core.access import SERVER
from quantum.core.context import Context
from quantum.core.kinds import Text
from quantum.core.networks import NETWORKS
from quantum.core.ports import PORTS
from quantum.db import records
from quantum.db.tables import agents, interfaces, ports
from quantum.db.transaction import Rows
from quantum.errors import AlreadyAttached, NetworkInUse, PortInUse
from quantum.hints import shown
from quantum.model import Network, Port
from quantum.model.hoststate import Stray
from quantum.model.resources import interface_tap

KEPT_IDS = 10_000
"""Of a project's unplugged ids, those that were plugged last. The others are free again."""

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WAITING = "No host has its attachment's interface. Start the guest."
_NOT_WIRED = "A member's attachment is wired only if its id is a UUID. Ask an admin to plug it."

_SOCKETS = (
    select(ports, interfaces.c.given)
    .outerjoin_from(ports, interfaces)
    .where(ports.c.project_id == bindparam("project"))
    .where(~ports.c.device_owner.startswith("network:"))
    .order_by(ports.c.made_at, ports.c.id)
)
_ON_NETWORKS = _SOCKETS.where(ports.c.network_id.in_(bindparam("ids")))
_ONE = _SOCKETS.where(ports.c.id == bindparam("id"), ports.c.network_id == bindparam("network_id"))
_ALIKE = select(interfaces).where(
    or_(interfaces.c.id == bindparam("id"), interfaces.c.device == bindparam("device"))
)
_PORTS_ALIKE = select(ports.c.id).where(
    ports.c.id > bindparam("low"), ports.c.id < bindparam("high")
)
_STRAYS = select(agents.c.host, agents.c.strays).order_by(agents.c.heard_at.desc())
_INSERT = insert(interfaces)
_DELETE = delete(interfaces).where(interfaces.c.id == bindparam("id"))
_UNPLUGGED = (
    select(interfaces.c.id)
    .where(interfaces.c.project_id == bindparam("project"), interfaces.c.port_id.is_(None))
    .order_by(interfaces.c.plugged_at.desc())
)
_TRIM = delete(interfaces).where(
    interfaces.c.port_id.is_(None), interfaces.c.id.in_(_UNPLUGGED.offset(bindparam("kept")))
)
_RELEASE = update(interfaces).where(interfaces.c.port_id == bindparam("port")).values(port_id=None)


class Socket(NamedTuple):
    """A guest's port, and the id of what is plugged into it, as that was given."""

    port: Port
    attachment: str

    @property
    def in_use(self) -> bool:
        """Also if v2.0 has given it to a guest."""
        return bool(self.attachment or self.port.host or self.port.device_id)


def sockets(ctx: Context, networks: Sequence[Network]) -> list[Socket]:
    """The ports that one project has on these networks of its own, less those of services."""
    if not networks:
        return []
    ids = [network.id for network in networks]
    return _load(ctx, ctx.tx.all_among(_ON_NETWORKS, ids, project=networks[0].project_id))


def find(ctx: Context, network: Network, id: str) -> Socket:
    if rows := ctx.tx.all(_ONE, id=id, network_id=network.id, project=network.project_id):
        return _load(ctx, rows)[0]
    raise PORTS.missing(id)


def plug(ctx: Context, socket: Socket, given: object) -> None:
    """The caller holds the network's lock, as for each change below."""
    text: str = Text(empty=False).check("id", given)
    port, id = socket.port, text.lower()
    device = interface_tap(id)
    ctx.tx.lock(f"interface:{device or id}")
    alike = ctx.tx.all(_ALIKE, id=id, device=device or None)
    if holder := next((row for row in alike if row.id == id and row.port_id), None):
        where = f"port {holder.port_id}" if ctx.caller.owns(holder.project_id) else "another port"
        raise AlreadyAttached(f"The interface {shown(text)} is in {where}. Unplug it first.")
    _check_empty(socket)
    sightings = list(_sightings(ctx, id, device))
    vouched = ctx.caller.is_admin or any(
        row.vouched and (row.id, row.project_id) == (id, port.project_id) for row in alike
    )
    _check_unclaimed(ctx, port, id, alike)
    if sightings and not vouched:
        raise AlreadyAttached(
            f"The interface {shown(text)} is on a host already, and nothing says that it is this "
            "project's. Plug an id before its guest starts, or ask an admin to plug this one."
        )
    vouched = vouched or bool(_UUID.fullmatch(id))
    ctx.tx.run(_DELETE, id=id)
    owner = {"project_id": port.project_id, "port_id": port.id, "vouched": vouched}
    ctx.tx.run(
        _INSERT, id=id, given=text, device=device or None, plugged_at=ctx.tx.seconds, **owner
    )
    ctx.tx.run(_TRIM, project=port.project_id, kept=KEPT_IDS)
    wired_as, reason = (id, _WAITING) if vouched else ("", _NOT_WIRED)
    journal.change(ctx, port, replace(port, interface_id=wired_as, status_reason=reason))
    for host, stray in sightings[:1]:  # Its host would find the port only at its next heartbeat.
        adoption.adopt(ctx.acting_as(SERVER), host, [stray])


def unplug(ctx: Context, socket: Socket) -> None:
    if not socket.attachment:
        return
    port = socket.port
    if port.interface_id:
        ctx.tx.run(_RELEASE, port=port.id)
    else:
        ctx.tx.run(_DELETE, id=socket.attachment.lower())
    # Only an admin or a compute service can have bound a port whose attachment is not wired.
    host = "" if port.interface_id else port.host
    bindings.store(ctx, port, replace(port, interface_id="", host=host))


def delete_port(ctx: Context, socket: Socket) -> None:
    _check_empty(socket)
    crud.delete(ctx, PORTS, socket.port.id)


def delete_network(ctx: Context, network: Network) -> None:
    """Its empty ports go with it."""
    found = sockets(ctx, [network])
    if busy := next((socket for socket in found if socket.in_use), None):
        raise NetworkInUse(f"Port {busy.port.id} of network {network.id} is in use. {_mend(busy)}")
    for socket in found:
        crud.delete(ctx, PORTS, socket.port.id)
    crud.delete(ctx, NETWORKS, network.id)


def _load(ctx: Context, rows: Rows) -> list[Socket]:
    found = records.as_ports(ctx.tx, rows)
    return [Socket(port, row.given or "") for port, row in zip(found, rows, strict=True)]


def _check_empty(socket: Socket) -> None:
    if socket.in_use:
        raise PortInUse(f"Port {socket.port.id} is in use. {_mend(socket)}")


def _mend(socket: Socket) -> str:
    if socket.attachment:
        return f"Unplug its interface {shown(socket.attachment)} first."
    return "It has a device_id or a host. Clear those, or delete it, through v2.0."


def _check_unclaimed(ctx: Context, port: Port, id: str, alike: Rows) -> None:
    """Ids that start alike give one tap's name, so that start is claimed along with the id."""
    # An admin may move an unplugged id to another project.
    claims = [row for row in alike if row.vouched and not (row.id == id and ctx.caller.is_admin)]
    taken = any(row.project_id != port.project_id for row in claims)
    if not taken and interface_tap(id):
        others = ctx.tx.all(_PORTS_ALIKE, low=id[:11], high=id[:11] + "z")
        taken = any(row.id != port.id for row in others)
    if taken:
        raise AlreadyAttached(
            f"The id {shown(id)}, or one with its first 11 characters, is another project's or "
            "another port's. Use another id."
        )


def _sightings(ctx: Context, id: str, device: str) -> Iterator[tuple[str, Stray]]:
    for row in ctx.tx.all(_STRAYS):
        for stray in msgspec.convert(row.strays, list[Stray]):
            if stray.interface_id == id or (device and stray.device == device):
                yield row.host, stray
