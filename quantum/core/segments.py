"""Claims segments for networks, and frees them once no host can still be carrying them."""

import uuid
from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, exists, func, insert, select, update

from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import carriers, segments
from quantum.db.transaction import Tx
from quantum.errors import (
    ApiError,
    FlatNetworkInUse,
    InvalidInput,
    TunnelIdInUse,
    VlanIdInUse,
)
from quantum.hints import nearest, shown
from quantum.model import Network, Segment
from quantum.plugin import SegmentRequest

_LOCK = "segment ids"

_USED = select(func.count()).where(
    segments.c.network_type == bindparam("network_type"),
    segments.c.segmentation_id.between(bindparam("low"), bindparam("high")),
)
# Two statements, because "is not distinct from" would not use the index.
_USED_ON = _USED.where(segments.c.physical_network == bindparam("physical_network"))
_USED_ON_NONE = _USED.where(segments.c.physical_network.is_(None))
_HOLDER = select(segments).where(segments.c.claim == bindparam("claim"))
_CARRIED_BY = (
    select(carriers.c.host)
    .where(carriers.c.segment_id == bindparam("segment_id"))
    .order_by(carriers.c.host)
    .limit(5)
)
_LAST_POSITION = select(func.max(segments.c.position)).where(
    segments.c.network_id == bindparam("network_id")
)
_INSERT = insert(segments)
_RETIRE = update(segments).where(segments.c.network_id == bindparam("key")).values(retired=True)
_FREE = (
    delete(segments)
    .where(
        segments.c.network_id == bindparam("network_id"),
        segments.c.retired,
        ~exists().where(carriers.c.segment_id == segments.c.id),
    )
    .returning(segments)
)


def choose_plugin(ctx: Context, named: str | None, wanted: SegmentRequest) -> str:
    plugins = ctx.setup.plugins
    if named is not None and named not in plugins:
        hint = nearest(named, plugins)
        raise InvalidInput(
            f"Invalid input for operation: provider:plugin {shown(named)} is not enabled. {hint}"
        )
    by_type = (name for name, each in plugins.items() if wanted.network_type in each.network_types)
    return named or next(by_type, next(iter(plugins)))


def claim(ctx: Context, network: Network, wanted: SegmentRequest) -> tuple[Segment, ...]:
    """Ask the network's plugin for a new network's segments, or for one more, and store them."""
    plugin, handle = ctx.plugin(network.plugin)
    if plugin.network_types and wanted.network_type not in {None, *plugin.network_types}:
        raise InvalidInput.because(
            f"provider:network_type value {shown(wanted.network_type)} not supported by the plugin "
            f"'{network.plugin}'. Use {' or '.join(sorted(plugin.network_types))}, or enable a "
            "plugin that makes that type under [server] plugins. `quantum plugins` lists them"
        )
    chosen = plugin.allocate(handle, network, wanted)
    _check_answer(network.plugin, chosen, wanted)
    first = 0
    if network.segments:
        chosen, first = chosen[:1], ctx.tx.scalar(_LAST_POSITION, network_id=network.id) + 1
    check_mtu(ctx, network, chosen)
    stamps = {"created_at": ctx.tx.now, "updated_at": ctx.tx.now, "revision_number": 1}
    fresh = {**stamps, "description": "", "retired": False}
    ctx.tx.lock(_LOCK)
    stored = tuple(replace(segment, id=str(uuid.uuid4())) for segment in chosen)
    for position, segment in enumerate(stored, first):
        text = _claim(segment.network_type, segment.physical_network, segment.segmentation_id)
        if holder := ctx.tx.first(_HOLDER, claim=text):
            raise _in_use(ctx.tx, segment, holder.id if holder.retired else None)
        place = {"network_id": network.id, "plugin": network.plugin, "position": position}
        ctx.tx.run(_INSERT, **asdict(segment), **place, **fresh, claim=text)
    return stored


def check_mtu(ctx: Context, network: Network, carrying: Sequence[Segment]) -> None:
    plugin = ctx.plugin(network.plugin)[0]
    most = min(filter(None, map(plugin.max_mtu, carrying)), default=network.mtu)
    if network.mtu > most:
        raise InvalidInput.because(
            f"Requested MTU is too big: a segment of the network cannot carry {network.mtu}. Set "
            f"the network's mtu to {most} or less, or have the operator raise the MTU in "
            f"[{network.plugin}]"
        )


def ids_used(tx: Tx, network_type: str, physical_network: str | None, low: int, high: int) -> int:
    used = _USED_ON_NONE if physical_network is None else _USED_ON
    space = {"network_type": network_type, "physical_network": physical_network}
    return int(tx.scalar(used, **space, low=low, high=high))


def lowest_free_id(
    tx: Tx, network_type: str, physical_network: str | None, low: int, high: int
) -> int | None:
    tx.lock(_LOCK)

    def full_to(end: int) -> bool:
        return ids_used(tx, network_type, physical_network, low, end) > end - low

    # The answer is at most this far along, and is exactly there unless ids have been freed.
    free = low + ids_used(tx, network_type, physical_network, low, high)
    if not full_to(free - 1):
        free = low + bisect_left(range(low, free), True, key=lambda end: not full_to(end))
    return free if free <= high else None


def retire(ctx: Context, network: Network) -> None:
    ctx.tx.run(_RETIRE, key=network.id, retired_by=network.project_id)
    free_uncarried(ctx, network.id)


def free_uncarried(ctx: Context, network_id: str) -> None:
    """Give a network's deleted segments back to its plugin, unless a host may still carry them."""
    rows = ctx.tx.all(_FREE, network_id=network_id)
    for row, segment in zip(rows, records.convert(rows, Segment), strict=True):
        plugin, handle = ctx.plugin(row.plugin)
        plugin.release(handle, segment)


def _claim(network_type: str, physical_network: str | None, number: int | None) -> str | None:
    if physical_network is None and number is None:
        return None
    return f"{network_type}:{physical_network or ''}:{'' if number is None else number}"


def _check_answer(name: str, chosen: Sequence[Segment], wanted: SegmentRequest) -> None:
    if not chosen or not all(isinstance(segment, Segment) for segment in chosen):
        raise TypeError(f"The plugin '{name}' must allocate one Segment or more, not {chosen!r}.")
    for key, value in asdict(wanted).items():
        if value is not None and value != getattr(chosen[0], key):
            raise InvalidInput.because(
                f"the plugin '{name}' cannot give provider:{key} {shown(value)}. Leave it out"
            )


def _in_use(tx: Tx, segment: Segment, retired_id: str | None) -> ApiError:
    mend = "Choose another."
    if retired_id:
        hosts = ", ".join(row.host for row in tx.all(_CARRIED_BY, segment_id=retired_id))
        mend = (
            f"It was deleted, but these hosts have not confirmed its removal: {hosts}. "
            "Start their agents, or run `quantum host evict HOST`."
        )
    number, physical = segment.segmentation_id, segment.physical_network
    start = "Unable to create the network or segment."
    if number is None:
        return FlatNetworkInUse(f"{start} Physical network {physical} is in use. {mend}")
    if physical is None:
        return TunnelIdInUse(f"{start} The tunnel ID {number} is in use. {mend}")
    return VlanIdInUse(
        f"{start} The VLAN {number} on physical network {physical} is in use. {mend}"
    )
