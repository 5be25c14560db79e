"""Works out whom a request means. What the caller may not see is only an address."""

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from sqlalchemy import bindparam, select

from quantum.core.context import Context
from quantum.core.fields import Clause
from quantum.db import records
from quantum.db.tables import addresses, ports
from quantum.db.tables.columns import String
from quantum.db.tables.routing import floating_ips
from quantum.errors import HTTPBadRequest, PortNotFound
from quantum.hints import shown
from quantum.model import FloatingIp, Port

OUTSIDE = "outside"
ANYONE = {4: "192.0.0.8", 6: "100::1"}
"""They stand for `outside`. No one has them (RFC 7600, RFC 6666), so an answer reaches no one."""

_MOST = 64
_TEXT = bindparam("text", type_=String)
_HOLDERS = ports.c.id.in_(select(addresses.c.port_id).where(addresses.c.ip_address == _TEXT))
_FLOATING = select(floating_ips).where(floating_ips.c.floating_ip_address == _TEXT)
_HINTS = {
    r"@|://|^[^:]+:\d+$": "Give the name or address alone, and a TCP or UDP port apart from it.",
    r"/\d+$": "Give one address, with no prefix length, or `outside` for all that is outside.",
    r"^[\d.]+$": "An IPv4 address is four numbers up to 255, like 10.0.0.5.",
    r"\.[a-zA-Z]": "Names are not looked up in DNS. Give its address.",
    "": "`openstack port list` shows them.",
}


class Choice(NamedTuple):
    """One thing that an end may be. With no port it is an address, and with neither, outside."""

    port: Port | None = None
    address: str = ""
    floating: FloatingIp | None = None


def choose(ctx: Context, target: str, source: str | None) -> tuple[Choice, Choice | None]:
    """Of an instance's several NICs, the one that a connection between the two would use."""
    targets = _candidates(ctx, target)
    sources = _candidates(ctx, source) if source else []
    if not (targets[0].port or targets[0].floating or (sources and sources[0].port)):
        if target == OUTSIDE:
            raise HTTPBadRequest("A path to outside needs a guest as its source. Name one.")
        raise PortNotFound(
            f"No port or floating IP has the address {target}. To walk a path out to it, name a "
            "guest as the source."
        )
    shared = _networks(targets) & _networks(sources)
    to = _one(ctx, target, targets, shared, by_floating=not (sources and sources[0].port))
    if not source:
        return to, None
    origin = _one(ctx, source, sources, shared, by_floating=False)
    if origin.floating and not origin.port:
        raise HTTPBadRequest(f"The floating IP {source} leads to no port. Name another source.")
    if to.port and to.port == origin.port and not to.floating:
        raise HTTPBadRequest("The source and the target are one port. Leave the source out.")
    return to, origin


def _candidates(ctx: Context, text: str) -> list[Choice]:
    if text == OUTSIDE:
        return [Choice()]
    with suppress(ValueError):
        return _at(ctx, _probeable(ctx, text))
    for column in ports.c["id", "device_id", "name", "dns_name"]:
        if found := _guests(ctx, column == _TEXT, text):
            return [Choice(port) for port in found]
    hint = next(words for form, words in _HINTS.items() if re.search(form, text))
    raise PortNotFound(f"No port, address or instance is called {shown(text)}. {hint}")


def _probeable(ctx: Context, text: str) -> str:
    address = ip_address(text)
    special = address.is_link_local or address.is_multicast or address.is_loopback
    unusable = address.is_reserved or not address.packed[0] or "%" in text
    if str(address) == ctx.setup.metadata.address:
        raise HTTPBadRequest(
            f"{address} is the metadata service, whose path is not walked. Ask about the guest "
            "alone, to see that it is on its network."
        )
    if special or unusable:
        raise HTTPBadRequest(
            f"{shown(text)} is no address of a guest's or of the outside. Give a routable one."
        )
    return str(address)


def _at(ctx: Context, address: str) -> list[Choice]:
    rows = [row for row in ctx.tx.all(_FLOATING, text=address) if ctx.caller.owns(row.project_id)]
    floating = records.convert(rows, FloatingIp)
    behind = records.ports_by_id(ctx.tx, filter(None, (each.port_id for each in floating)))
    found = [
        Choice(port, each.fixed_ip_address or "", each)
        for each in floating
        if (port := behind.get(each.port_id or "")) is None or ctx.caller.owns(port.project_id)
    ]
    found = found or [Choice(port, address) for port in _guests(ctx, _HOLDERS, address)]
    return found or [Choice(address=address)]


def _guests(ctx: Context, which: Clause, text: str) -> list[Port]:
    query = select(ports).where(which, ports.c.device_owner != "network:floatingip")
    if not ctx.caller.is_admin:
        query = query.where(ports.c.project_id == ctx.caller.project_id)
    query = query.order_by(ports.c.made_at, ports.c.id).limit(_MOST)
    found = records.as_ports(ctx.tx, ctx.tx.all(query, text=text))
    guests = [port for port in found if not port.device_owner.startswith("network:")]
    if found and not guests:
        raise HTTPBadRequest(
            f"{shown(text)} is one of Quantum's own ports ({found[0].device_owner}). Ask about a "
            "guest: its DHCP server and its router are among the steps."
        )
    return guests


def _networks(choices: Sequence[Choice]) -> set[str]:
    return {each.port.network_id for each in choices if each.port}


def _one(
    ctx: Context, text: str, choices: Sequence[Choice], shared: set[str], *, by_floating: bool
) -> Choice:
    near = [each for each in choices if each.port and each.port.network_id in shared] or choices
    found = [each.port for each in near if each.port]
    if len(near) == 1:
        return near[0]
    guests = {(port.project_id, port.host, port.device_id or port.id) for port in found}
    if len(guests) != 1 or len(found) < len(near):
        ids = ", ".join(
            f"{port.id} ({shown(port.name or port.device_id)} in project {shown(port.project_id)})"
            for port in found[:10]
        )
        raise HTTPBadRequest(f"{shown(text)} could mean several guests. Give a port's id: {ids}.")
    query = select(floating_ips.c.port_id).where(floating_ips.c.port_id.in_(bindparam("ids")))
    rows = ctx.tx.all_among(query, (port.id for port in found)) if by_floating else ()
    exposed = {row.port_id for row in rows}
    best = max(found, key=lambda port: (port.id in exposed, port.preferred_gateway))
    return near[found.index(best)]
