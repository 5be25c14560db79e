"""Routers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from quantum.core import journal, status
from quantum.core.access import Who
from quantum.core.addressing import Wish
from quantum.core.context import Context
from quantum.core.fields import Field, Values
from quantum.core.kinds import (
    Boolean,
    Choice,
    Ip,
    Kind,
    ListOf,
    Nullable,
    Object,
    Schema,
    Text,
    Uuid,
    or_null,
)
from quantum.core.networks import NETWORKS
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.core.routing import checks, claims, external, placement, translations, wiring
from quantum.core.routing.checks import OTHER_MODES, bad
from quantum.core.routing.wiring import Wiring
from quantum.core.subnets import HOST_ROUTE
from quantum.db import records
from quantum.db.tables import addresses, subnets
from quantum.db.tables.routing import router_hosts, router_interfaces, routers
from quantum.db.transaction import Rows
from quantum.errors import (
    PolicyNotAuthorized,
    RouterExternalGatewayInUseByFloatingIp,
    RouterInUse,
    RouterNotFound,
)
from quantum.model import Router

MAX_ITEMS = 256
_LABELS = {"name", "description", "tags"}
_CHOOSER = Who.MODE_CHOOSER

_EDGE_ADDRESSES = (
    select(router_hosts.c.router_id, addresses.c.ip_address)
    .join_from(router_hosts, addresses, addresses.c.port_id == router_hosts.c.gateway_id)
    .where(router_hosts.c.router_id.in_(bindparam("ids")))
    .order_by(addresses.c.ip_address)
)
_VOUCH_FOR_IPV4 = (
    update(router_interfaces)
    .where(
        router_interfaces.c.router_id == bindparam("id"),
        select(subnets.c.ip_version)
        .where(subnets.c.id == router_interfaces.c.subnet_id)
        .scalar_subquery()
        == 4,
    )
    .values(vouched=True)
)


class Gateway(NamedTuple):
    """A request's `external_gateway_info`."""

    network_id: str | None = None
    enable_snat: bool | None = None
    external_fixed_ips: tuple[Wish, ...] | None = None


class _GatewayInfo(Kind):
    _WISH = Object(Wish, {"subnet_id": Uuid(), "ip_address": Ip()}, all_required=False)
    _KEYS = Object(
        Gateway,
        {
            "network_id": Uuid(),
            "enable_snat": Nullable(Boolean()),
            "external_fixed_ips": Nullable(ListOf(_WISH, most=8, repeats=True)),
        },
        all_required=False,
    )

    def schema(self, reply: bool) -> Schema:
        schema = self._KEYS.schema(reply)
        del schema["minProperties"]
        return or_null(schema)

    def parse(self, value: Any) -> Gateway:
        if value is None or value == {}:
            return Gateway()
        gateway: Gateway = self._KEYS.parse(value)
        if gateway.network_id is None:
            raise ValueError("it has no network_id. Give that, or {} for no gateway")
        return gateway


def _gateway_info(router: Router) -> dict[str, Any] | None:
    if router.external_network_id is None:
        return None
    return {
        "network_id": router.external_network_id,
        "enable_snat": router.enable_snat,
        "external_fixed_ips": router.external_fixed_ips,
    }


