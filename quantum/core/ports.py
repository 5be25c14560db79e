"""Ports."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Select, and_, bindparam, exists, false, or_, select

from quantum.core import (
    addressing,
    bindings,
    dhcp_fields,
    journal,
    leases,
    locality,
    room,
    status,
    teardown,
)
from quantum.core.access import COMPUTE, WRITERS, Caller, Who
from quantum.core.addressing import Wish
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import (
    Boolean,
    Choice,
    Dictionary,
    Ip,
    Kind,
    ListOf,
    Mac,
    Nullable,
    Object,
    Text,
    Uuid,
)
from quantum.core.macs import free_mac
from quantum.core.networks import NETWORKS
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.core.security import port_fields as security
from quantum.core.subnets import SUBNETS
from quantum.db import records, tables
from quantum.db.transaction import AnyRow, Rows
from quantum.errors import (
    HTTPBadRequest,
    InvalidInput,
    PolicyNotAuthorized,
    PortBound,
    PortNotFound,
)
from quantum.hints import shown
from quantum.model import Port

OWN_DEVICES = "compute:quantum"
"""The `device_owner` of the ports that Quantum plugs itself."""
MAX_ADDRESSES = 64
MAX_ADDRESSES_IN_BULK = 4000

_table, _addresses = tables.ports, tables.addresses
_WISH = Object(Wish, {"subnet_id": Uuid(), "ip_address": Ip()}, all_required=False)
_PLACE_OF = select(_table.c.network_id, _table.c.host).where(_table.c.id == bindparam("id"))


def _by_address(ctx: Context, texts: Sequence[str]) -> Clause:
    """Values of one key are alternatives, and one address must satisfy every key."""
    given: dict[str, list[str]] = {"ip_address": [], "subnet_id": [], "ip_address_substr": []}
    for text in texts:
        key, equals, value = text.partition("=")
        if key not in given or not equals or len(given["ip_address_substr"]) > MAX_ADDRESSES:
            raise HTTPBadRequest(
                f"{shown(text)} is not a fixed_ips filter. Write fixed_ips=ip_address=..., "
                f"subnet_id=... or (up to {MAX_ADDRESSES} times) ip_address_substr=..."
            )
        given[key].append(_canonical(value) if key == "ip_address" else value.lower())
    parts = (
        _addresses.c.ip_address.contains(p, autoescape=True) for p in given["ip_address_substr"]
    )
    tests = {
        "ip_address": _addresses.c.ip_address.in_(given["ip_address"]),
        "subnet_id": _addresses.c.subnet_id.in_(given["subnet_id"]),
        "ip_address_substr": or_(false(), *parts),
    }
    wanted = and_(*(test for key, test in tests.items() if given[key]))
    return _table.c.id.in_(select(_addresses.c.port_id).where(wanted))


def _is_novas_question(caller: Caller, filters: Mapping[str, Sequence[str]]) -> bool:
    """In a resize, Nova asks with its user's token whether an instance's ports are on a host."""
    return caller.from_keystone and "device_id" in filters and len(filters["binding:host_id"]) == 1


def _by_host(ctx: Context, texts: Sequence[str]) -> Clause:
    """For a member it matches only Nova's ports."""
    there, owner = _table.c.host.in_(texts), _table.c.device_owner
    if ctx.caller.is_among(Who.COMPUTE):
        return there
    return and_(there, _table.c.vouched, owner.startswith("compute:"), owner != OWN_DEVICES)


def _canonical(address: str) -> str:
    try:
        return Ip().parse(address)
    except ValueError:
        return address


def _binding(name: str, kind: Kind, attr: str, sets: Who = Who.NOBODY) -> Field:
    return Field(f"binding:{name}", kind, attr=attr, read=Who.COMPUTE, create=sets, update=sets)


@dataclasses.dataclass
class _Batch:
    """What is read once for so many new ports that are alike. Their network's lock keeps it so."""

    size: int
    network: AnyRow = None
    default_groups: dict[str, str] = dataclasses.field(default_factory=dict)
    supply: addressing.Supply | None = None


def _likeness(values: Values) -> tuple[str, str | None] | None:
    """None for a port that chooses its addresses, or whose binding lets a plugin change things."""
    if values.get("host") or "fixed_ips" in values or "ip_allocation" in values:
        return None
    return values["network_id"], values.get("project_id")


