"""Narrows a network's segments to those that a port can use on a host.

That matters on a routed network: one whose subnets each belong to a segment.
"""

from collections.abc import Mapping, Sequence

from quantum.core import room
from quantum.core.context import Context
from quantum.db import records
from quantum.errors import (
    ApiError,
    BindingFailed,
    HostNotCompatibleWithFixedIps,
    HostNotConnectedToAnySegment,
    IpAddressGenerationFailure,
)
from quantum.hints import shown
from quantum.model import Host, Network, Port, Segment, Subnet


class Misplaced(BindingFailed):
    """A request that chose the host is refused with `refusal`. Otherwise the binding just fails."""

    def __init__(self, refusal: ApiError) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal


def is_routed(subnets: Sequence[Subnet]) -> bool:
    return any(subnet.segment_id for subnet in subnets)


def home_of(port: Port, subnets: Sequence[Subnet]) -> str | None:
    """The segment that a port's addresses tie it to."""
    held = {fixed.subnet_id for fixed in port.fixed_ips}
    return next((subnet.segment_id for subnet in subnets if subnet.id in held), None)


def offered(ctx: Context, network: Network, hosts: Sequence[str]) -> Mapping[str, set[str]]:
    """By host, the ids of the segments that the plugin lets its guests join."""
    plugin, handle = ctx.plugin(network.plugin)
    found = plugin.segments_for(handle, network, hosts)
    return {host: {segment.id for segment in found.get(host, ())} for host in hosts}


def reaches(ctx: Context, network: Network, host: Host, segment: Segment) -> bool:
    """By an uplink of its own, or by one that the plugin has its agent make."""
    if host.reaches(segment):
        return True
    return host.runs_services and bool(ctx.plugin(network.plugin)[0].host_bridge(segment))


def usable(
    ctx: Context, port: Port, network: Network, host: Host | None, current: str | None
) -> tuple[Segment, ...]:
    """The choices on `port.host`, or `Misplaced`. `host` is None if it has not registered.

    A port may always stay on `current`, the segment that it is bound to there.
    """
    allowed = network.segments
    if not port.device_owner.startswith("network:"):
        ids = {*offered(ctx, network, [port.host])[port.host], current}
        allowed = tuple(segment for segment in allowed if segment.id in ids)
    reached = tuple(each for each in allowed if host is None or reaches(ctx, network, host, each))
    if len(network.segments) == len(reached) == 1:
        return reached
    subnets = records.subnets_of(ctx.tx, network.id)
    if allowed and not is_routed(subnets):
        return allowed  # The plugin says best why a host reaches none of them.
    if room.is_waiting(port):
        return _with_room(ctx, port, reached, is_sure=host is not None)
    if not reached:
        raise _not_connected(port)
    home = home_of(port, subnets)
    if fitting := tuple(segment for segment in reached if home in (None, segment.id)):
        return fitting
    raise Misplaced(
        HostNotCompatibleWithFixedIps(
            f"Host {shown(port.host)} is not connected to segment {home}, which the fixed_ips of "
            f"port {port.id} belong to. Choose a host that is, or change fixed_ips too."
        )
    )


def foregone(ctx: Context, narrowed: Network) -> str | None:
    """A segment to address a port from, if it makes no difference which of these it is bound to."""
    if len(narrowed.segments) > 1 and is_routed(records.subnets_of(ctx.tx, narrowed.id)):
        return None
    return narrowed.segments[0].id


def _with_room(
    ctx: Context, port: Port, reached: Sequence[Segment], is_sure: bool
) -> tuple[Segment, ...]:
    rooms = room.by_segment(ctx.tx, port.network_id)
    addressed = tuple(segment for segment in reached if segment.id in rooms)
    if not addressed:
        raise _not_connected(port)
    if roomy := tuple(segment for segment in addressed if rooms[segment.id]):
        return roomy if is_sure else addressed
    raise Misplaced(
        IpAddressGenerationFailure(
            f"No more IP addresses available on network {port.network_id} for host "
            f"{shown(port.host)}. Choose a host from GET /v2.0/networks/{port.network_id}/hosts, "
            f"or add a subnet to segment {addressed[0].id}."
        )
    )


def _not_connected(port: Port) -> Misplaced:
    return Misplaced(
        HostNotConnectedToAnySegment(
            f"Host {shown(port.host)} is not connected to any segment of network "
            f"{port.network_id} that can serve the port. It needs an uplink to a segment that has "
            "a subnet and, where segments are named for clusters, a place in that cluster."
        )
    )
