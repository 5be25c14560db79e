"""Floating IPs."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import addressing, dhcp_fields, ipam, status
from quantum.core.access import SERVER, Who
from quantum.core.addressing import Wish
from quantum.core.context import Context
from quantum.core.fields import Field, Values
from quantum.core.kinds import Choice, Dictionary, Ip, Nullable, Text, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.core.ports import PORTS
from quantum.core.routing import claims, external, translations, wiring
from quantum.core.routing.wiring import INTERFACES, Interface
from quantum.db import records
from quantum.db.tables import ports
from quantum.db.tables.routing import floating_ips, router_interfaces, routers
from quantum.db.transaction import Rows
from quantum.errors import (
    BadRequest,
    ExternalGatewayForFloatingIPNotFound,
    FloatingIPNotFound,
    FloatingIPPortAlreadyAssociated,
    IpAddressGenerationFailure,
)
from quantum.model import FixedIp, FloatingIp, Port

_DETAILS = (
    "name",
    "network_id",
    "mac_address",
    "admin_state_up",
    "status",
    "device_id",
    "device_owner",
)
_TARGET: Sequence[str] = ("port_id", "fixed_ip_address")
_NEVER_BOUND = "It only holds a floating IP's address. See the status of that."

_PORTS = select(*ports.c["id", *_DETAILS]).where(ports.c.id.in_(bindparam("ids")))
_WAYS_OUT = INTERFACES.join(routers, routers.c.id == router_interfaces.c.router_id).where(
    router_interfaces.c.subnet_id == bindparam("subnet_id"),
    routers.c.external_network_id == bindparam("network_id"),
)


def _bad(reason: str) -> BadRequest:
    return BadRequest(f"Bad floatingip request: {reason}.")


class FloatingIps(OwnedResource[FloatingIp]):
    name = "floatingip"
    table = floating_ips
    not_found = FloatingIPNotFound
    filters = owned_filters(floating_ips)
    fields = (
        *(field for field in OWNED_FIELDS if field.name != "name"),
        Field("floating_network_id", Uuid(), required=True, create=Who.ANYONE),
        Field("floating_ip_address", Nullable(Ip()), default=None, create=Who.ANYONE),
        Field("subnet_id", Nullable(Uuid()), default=None, create=Who.ANYONE),
        editable("port_id", Nullable(Uuid())),
        editable("fixed_ip_address", Nullable(Ip())),
        Field("router_id", Nullable(Uuid())),
        Field("port_details", Nullable(Dictionary())),
        *dhcp_fields.FLOATING_IP_FIELDS,
        Field("status", Choice(("ACTIVE", "DOWN"))),
        Field("status_reason", Text(status.MAX_REASON)),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[FloatingIp]:
        found = ctx.tx.all_among(_PORTS, {row.port_id for row in rows if row.port_id})
        by_port = {port.id: {name: getattr(port, name) for name in _DETAILS} for port in found}
        details = {row.id: by_port.get(row.port_id) for row in rows}
        return records.convert(rows, FloatingIp, port_details=details)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        """Its external network's lock keeps other requests from changing its association."""
        locked = None
        while ctx.tx.postgres and (needed := _networks(ctx, id, items)) != locked:
            ctx.lock_networks(*needed)
            locked = needed
        if id and ctx.tx.postgres:
            wiring.lock_routers(ctx, *(each.router_id for each in translations.by_id(ctx, [id])))

    def create(self, ctx: Context, values: Values) -> FloatingIp:
        values = stamped(ctx, values)
        target = {key: values.pop(key) for key in _TARGET if key in values}
        network = NETWORKS.find_row(ctx, values["floating_network_id"])
        if not network.external:
            raise _bad(
                f"Network {network.id} is not a valid external network. "
                "Name one with router:external"
            )
        wish = Wish(values.pop("subnet_id"), values.pop("floating_ip_address"))
        if wish.ip_address:
            ctx.caller.require_owner(network.project_id, "choose an address on this network")
        port = external.new_port(ctx, network.id, claims.FLOATING, values["id"])
        fixed = _allocate(ctx, port, wish)
        claims.add(ctx, replace(port, fixed_ips=(fixed,), status_reason=_NEVER_BOUND))
        floating = FloatingIp(
            **values,
            floating_port_id=port.id,
            subnet_id=fixed.subnet_id,
            floating_ip_address=fixed.ip_address,
        )
        translations.store(ctx, None, _associated(ctx, floating, target))
        return self.find(ctx, floating.id)

    def update(self, ctx: Context, record: FloatingIp, values: Values) -> FloatingIp:
        old, values = replace(record, port_details=None), dict(values)
        target = {key: values.pop(key) for key in _TARGET if key in values}
        if not (values or target):  # As in Neutron, an empty change disassociates.
            target = {"port_id": None}
        translations.store(ctx, old, _associated(ctx, replace(old, **values), target))
        return self.find(ctx, record.id)

    def delete(self, ctx: Context, record: FloatingIp) -> None:
        translations.remove(ctx, replace(record, port_details=None))
        claims.remove(ctx, record.floating_port_id)