class Ports(OwnedResource[Port]):
    name = "port"
    table = _table
    not_found = PortNotFound
    writers = (*WRITERS, COMPUTE)
    filters = owned_filters(_table)
    fields = (
        *OWNED_FIELDS,
        Field("network_id", Uuid(), required=True, create=Who.ANYONE),
        editable("admin_state_up", Boolean(), default=True),
        Field("mac_address", Nullable(Mac()), default=None, create=Who.ANYONE, update=Who.ADMIN),
        editable("fixed_ips", ListOf(_WISH, MAX_ADDRESSES, repeats=True), where=_by_address),
        Field("ip_allocation", Choice(("immediate", "deferred", "none")), create=Who.ANYONE),
        editable("device_id", Text(), default=""),
        editable("device_owner", Text(), default=""),
        editable("preferred_gateway", Boolean(), default=False),
        *dhcp_fields.PORT_FIELDS,
        *leases.PORT_FIELDS,
        *security.FIELDS,
        Field("status", Choice(("ACTIVE", "DOWN"))),
        Field("status_reason", Text(status.MAX_REASON), read=Who.COMPUTE),
        dataclasses.replace(
            _binding("host_id", Nullable(Text(), ""), "host", Who.COMPUTE),
            where=_by_host,
            open_if=_is_novas_question,
        ),
        _binding("profile", Nullable(Dictionary(), {}), "profile", Who.COMPUTE),
        _binding("host_ready", Boolean(), "host_ready"),
        _binding("vif_type", Text(), "vif_type"),
        _binding("vif_details", Dictionary(), "vif_details"),
        editable("binding:vnic_type", Choice(("normal",)), attr="vnic_type", default="normal"),
    )

    def visible(self, caller: Caller) -> Select[*tuple[Any, ...]]:
        return super().visible(caller).add_columns(dhcp_fields.NETWORKS_DOMAIN)

    def load(self, ctx: Context, rows: Rows) -> Sequence[Port]:
        return dhcp_fields.with_domains(ctx, records.as_ports(ctx.tx, rows))

    def seen_by(self, role: str) -> Clause:
        """A compute service sees its hosts' ports, and those that it could bind."""
        if role != COMPUTE:
            return super().seen_by(role)
        bound = tables.bindings.c
        moving = exists().where(bound.port_id == _table.c.id, bound.host.in_(bindparam("hosts")))
        return or_(_table.c.host == "", _table.c.host.in_(bindparam("hosts")), moving)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if sum(len(values.get("fixed_ips", ())) for values in items) > MAX_ADDRESSES_IN_BULK:
            raise HTTPBadRequest(
                f"The ports have over {MAX_ADDRESSES_IN_BULK} fixed_ips in all. "
                "Send them in several requests."
            )
        if id and (place := ctx.tx.first(_PLACE_OF, id=id)):
            # These bind the port again, on the host that it has.
            rebinds = items[0].keys() & {"profile", "fixed_ips", "port_security_enabled"}
            host = {"host": place.host} if rebinds else {}
            items = [{"network_id": place.network_id, **host, **items[0]}]
        ctx.lock_hosts(*(values.get("host", "") for values in items))
        ctx.lock_networks(*(values["network_id"] for values in items if "network_id" in values))

    def authorize(self, ctx: Context, record: Port) -> None:
        if ctx.caller.role != COMPUTE:
            super().authorize(ctx, record)
        for_guests = ctx.caller.role == COMPUTE or ctx.caller.is_service
        if for_guests or record.device_owner not in addressing.ROUTER_INTERFACES:
            _check_device_owner(ctx, record.device_owner)

    def create_all(self, ctx: Context, items: Sequence[Values]) -> list[Port]:
        made = []
        for alike, group in groupby(items, _likeness):
            bodies = [*group]
            shared = _Batch(len(bodies)) if alike else None
            made += [self._create(ctx, values, shared or _Batch(1)) for values in bodies]
        return made

    def _create(self, ctx: Context, values: Values, batch: _Batch) -> Port:
        vouched = bool(values["device_id"]) and ctx.caller.is_among(Who.COMPUTE)
        is_member = not ctx.caller.is_among(Who.COMPUTE)
        if ctx.caller.role == COMPUTE:  # It may do on its hosts what a member of the project may.
            ctx.caller.require_host(values.get("host", ""), COMPUTE)
            project_id = (
                values.get("project_id") or NETWORKS.find_row(ctx, values["network_id"]).project_id
            )
            ctx = ctx.acting_as(Caller("member", project_id))
        values = stamped(ctx, dhcp_fields.merged(None, values))
        wishes, mac = values.pop("fixed_ips", None), values.pop("mac_address")
        network = batch.network = batch.network or NETWORKS.find_row(ctx, values["network_id"])
        ctx.tally.owners[network.id] = network.project_id
        _check_device_owner(ctx, values["device_owner"])
        if is_member and network.external and not network.shared:
            raise PolicyNotAuthorized(
                "Only an admin can make ports on an external network that is not shared. "
                "Reach it through a router or a floating IP."
            )
        _check_use(ctx, network, wishes or (), chooses_mac=mac is not None)
        asked = values.pop("ip_allocation", None)
        port = Port(**values, vouched=vouched, mac_address=free_mac(ctx, network.id, mac))
        port = security.for_new(ctx, port, values, network, batch.default_groups)
        port = _addressed(ctx, port, asked, wishes, batch)
        port = replace(port, dns_domain=dhcp_fields.domain_of(ctx, network.dns_domain))
        return bindings.store(ctx, None, port, allocation=asked or "immediate")

    def update(self, ctx: Context, record: Port, values: Values) -> Port:
        if ctx.caller.role == COMPUTE:
            _check_compute(ctx, record, values)
        values = dict(dhcp_fields.merged(record, values))
        trusted = ctx.caller.is_among(Who.COMPUTE)
        if "device_id" in values and (trusted or values["device_id"] != record.device_id):
            values["vouched"] = trusted and bool(values["device_id"])
        wishes, mac = values.pop("fixed_ips", None), values.pop("mac_address", record.mac_address)
        port = replace(record, **values)
        if port.device_owner != record.device_owner:
            _check_device_owner(ctx, port.device_owner)
        if mac != record.mac_address:
            if bindings.of_port(ctx, port.id):
                raise PortBound(
                    f"Unable to change the mac_address of port {port.id}, which is bound. "
                    "Clear its binding:host_id first."
                )
            port = replace(port, mac_address=free_mac(ctx, port.network_id, mac))
            if wishes is None and port.fixed_ips:  # Addresses that follow from the MAC change too.
                wishes = [Wish(fixed.subnet_id, fixed.ip_address) for fixed in port.fixed_ips]
        if wishes is not None:
            held = {fixed.ip_address for fixed in record.fixed_ips}
            if new := [wish for wish in wishes if wish.ip_address not in held]:
                _check_use(ctx, NETWORKS.find_row(ctx, port.network_id), new, chooses_mac=False)
            port = _readdressed(ctx, port, wishes)
        port = leases.still_held(record, port)
        port = security.for_changed(ctx, record, port, values)
        rebinds = wishes is not None or record.port_security_enabled != port.port_security_enabled
        if "host" in values or "profile" in values or (rebinds and port.host):
            return bindings.store(ctx, record, port)
        return journal.change(ctx, record, port)

    def delete(self, ctx: Context, record: Port) -> None:
        if ctx.caller.role == COMPUTE:
            ctx.caller.require_host(record.host, COMPUTE)
        teardown.remove_port(ctx, record)


