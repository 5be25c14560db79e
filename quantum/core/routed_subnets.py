"""The rules for a subnet's `segment_id`. Either all of a network's subnets have one, or none."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import bindparam, select

from quantum.core import locality, room
from quantum.core.context import Context
from quantum.core.network_segments import SEGMENTS
from quantum.db import records
from quantum.db.tables import bindings
from quantum.errors import (
    NetworkIdsDontMatch,
    NoUpdateSubnetWhenMultipleSegmentsOnNetwork,
    SubnetSegmentAssociationChangeNotAllowed,
    SubnetsNotAllAssociatedWithSegments,
)
from quantum.model import Network, Port, Subnet

_BOUND_ON = select(bindings.c.port_id).where(bindings.c.segment_id == bindparam("segment_id"))


def placed(ctx: Context, network: Network, subnet: Subnet, others: Sequence[Subnet]) -> Subnet:
    """A new subnet, with its segment checked, or filled in if it needs one and has no choice."""
    if subnet.segment_id:
        _check_network(ctx, subnet)
    elif ctx.plugin(network.plugin)[0].routed:
        if len(network.segments) > 1:
            raise SubnetsNotAllAssociatedWithSegments(
                f"Each subnet of network {network.id} belongs to one segment. Give a segment_id."
            )
        subnet = replace(subnet, segment_id=network.segments[0].id)
    _check_alike(subnet, others)
    return subnet


def check_move(ctx: Context, old: Subnet, new: Subnet) -> None:
    """A network of one segment and one subnet can become a routed one. Nothing else changes."""
    if old.segment_id:
        raise SubnetSegmentAssociationChangeNotAllowed(
            f"Subnet {old.id} belongs to a segment, and cannot change it. Make another subnet."
        )
    network = records.network(ctx.tx, old.network_id)
    _check_network(ctx, new)
    _check_alike(new, [s for s in records.subnets_of(ctx.tx, network.id) if s.id != new.id])
    if len(network.segments) > 1:
        raise NoUpdateSubnetWhenMultipleSegmentsOnNetwork(
            f"Network {network.id} has several segments, and the subnet's ports may be on any. "
            "Set segment_id before adding the second."
        )


def ports_within(ctx: Context, subnet: Subnet, others: Sequence[Subnet]) -> list[Port]:
    """The ports that are on a subnet's segment. One that is waiting is on none yet."""
    ports = [p for p in records.ports_of(ctx.tx, subnet.network_id) if not room.is_waiting(p)]
    if subnet.segment_id is None:
        return ports
    bound = {row.port_id for row in ctx.tx.all(_BOUND_ON, segment_id=subnet.segment_id)}
    return [p for p in ports if p.id in bound or locality.home_of(p, others) == subnet.segment_id]


def _check_network(ctx: Context, subnet: Subnet) -> None:
    segment = SEGMENTS.find_row(ctx, str(subnet.segment_id))
    if segment.network_id != subnet.network_id:
        raise NetworkIdsDontMatch(
            f"Segment {segment.id} is not one of network {subnet.network_id}. "
            "Give the segment_id of one that is."
        )


def _check_alike(subnet: Subnet, others: Sequence[Subnet]) -> None:
    if others and locality.is_routed(others) != bool(subnet.segment_id):
        mend = "Leave segment_id out." if subnet.segment_id else "Give a segment_id."
        raise SubnetsNotAllAssociatedWithSegments(
            f"Either all the subnets of network {subnet.network_id} belong to segments, "
            f"or none does. {mend}"
        )
