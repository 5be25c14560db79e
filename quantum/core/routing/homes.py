"""A home is one host's running of one router: what it was given, and what it has reported."""

import secrets
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, func, insert, select, update

from quantum.core import journal
from quantum.core.context import Context
from quantum.db import records
from quantum.db.tables import agents
from quantum.db.tables.routing import router_hosts

Fault = Literal["", "no_address", "no_uplink", "partial"]
"""The external network has no address for it, or is out of reach, or one of its own is."""

_c = router_hosts.c
JOINED = router_hosts.outerjoin(agents, agents.c.host == _c.host)
LOST = func.coalesce(agents.c.lost, True).label("lost")
_ALL = select(router_hosts, LOST).select_from(JOINED).order_by(_c.host)
_OF_ROUTER = _ALL.where(_c.router_id == bindparam("router_id"))
_AMONG = _OF_ROUTER.where(_c.host.in_(bindparam("ids")))
_CENTRAL = _OF_ROUTER.where(_c.central)
_ON_HOST = _ALL.where(_c.host == bindparam("host"))
_ON_HOST_AMONG = _ON_HOST.where(_c.router_id.in_(bindparam("ids")))
_THIS = (_c.router_id == bindparam("router"), _c.host == bindparam("name"))
_INSERT = insert(router_hosts)
_UPDATE = update(router_hosts).where(*_THIS)
_DELETE = delete(router_hosts).where(*_THIS)


class Home(Struct, frozen=True, kw_only=True):
    router_id: str
    host: str
    central: bool = False
    gateway_id: str | None = None
    gateway_segment: str = ""
    fault: Fault = ""
    fault_detail: str = ""
    starved_on: str | None = None
    serial: str = ""
    state: str = "waiting"
    reason: str = ""
    working: frozenset[str] = frozenset()
    lost: bool = False


def of_router(ctx: Context, router_id: str, hosts: Iterable[str] | None = None) -> dict[str, Home]:
    if hosts is None:
        rows = ctx.tx.all(_OF_ROUTER, router_id=router_id)
    else:
        rows = ctx.tx.all_among(_AMONG, hosts, router_id=router_id)
    return {home.host: home for home in records.convert(rows, Home)}


def central(ctx: Context, router_id: str) -> dict[str, Home]:
    rows = ctx.tx.all(_CENTRAL, router_id=router_id)
    return {home.host: home for home in records.convert(rows, Home)}


def on_host(ctx: Context, host: str, router_ids: Iterable[str] | None = None) -> dict[str, Home]:
    if router_ids is None:
        rows = ctx.tx.all(_ON_HOST, host=host)
    else:
        rows = ctx.tx.all_among(_ON_HOST_AMONG, router_ids, host=host)
    return {home.router_id: home for home in records.convert(rows, Home)}


def save(ctx: Context, home: Home, *, is_new: bool = False) -> None:
    values = {name: value for name, value in asdict(home).items() if name in _c}
    values["working"] = sorted(home.working)
    if is_new:
        ctx.tx.run(_INSERT, **values)
    else:
        ctx.tx.run(_UPDATE, router=home.router_id, name=home.host, **values)


def tell(ctx: Context, home: Home, *, is_new: bool = False) -> None:
    """Save it, give its host the router afresh, and have that report."""
    save(ctx, replace(home, serial=secrets.token_hex(8)), is_new=is_new)
    journal.tell_router(ctx, home.host, home.router_id)


def remove(ctx: Context, home: Home) -> None:
    ctx.tx.run(_DELETE, router=home.router_id, name=home.host)
    journal.tell_router(ctx, home.host, home.router_id)