def _addressed(
    ctx: Context, port: Port, asked: str | None, wishes: Sequence[Wish] | None, batch: _Batch
) -> Port:
    """A new port with its addresses, or with room kept for them."""
    if wishes is not None and asked and (asked == "immediate") != bool(wishes):
        raise InvalidInput.because(
            f"ip_allocation '{asked}' does not go with these fixed_ips. Leave one of them out"
        )
    if wishes:
        return replace(port, fixed_ips=addressing.assign(ctx, port, wishes))
    if asked == "none" or (wishes == () and not asked):
        return replace(port, ip_allocation="none")
    if asked != "deferred":
        if batch.supply is None:
            subnets = records.subnets_of(ctx.tx, port.network_id)
            if not locality.is_routed(subnets):
                batch.supply = addressing.Supply(ctx, subnets, batch.size)
        if batch.supply:
            return replace(port, fixed_ips=batch.supply.next_for(port))
        if asked and not port.host:
            raise InvalidInput.because(
                "on this network an address depends on the host, so ip_allocation cannot be "
                "'immediate'. Leave it out, or name a subnet in fixed_ips"
            )
    room.promise(ctx.tx, port.network_id)
    return replace(port, ip_allocation="deferred")


def _readdressed(ctx: Context, port: Port, wishes: Sequence[Wish]) -> Port:
    """A deferred port that is left with no address waits again, unless it has a host already."""
    if room.is_waiting(port):
        if not wishes:
            return port
        room.withdraw(ctx.tx, port.network_id)
    if wishes or port.ip_allocation != "deferred":
        return replace(port, fixed_ips=addressing.assign(ctx, port, wishes))
    addressing.release(ctx, port)
    if port.host:
        return replace(port, fixed_ips=(), ip_allocation="none")
    room.promise(ctx.tx, port.network_id)
    return replace(port, fixed_ips=())


def _check_compute(ctx: Context, port: Port, values: Values) -> None:
    if values.keys() - {"host", "profile", "vnic_type", "device_id", "device_owner"}:
        raise PolicyNotAuthorized(
            "The compute role can change only a port's binding, device_id and device_owner. "
            "Leave the other fields out."
        )
    # An unbound port is not its own until this request binds it.
    for host in {port.host, values.get("host", "")} - {""} or {""}:
        ctx.caller.require_host(host, COMPUTE)


def _check_device_owner(ctx: Context, device_owner: str) -> None:
    may = ctx.caller.is_admin and not ctx.caller.is_service
    if not may and device_owner.strip().lower().startswith("network:"):
        raise PolicyNotAuthorized(
            "A port whose device_owner starts with 'network:' is the admin's to make, change and "
            "delete. Use another device_owner, or ask an admin."
        )


def _check_use(ctx: Context, network: AnyRow, wishes: Sequence[Wish], chooses_mac: bool) -> None:
    """On another project's network, a chosen address or MAC could be someone else's identity."""
    if not network.shared:
        ctx.caller.require_owner(network.project_id, "make ports on this network")
    if chooses_mac or any(wish.ip_address for wish in wishes):
        what = "mac_address" if chooses_mac else "ip_address"
        ctx.caller.require_owner(network.project_id, f"choose a port's {what} on this network")
    for subnet_id in {wish.subnet_id for wish in wishes if wish.subnet_id}:
        SUBNETS.find_row(ctx, subnet_id)  # A hidden one must look like a missing one.


PORTS = Ports()