def _networks(ctx: Context, id: str | None, items: Sequence[Values]) -> set[str]:
    stored = translations.by_id(ctx, [id] if id else [])
    port_ids = [*(each.port_id for each in stored), *(values.get("port_id") for values in items)]
    return {
        *(each.floating_network_id for each in stored),
        *(values["floating_network_id"] for values in items if not id),
        *(port.network_id for port in ctx.tx.all_among(_PORTS, filter(None, port_ids))),
    }


def _allocate(ctx: Context, port: Port, wish: Wish) -> FixedIp:
    subnets = [s for s in records.subnets_of(ctx.tx, port.network_id) if s.ip_version == 4]
    choices = [subnet for subnet in subnets if wish.subnet_id in (None, subnet.id)]
    if ":" in (wish.ip_address or ""):
        raise _bad("IPv6 is routed, not translated. Give an IPv4 floating_ip_address")
    if not choices:
        which = f"the IPv4 subnet {wish.subnet_id}" if wish.subnet_id else "any IPv4 subnet"
        raise _bad(f"Network {port.network_id} does not contain {which}. Name another")
    if wish.ip_address:
        external.check_not_upstream(ctx, port.network_id, [wish.ip_address])
        return addressing.assign(ctx.acting_as(SERVER), port, [wish])[0]
    for subnet in choices:
        if address := ipam.take_next(ctx.tx, subnet):
            return FixedIp(subnet_id=subnet.id, ip_address=address)
    raise IpAddressGenerationFailure(
        f"No more IP addresses available on network {port.network_id}. "
        "Delete a floating IP, or ask an admin to widen its allocation_pools."
    )


def _associated(ctx: Context, floating: FloatingIp, target: dict[str, Any]) -> FloatingIp:
    port_id, address = target.get("port_id", floating.port_id), target.get("fixed_ip_address")
    if port_id is None:
        if address:
            raise _bad("fixed_ip_address cannot be specified without a port_id. Give both")
        return translations.unassociated(floating)
    if port_id == floating.port_id and address in (None, floating.fixed_ip_address):
        return floating
    port = PORTS.find(ctx, port_id)
    ctx.caller.require_owner(port.project_id, "give this port a floating IP")
    if port.device_owner.startswith("network:"):
        raise _bad(f"Port {port.id} is a service's ({port.device_owner}). Name a guest's port")
    fixed, network_id = _fixed_ip(port, address), floating.floating_network_id
    rows = ctx.tx.all(_WAYS_OUT, subnet_id=fixed.subnet_id, network_id=network_id)
    way = max(records.convert(rows, Interface), key=lambda each: each.is_gateway, default=None)
    if way is None:
        raise ExternalGatewayForFloatingIPNotFound(
            f"External network {network_id} is not reachable from subnet {fixed.subnet_id}. "
            f"Therefore, cannot associate Port {port.id} with a Floating IP. Attach the subnet to "
            "a router whose gateway is on that network."
        )
    for other in translations.of_ports(ctx, [port.id]):
        if (other.fixed_ip_address, other.floating_network_id) == (fixed.ip_address, network_id):
            raise FloatingIPPortAlreadyAssociated(
                f"Cannot associate a floating IP with port {port.id} using fixed IP "
                f"{fixed.ip_address}, as that fixed IP already has {other.floating_ip_address} on "
                f"external network {network_id}. Disassociate that one first."
            )
    return replace(
        floating, port_id=port.id, fixed_ip_address=fixed.ip_address, router_id=way.router_id
    )


def _fixed_ip(port: Port, address: str | None) -> FixedIp:
    ipv4 = [fixed for fixed in port.fixed_ips if ":" not in fixed.ip_address]
    found = [fixed for fixed in ipv4 if address in (None, fixed.ip_address)]
    if len(found) > 1:
        raise _bad(f"Port {port.id} has multiple fixed IPv4 addresses. Give a fixed_ip_address")
    if address and not found:
        raise _bad(f"Port {port.id} does not have the IPv4 address {address}. Give one of its own")
    if not found:
        raise _bad(
            f"Cannot add floating IP to port {port.id} that has no fixed IPv4 addresses. "
            "Give it one or, if its address is deferred, bind it first"
        )
    return found[0]


FLOATING_IPS = FloatingIps()
