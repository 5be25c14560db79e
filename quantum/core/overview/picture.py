"""Which networks, routers and guests to draw, a page of networks at a time."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import and_, bindparam, exists, func, or_, select

from quantum.core.context import Context
from quantum.core.networks import NETWORKS
from quantum.core.overview import guests
from quantum.core.overview.scope import Scope
from quantum.core.subnets import SUBNETS
from quantum.db.tables import networks, ports, segments, subnets
from quantum.db.tables.routing import router_interfaces, routers
from quantum.db.transaction import Rows
from quantum.model.overview import DrawnNetwork, DrawnRouter, GuestPorts, Picture

GUESTS_A_NETWORK = 11
LONE_ROUTERS = 20

_LEGS = select(router_interfaces.c.router_id, subnets.c.network_id).select_from(
    router_interfaces.join(subnets).join(routers)
)
_CIDRS = (
    select(subnets.c.network_id, subnets.c.cidr)
    .where(subnets.c.network_id.in_(bindparam("ids")))
    .order_by(subnets.c.position)
)
_SEGMENTS = (
    select(segments)
    .where(segments.c.network_id.in_(bindparam("ids")), ~segments.c.retired)
    .order_by(segments.c.position)
)


def draw(ctx: Context, scope: Scope, *, offset: int, limit: int) -> Picture:
    """The scope's own networks, and those that it has a guest or a router's interface on.

    Those with a port in trouble come first.
    """
    seen = NETWORKS.visible(ctx.caller).params(ctx.caller.scope)
    found = guests.ranked(ctx, scope)
    worst = select(found.c.network_id, func.min(found.c.rank).label("rank"))
    ranks = {row.network_id: row.rank for row in ctx.tx.all(worst.group_by(found.c.network_id))}
    legs = defaultdict(set)
    for router_id, network_id in ctx.tx.all(_LEGS.where(scope.has(routers))):
        legs[network_id].add(router_id)
    concerned = or_(
        and_(scope.has(networks), ~networks.c.external),
        networks.c.id.in_(select(found.c.network_id)),
        networks.c.id.in_(_LEGS.with_only_columns(subnets.c.network_id).where(scope.has(routers))),
    )
    fine = guests.RANK["active"]
    every = sorted(
        ctx.tx.all(seen.where(concerned)),
        key=lambda row: (min(ranks.get(row.id, fine), fine), row.project_id, row.name, row.id),
    )
    page = every[offset : offset + limit]

    by_id = select(routers).where(routers.c.id.in_(bindparam("ids")))
    rows = [*ctx.tx.all_among(by_id, {id for row in page for id in legs[row.id]})]
    if not offset:
        lone = ~exists().where(router_interfaces.c.router_id == routers.c.id)
        named = select(routers).where(scope.has(routers), lone).order_by(*routers.c["name", "id"])
        rows += ctx.tx.all(named.limit(LONE_ROUTERS))
    gateways = {row.external_network_id for row in rows} - {None}
    outside = ctx.tx.all(seen.where(networks.c.id.in_(gateways)).order_by(networks.c.name))
    return Picture(
        total=len(every),
        networks=_networks(ctx, page, _guests(ctx, scope, [row.id for row in page])),
        outside=_networks(ctx, outside, {}),
        routers=[
            DrawnRouter(
                id=row.id,
                name=row.name,
                status=row.status,
                status_reason=row.status_reason,
                external_network_id=row.external_network_id,
                network_ids=[each.id for each in page if row.id in legs[each.id]],
            )
            for row in sorted(rows, key=lambda row: (row.name, row.id))
        ],
    )


def _guests(ctx: Context, scope: Scope, network_ids: Sequence[str]) -> dict[str, GuestPorts]:
    found = guests.ranked(ctx, scope, ports.c.network_id.in_(network_ids))
    place = func.row_number().over(partition_by=found.c.network_id, order_by=guests.order(found))
    total = func.count().over(partition_by=found.c.network_id)
    placed = select(found, place.label("place"), total.label("total")).subquery()
    first = select(placed).where(placed.c.place <= GUESTS_A_NETWORK).order_by(placed.c.place)
    rows = ctx.tx.all(first)
    by_network = {row.network_id: GuestPorts(total=row.total, ports=[]) for row in rows}
    for port in guests.describe(ctx, rows):
        by_network[port.network_id].ports.append(port)
    return by_network


def _networks(ctx: Context, rows: Rows, held: dict[str, GuestPorts]) -> list[DrawnNetwork]:
    caller, ids = ctx.caller, [row.id for row in rows]
    cidrs, carried = defaultdict(list), defaultdict(list)
    seen = _CIDRS.where(SUBNETS.seen_by(caller.role))
    for id, cidr in ctx.tx.all_among(seen, ids, **caller.scope):
        cidrs[id].append(cidr)
    for each in ctx.tx.all_among(_SEGMENTS, ids if caller.is_admin else ()):
        number, kind = each.segmentation_id, each.network_type
        carried[each.network_id].append(kind if number is None else f"{kind.upper()} {number}")
    return [
        DrawnNetwork(
            id=row.id,
            name=row.name,
            project_id=row.project_id,
            enabled=row.admin_state_up,
            shared=row.shared,
            external=row.external,
            cidrs=cidrs[row.id],
            segments=carried[row.id] if caller.is_admin else None,
            guests=held.get(row.id) or GuestPorts(total=0, ports=[]),
        )
        for row in rows
    ]