class Routers(OwnedResource[Router]):
    name = "router"
    table = routers
    not_found = RouterNotFound
    filters = owned_filters(routers)
    fields = (
        *OWNED_FIELDS,
        editable("admin_state_up", Boolean(), default=True),
        *(
            Field(name, Nullable(Boolean()), read=_CHOOSER, create=_CHOOSER, update=_CHOOSER)
            for name in ("distributed", "ha")
        ),
        editable("external_gateway_info", _GatewayInfo(), attr="gateway", get=_gateway_info),
        Field("routes", Nullable(ListOf(HOST_ROUTE, MAX_ITEMS), ()), update=Who.ANYONE),
        Field("source_addresses", ListOf(Ip(), MAX_ITEMS)),
        Field("status", Choice(("ACTIVE", "BUILD", "DOWN", "ERROR"))),
        Field("status_reason", Text(status.MAX_REASON)),
        Field("status_detail", Text(status.MAX_REASON), read=Who.ADMIN),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Router]:
        sources = defaultdict(list)
        for row in rows:
            sources[row.id] = [fixed["ip_address"] for fixed in row.external_fixed_ips]
        for row in ctx.tx.all_among(_EDGE_ADDRESSES, (row.id for row in rows if row.distributed)):
            sources[row.router_id].append(row.ip_address)
        return records.convert(rows, Router, source_addresses=sources)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if id and items[0] and items[0].keys() <= _LABELS:
            wiring.lock_routers(ctx, id)
        else:
            named = (values.get("gateway", Gateway()).network_id for values in items)
            placement.lock(ctx, id or "", (), [*filter(None, named)])

    def create(self, ctx: Context, values: Values) -> Router:
        wired = unplaced(ctx, values)
        placement.everywhere(ctx, wired)
        return self.find(ctx, wired.router.id)

    def update(self, ctx: Context, record: Router, values: Values) -> Router:
        before, values = wiring.read(ctx, record.id), dict(values)
        gateway = values.pop("gateway", None)
        router = replace(before.router, **values | _mode(values, record.mode))
        if gateway is None and values.keys() <= _LABELS:
            journal.change(ctx, before.router, router)
        else:
            journal.change(ctx, before.router, _with_gateway(ctx, router, gateway, record))
            if gateway and gateway.enable_snat is False and ctx.caller.is_admin:
                ctx.tx.run(_VOUCH_FOR_IPV4, id=record.id)
            changed(ctx, before)
        return self.find(ctx, record.id)

    def delete(self, ctx: Context, record: Router) -> None:
        wired = wiring.read(ctx, record.id)
        if port_ids := sorted({each.port_id for each in wired.interfaces}):
            raise RouterInUse(
                f"Router {record.id} has ports still attached: {', '.join(port_ids[:5])}. "
                "Remove its interfaces first."
            )
        placement.nowhere(ctx, wired)
        if record.gateway_port_id:
            claims.remove(ctx, record.gateway_port_id)
        journal.remove(ctx, wired.router)


def unplaced(ctx: Context, values: Values) -> Wiring:
    """Store a new router. The caller must then put it on its hosts."""
    values = stamped(ctx, values)
    gateway = values.pop("gateway", None)
    router = Router(**values | _mode(values, ctx.setup.default_router_mode))
    return Wiring(journal.add(ctx, _with_gateway(ctx, router, gateway, router)), [])


def changed(ctx: Context, before: Wiring) -> None:
    """Check a router that has been changed in the store, and bring its hosts into line."""
    wired = wiring.read(ctx, before.router.id)
    checks.check(ctx, wired, before)
    if wired != before:
        placement.everywhere(ctx, wired)


def _mode(values: Values, otherwise: str) -> Values:
    distributed, ha = values.get("distributed"), values.get("ha")
    if distributed and ha:
        raise bad(
            "distributed and ha cannot both be true. Choose distributed, for a gateway on each "
            "guest's host, or ha, for one on a network host with a standby"
        )
    if distributed or ha:
        return {"distributed": bool(distributed), "ha": bool(ha)}
    return {
        "distributed": distributed is None and otherwise == "distributed",
        "ha": ha is None and otherwise == "ha",
    }


def _with_gateway(ctx: Context, router: Router, gateway: Gateway | None, old: Router) -> Router:
    """Anyone may send back what they were shown."""
    if gateway is None:
        return external.with_own_port(ctx, router, ())
    network_id, stays = gateway.network_id, gateway.network_id == old.external_network_id
    if network_id and not NETWORKS.find_row(ctx, network_id).external:
        raise bad(f"Network {network_id} is not an external network. Name one with router:external")
    if not stays and (used := translations.of_router(ctx, router.id)):
        raise RouterExternalGatewayInUseByFloatingIp(
            f"Gateway cannot be updated for router {router.id}, since a gateway to external "
            f"network {old.external_network_id} is required by one or more floating IPs. "
            f"Disassociate them first, such as {used[0].floating_ip_address}."
        )
    usual = old.enable_snat or not stays
    enable_snat = usual if gateway.enable_snat is None else gateway.enable_snat
    wishes = gateway.external_fixed_ips or ()
    if stays and {*wishes} == {Wish(f.subnet_id, f.ip_address) for f in old.external_fixed_ips}:
        wishes = ()
    if (wishes or (usual and not enable_snat)) and not ctx.caller.is_admin:
        what = "choose external_fixed_ips" if wishes else "turn enable_snat off"
        raise PolicyNotAuthorized(f"Only an admin can {what}. Leave it out, or ask an admin.")
    if wishes and router.distributed:
        raise bad(
            "a distributed router uses its hosts' external addresses, so external_fixed_ips "
            f"cannot be chosen. {OTHER_MODES}"
        )
    router = replace(router, external_network_id=network_id, enable_snat=enable_snat)
    return external.with_own_port(ctx, router, wishes)


ROUTERS = Routers()
