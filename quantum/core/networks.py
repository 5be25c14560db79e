"""Networks."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import bindparam, or_, select

from quantum.core import dhcp_fields, journal, listing, segments, teardown
from quantum.core.access import Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values, constant
from quantum.core.kinds import Boolean, Integer, Kind, ListOf, Nullable, Object, Text, Uuid
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.db import records, tables
from quantum.db.transaction import Rows
from quantum.errors import (
    DefaultExternalNetworkExists,
    InvalidInput,
    InvalidSharedSetting,
    NetworkMTUSubnetConflict,
    NetworkNotFound,
)
from quantum.model import Network
from quantum.plugin import SegmentRequest

IPV4_LEAST_MTU, IPV6_LEAST_MTU = 68, 1280

_SEGMENT = Object(
    # Terraform sends "" and 0 for what it leaves to the server.
    lambda **given: {key.removeprefix("provider:"): value or None for key, value in given.items()},
    {
        "provider:network_type": Nullable(Text()),
        "provider:physical_network": Nullable(Text()),
        "provider:segmentation_id": Nullable(Integer()),
    },
    all_required=False,
)

_table = tables.networks
_SEGMENTED = select(tables.segments.c.network_id).where(~tables.segments.c.retired)
_DEFAULT = select(_table.c.id).where(_table.c.is_default)
_PORT_OF_ANOTHER = (
    select(tables.ports.c.id)
    .where(
        tables.ports.c.network_id == bindparam("network_id"),
        tables.ports.c.project_id != bindparam("project_id"),
        ~tables.ports.c.device_owner.startswith("network:"),
    )
    .limit(1)
)


def _provider(attr: str, kind: Kind) -> Field:
    def where(ctx: Context, texts: Sequence[str]) -> Clause:
        matches = listing.matching(tables.segments.c[attr], field, texts)
        return _table.c.id.in_(_SEGMENTED.where(matches))

    field = Field(
        f"provider:{attr}",
        Nullable(kind),
        attr=attr,
        default=None,
        read=Who.ADMIN,
        create=Who.ADMIN,
        get=lambda network: getattr(network.segments[0], attr),
        where=where,
    )
    return field


class Networks(OwnedResource[Network]):
    name = "network"
    table = _table
    not_found = NetworkNotFound
    filters = owned_filters(_table)
    fields = (
        *OWNED_FIELDS,
        editable("admin_state_up", Boolean(), default=True),
        editable("port_security_enabled", Boolean(), default=True),
        editable("mtu", Integer(1, 65535)),
        Field("shared", Boolean(), default=False, create=Who.ADMIN, update=Who.ADMIN),
        Field(
            "router:external",
            Boolean(),
            attr="external",
            default=False,
            create=Who.ADMIN,
            update=Who.ADMIN,
        ),
        Field("is_default", Boolean(), default=False, create=Who.ADMIN, update=Who.ADMIN),
        Field(
            "adoptable",
            Boolean(),
            default=False,
            read=Who.ADMIN,
            create=Who.ADMIN,
            update=Who.ADMIN,
        ),
        *dhcp_fields.NETWORK_FIELDS,
        constant("status", Text(), "ACTIVE"),
        Field("subnets", ListOf(Uuid(), most=1000), attr="subnet_ids"),
        _provider("network_type", Text(empty=False)),
        _provider("physical_network", Text(empty=False)),
        _provider("segmentation_id", Integer()),
        Field("segments", ListOf(_SEGMENT, 100, repeats=True), read=Who.NOBODY, create=Who.ADMIN),
        Field("provider:plugin", Text(), attr="plugin", read=Who.ADMIN, create=Who.ADMIN),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Network]:
        return records.as_networks(ctx.tx, rows)

    def seen_by_project(self) -> Clause:
        return or_(_table.c.project_id == bindparam("project"), _table.c.shared, _table.c.external)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if id:
            ctx.lock_networks(id)

    def create(self, ctx: Context, values: Values) -> Network:
        values = stamped(ctx, values)
        wanted = _pop_segment(values)
        values["plugin"] = segments.choose_plugin(ctx, values.get("plugin"), wanted)
        values.setdefault("mtu", ctx.setup.plugins[values["plugin"]].default_mtu())
        network = Network(**values)
        _check_least_mtu(network)
        _check_mtu(ctx, network)
        _check_default(ctx, network)
        return journal.add(ctx, replace(network, segments=segments.claim(ctx, network, wanted)))

    def update(self, ctx: Context, record: Network, values: Values) -> Network:
        new = replace(record, **values)
        if not new.external and "is_default" not in values:
            new = replace(new, is_default=False)
        if (new.is_default, new.external) != (record.is_default, record.external):
            _check_default(ctx, new)
        if record.shared and not new.shared:
            owner = {"network_id": record.id, "project_id": record.project_id}
            if port_id := ctx.tx.scalar(_PORT_OF_ANOTHER, **owner):
                raise InvalidSharedSetting(
                    f"Unable to reconfigure sharing settings for network {record.id}. Other "
                    f"projects are using it. Delete their ports first, such as {port_id}."
                )
        if new.mtu > record.mtu:
            segments.check_mtu(ctx, new, new.segments)
            _check_mtu(ctx, new)
        if new.mtu < IPV6_LEAST_MTU:
            versions = {subnet.ip_version for subnet in records.subnets_of(ctx.tx, record.id)}
            if 6 in versions:
                raise too_small_for_ipv6(new)
            if versions and new.mtu < IPV4_LEAST_MTU:
                raise NetworkMTUSubnetConflict(
                    f"An mtu of {new.mtu} is not valid on network {new.id} with an IPv4 subnet. "
                    f"Set it to {IPV4_LEAST_MTU} or more."
                )
            _check_least_mtu(new)
        return journal.change(ctx, record, new)

    def delete(self, ctx: Context, record: Network) -> None:
        teardown.remove_network(ctx, record)


def _pop_segment(values: Values) -> SegmentRequest:
    """From the provider fields, or from `segments`, which is how Terraform gives them."""
    plain = {key: values.pop(key) for key in SegmentRequest.__struct_fields__}
    listed = values.pop("segments", ())
    if len(listed) + any(value is not None for value in plain.values()) > 1:
        raise InvalidInput.because(
            "a network is made with one segment. Give the provider fields or one item of "
            "segments, and add any more with POST /v2.0/segments"
        )
    return SegmentRequest(**plain | (listed[0] if listed else {}))


def _check_least_mtu(network: Network) -> None:
    if network.mtu < IPV4_LEAST_MTU:
        raise InvalidInput.because(
            f"no link can have an mtu of {network.mtu}. Set it to {IPV4_LEAST_MTU} or more"
        )


def _check_mtu(ctx: Context, network: Network) -> None:
    """Only an admin can know that the hosts concerned carry more than the plugin's usual MTU."""
    most = ctx.plugin(network.plugin)[0].default_mtu()
    if network.mtu > most and not ctx.caller.is_admin:
        raise InvalidInput.because(f"Requested MTU is too big. Set mtu to {most} or less")


def _check_default(ctx: Context, network: Network) -> None:
    if not network.is_default:
        return
    if not network.external:
        raise InvalidInput.because(
            "only an external network can be the default. Set router:external, or clear is_default"
        )
    ctx.tx.lock("default network")
    if other := ctx.tx.scalar(_DEFAULT):
        raise DefaultExternalNetworkExists(
            f"A default external network already exists: {other}. Clear its is_default first."
        )


def too_small_for_ipv6(network: Network) -> NetworkMTUSubnetConflict:
    return NetworkMTUSubnetConflict(
        f"An mtu of {network.mtu} is not valid on network {network.id} with an IPv6 subnet. "
        f"Set the network's mtu to {IPV6_LEAST_MTU} or more."
    )


NETWORKS = Networks()
