"""Neutron's segments API. `quantum.core.segments` claims and frees what it asks for."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from quantum.core import journal, presence, segments
from quantum.core.access import PLUGGERS, Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import Integer, Nullable, Text, Time, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.owned import editable
from quantum.core.resource import Resource
from quantum.db import records, tables
from quantum.db.transaction import Rows
from quantum.errors import InvalidInput, SegmentInUse, SegmentNotFound
from quantum.model import Network, Segment
from quantum.plugin import SegmentRequest

MAX_SEGMENTS = 1000

_table, _bindings = tables.segments, tables.bindings
_NETWORK_OF = select(_table.c.network_id).where(_table.c.id == bindparam("id"))
_UPDATE = update(_table).where(_table.c.id == bindparam("key"))
_SUBNET_ON = select(tables.subnets.c.id).where(tables.subnets.c.segment_id == bindparam("id"))
_BOUND = select(_bindings.c.port_id, _bindings.c.host).where(
    _bindings.c.segment_id == bindparam("id")
)
_BLOCKER = _BOUND.where(_bindings.c.role != "dhcp").limit(1)


class NetworkSegment(Segment, frozen=True, kw_only=True):
    network_id: str
    description: str
    created_at: str
    updated_at: str
    revision_number: int


class Segments(Resource[NetworkSegment]):
    name = "segment"
    table = _table
    not_found = SegmentNotFound
    readers = PLUGGERS
    fields = (
        Field("id", Uuid()),
        editable("name", Nullable(Text(), ""), default=""),
        editable("description", Nullable(Text(), ""), default=""),
        Field("network_id", Uuid(), required=True, create=Who.ANYONE),
        Field("network_type", Text(empty=False), required=True, create=Who.ANYONE),
        Field("physical_network", Nullable(Text(empty=False)), default=None, create=Who.ANYONE),
        Field("segmentation_id", Nullable(Integer()), default=None, create=Who.ANYONE),
        Field("created_at", Time()),
        Field("updated_at", Time()),
        Field("revision_number", Integer()),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[NetworkSegment]:
        return records.convert(rows, NetworkSegment)

    def seen_by(self, role: str) -> Clause:
        return ~_table.c.retired

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        named = [ctx.tx.scalar(_NETWORK_OF, id=id)] if id else [v["network_id"] for v in items]
        ctx.lock_networks(*named)

    def create(self, ctx: Context, values: Values) -> NetworkSegment:
        network = NETWORKS.find(ctx, values["network_id"])
        if len(network.segments) >= MAX_SEGMENTS:
            raise InvalidInput.because(
                f"network_id names a network that has {MAX_SEGMENTS} segments. Use another network"
            )
        wanted = SegmentRequest(**{key: values[key] for key in SegmentRequest.__struct_fields__})
        (segment,) = segments.claim(ctx, network, wanted)
        ctx.tx.run(_UPDATE, key=segment.id, name=values["name"], description=values["description"])
        _announce(ctx, network)
        return self.find(ctx, segment.id)

    def update(self, ctx: Context, record: NetworkSegment, values: Values) -> NetworkSegment:
        if replace(record, **values) == record:
            return record
        network = records.network(ctx.tx, record.network_id)
        values = {**values, "revision_number": record.revision_number + 1, "updated_at": ctx.tx.now}
        ctx.tx.run(_UPDATE, key=record.id, **values)
        _announce(ctx, network)
        return replace(record, **values)

    def delete(self, ctx: Context, record: NetworkSegment) -> None:
        network = records.network(ctx.tx, record.network_id)
        if reason := _use_of(ctx, network, record.id):
            raise SegmentInUse(f"Segment '{record.id}' cannot be deleted: {reason}.")
        for port_id, host in ctx.tx.all(_BOUND, id=record.id):  # DHCP finds another segment.
            presence.detach(ctx, records.port(ctx.tx, port_id), host)
        ctx.tx.run(_UPDATE, key=record.id, retired=True)
        segments.free_uncarried(ctx, network.id)
        _announce(ctx, network)


def _use_of(ctx: Context, network: Network, segment_id: str) -> str | None:
    if subnet_id := ctx.tx.scalar(_SUBNET_ON, id=segment_id):
        return f"subnet {subnet_id} belongs to it. Delete its subnets first"
    if bound := ctx.tx.first(_BLOCKER, id=segment_id):
        return f"port {bound.port_id} is bound to it on {bound.host}. Unbind its ports first"
    if len(network.segments) == 1:
        return "it is its network's only one. Add another first, or delete the network"
    return None


def _announce(ctx: Context, before: Network) -> None:
    journal.change(ctx, before, records.network(ctx.tx, before.id))
    journal.renew(ctx, before.id)


SEGMENTS = Segments()
