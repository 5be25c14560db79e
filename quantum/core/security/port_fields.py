"""A port's security, groups and allowed address pairs, and who may set them."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import Any

from msgspec.structs import replace
from sqlalchemy import select

from quantum.core import bindings
from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Values
from quantum.core.kinds import Boolean, Kind, ListOf, Mac, Nullable, Object, Schema, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.owned import editable
from quantum.core.security import store
from quantum.core.security.meanings import Prefix
from quantum.db import tables
from quantum.db.tables.security import members
from quantum.db.transaction import AnyRow
from quantum.errors import (
    AddressPairAndPortSecurityRequired,
    AllowedAddressPairsMissingIP,
    DuplicateAddressPairInRequest,
    InvalidInput,
    PortBindingError,
    PortSecurityAndIPRequiredForSecurityGroups,
    PortSecurityPortHasSecurityGroup,
)
from quantum.model import AddressPair, Port

MAX_GROUPS = 32
MAX_PAIRS = 32
GROUP_IDS = Nullable(ListOf(Uuid(), MAX_GROUPS), ())

_SECURITY, _GROUPS, _PAIRS = "port_security_enabled", "security_groups", "allowed_address_pairs"
_UNFILTERED = "The port's host cannot enforce port security. Ask an admin to move its guest."


class _AddressOrPrefix(Kind):
    def schema(self, reply: bool) -> Schema:
        return Prefix().schema(reply)

    def parse(self, value: Any) -> str:
        prefix = Prefix().parse(value)
        if ip_network(prefix, strict=False).is_multicast:
            raise ValueError(f"{value} is multicast, which nothing sends from. Leave it out")
        return prefix if "/" in value else prefix.partition("/")[0]


def _pair(ip_address: str = "", mac_address: str = "") -> AddressPair:
    return AddressPair(ip_address=ip_address, mac_address=mac_address)


def _in_groups(ctx: Context, texts: Sequence[str]) -> Clause:
    return tables.ports.c.id.in_(select(members.c.port_id).where(members.c.group_id.in_(texts)))


_PAIR_KEYS = {"ip_address": _AddressOrPrefix(), "mac_address": Nullable(Mac(), "")}
_PAIR = Object(_pair, _PAIR_KEYS, all_required=False)
FIELDS = (
    editable(_SECURITY, Boolean()),
    editable(_GROUPS, GROUP_IDS, where=_in_groups),
    editable(_PAIRS, Nullable(ListOf(_PAIR, MAX_PAIRS, repeats=True), ())),
)


def without_security(port: Port) -> Port:
    """A service's port has none."""
    return replace(port, port_security_enabled=False, security_groups=(), allowed_address_pairs=())


def for_new(
    ctx: Context, port: Port, values: Values, network: AnyRow, defaults: dict[str, str]
) -> Port:
    """`port` has the `values` that the request gave. This checks them, and adds the rest.

    `defaults` gathers projects' default groups, for the request's later ports.
    """
    if _is_a_service(port, values):
        return port
    port = replace(port, port_security_enabled=values.get(_SECURITY, network.port_security_enabled))
    blank = replace(without_security(port), port_security_enabled=True)
    port = _checked(ctx, blank, port, values, network)
    if port.port_security_enabled and _GROUPS not in values:
        if port.project_id not in defaults:
            defaults[port.project_id] = store.default_of(ctx, port.project_id)
        return replace(port, security_groups=(defaults[port.project_id],))
    return port


def for_changed(ctx: Context, old: Port, port: Port, values: Values) -> Port:
    if _is_a_service(port, values):
        return without_security(port)
    if port.mac_address != old.mac_address and _PAIRS not in values:
        pairs = (
            AddressPair(ip_address=pair.ip_address, mac_address=port.mac_address)
            if pair.mac_address == old.mac_address
            else pair
            for pair in port.allowed_address_pairs
        )
        port = replace(port, allowed_address_pairs=tuple(dict.fromkeys(pairs)))
    if not values.keys() & {_SECURITY, _GROUPS, _PAIRS}:
        return port
    port = _checked(ctx, old, port, values, NETWORKS.find_row(ctx, port.network_id))
    if port.port_security_enabled and not old.port_security_enabled:
        for host in bindings.of_port(ctx, port.id):
            if why := bindings.unfiltered(ctx, port, bindings.host_named(ctx, host)):
                raise PortBindingError(why if ctx.caller.is_among(Who.COMPUTE) else _UNFILTERED)
    return port


def _is_a_service(port: Port, values: Values) -> bool:
    is_one = port.device_owner.startswith("network:")
    if is_one and any(values.get(key) for key in (_SECURITY, _GROUPS, _PAIRS)):
        raise InvalidInput.because(
            "a port whose device_owner starts with 'network:' has no port security. "
            f"Leave out {_SECURITY}, {_GROUPS} and {_PAIRS}"
        )
    return is_one


def _checked(ctx: Context, old: Port, port: Port, values: Values, network: AnyRow) -> Port:
    groups, pairs = port.security_groups, _pairs_of(port)
    if not port.port_security_enabled:
        if network.port_security_enabled and old.port_security_enabled:
            ctx.caller.require_owner(network.project_id, "turn port security off on this network")
        _check_unsecured(port, values)
    if set(pairs) - set(old.allowed_address_pairs):
        ctx.caller.require_owner(network.project_id, f"set {_PAIRS} on this network")
    store.hold(ctx, port.project_id, set(groups) - set(old.security_groups))
    return replace(port, security_groups=groups, allowed_address_pairs=pairs)


def _pairs_of(port: Port) -> tuple[AddressPair, ...]:
    pairs: list[AddressPair] = []
    for given in port.allowed_address_pairs:
        pair = AddressPair(
            ip_address=given.ip_address, mac_address=given.mac_address or port.mac_address
        )
        if not pair.ip_address:
            raise AllowedAddressPairsMissingIP(
                "AllowedAddressPair must contain ip_address. Add it."
            )
        if pair in pairs:
            raise DuplicateAddressPairInRequest(
                f"Request contains duplicate address pair: mac_address {pair.mac_address} "
                f"ip_address {pair.ip_address}. Give it once."
            )
        pairs.append(pair)
    return tuple(pairs)


def _check_unsecured(port: Port, values: Values) -> None:
    if port.allowed_address_pairs:
        raise AddressPairAndPortSecurityRequired(
            "Port Security must be enabled in order to have allowed address pairs on a port. "
            f"Set {_SECURITY} to true, or {_PAIRS} to []."
        )
    if port.security_groups and _GROUPS in values:
        raise PortSecurityAndIPRequiredForSecurityGroups(
            "Port security must be enabled in order to use security groups. "
            f"Set {_SECURITY} to true, or {_GROUPS} to []."
        )
    if port.security_groups:
        raise PortSecurityPortHasSecurityGroup(
            "Port has security group associated. Cannot disable port security until it is "
            f"removed. Also set {_GROUPS} to []."
        )
