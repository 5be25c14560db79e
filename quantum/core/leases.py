"""When each guest last asked for its address.

This is observed, like a heartbeat: it makes no new revision, and no listener hears of it.
"""

import math
import time
from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import and_, bindparam, exists, or_, select, update

from quantum.core.context import Context
from quantum.core.fields import Clause, Field
from quantum.core.kinds import Choice, Nullable, Time
from quantum.db.tables import addresses, bindings, ports, segments
from quantum.db.tables.columns import String
from quantum.db.transaction import timestamp
from quantum.model import Port
from quantum.model.hoststate import Lease

_STATE = Choice(("never", "leased", "expired", "released"))
_LONGEST_SECONDS = 10 * 365 * 86400
_asked, _expires = ports.c.dhcp_asked_at, ports.c.dhcp_expires_at

_guest, _servers = ports.alias(), ports.alias()
_NETWORK = select(_guest.c.network_id).where(_guest.c.id == bindparam("port"))
_SCOPES = _NETWORK.union(select(segments.c.id).where(segments.c.network_id.in_(_NETWORK)))
# Each subquery starts from the port: a host may serve every network, and all may have the address.
_HERE = bindings.c.host == bindparam("reporter")
_SERVED = or_(
    exists().where(_HERE, bindings.c.port_id == ports.c.id),
    exists().where(
        _HERE,
        bindings.c.role == "dhcp",
        bindings.c.port_id.in_(select(_servers.c.id).where(_servers.c.device_id.in_(_SCOPES))),
    ),
)
_NOTE = update(ports).where(
    ports.c.id == bindparam("port"),
    ports.c.mac_address == bindparam("mac"),
    bindparam("ip", type_=String).in_(
        select(addresses.c.ip_address).where(addresses.c.port_id == bindparam("port"))
    ),
    or_(_asked.is_(None), _asked <= bindparam("at")),
    _SERVED,
)


def note(ctx: Context, host: str, leases: Sequence[Lease]) -> None:
    """Take a host's word for the guests that it serves, unless a later word has come."""
    for lease in sorted(leases, key=lambda lease: lease.port_id):
        named = {"port": lease.port_id, "mac": lease.mac_address, "ip": lease.ip_address}
        if any("\0" in text for text in named.values()):
            continue
        seconds, lifetime = ctx.tx.seconds - _span(lease.seconds_ago), _span(lease.lifetime)
        at, end = timestamp(seconds), timestamp(seconds + lifetime) if lifetime else None
        ctx.tx.run(_NOTE, reporter=host, **named, at=at, dhcp_asked_at=at, dhcp_expires_at=end)


def still_held(old: Port, new: Port) -> Port:
    """A lease was for a MAC and an address. A port with others has not asked yet."""
    if new.mac_address == old.mac_address and {*new.fixed_ips} & {*old.fixed_ips}:
        return new
    return replace(new, dhcp_asked_at=None, dhcp_expires_at=None)


def _span(seconds: float) -> float:
    return min(max(seconds, 0), _LONGEST_SECONDS) if math.isfinite(seconds) else 0


def _state(port: Port) -> str:
    if port.dhcp_expires_at is None:
        return "released" if port.dhcp_asked_at else "never"
    return "leased" if port.dhcp_expires_at > timestamp(time.time()) else "expired"


def _in_state(ctx: Context, texts: Sequence[str]) -> Clause:
    tests = {
        "never": _asked.is_(None),
        "leased": _expires > ctx.tx.now,
        "expired": _expires <= ctx.tx.now,
        "released": and_(_asked.is_not(None), _expires.is_(None)),
    }
    return or_(*(tests[_STATE.check("dhcp_state", text)] for text in set(texts)))


PORT_FIELDS = (
    Field("dhcp_state", _STATE, get=_state, where=_in_state),
    Field("dhcp_asked_at", Nullable(Time())),
    Field("dhcp_expires_at", Nullable(Time())),
)
