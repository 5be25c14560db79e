"""Agents, as an admin sees them: one for each host that has registered."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, false, not_, or_, select, true, update

from quantum.core import bindings, carriers, vifs
from quantum.core.access import READERS, Who
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values, constant
from quantum.core.kinds import Boolean, Dictionary, Nullable, Text, Time, Uuid
from quantum.core.resource import Resource
from quantum.db import records, tables
from quantum.db.transaction import Rows, timestamp
from quantum.errors import AgentNotFound
from quantum.model import Host
from quantum.model.hoststate import Stray

_table = tables.agents
_HOST_OF = select(_table.c.host).where(_table.c.id == bindparam("id"))
_UPDATE = update(_table).where(_table.c.id == bindparam("key"))
_DELETE = delete(_table).where(_table.c.id == bindparam("id"))
_TYPE = "Quantum agent"
_SWITCH = _table.c.registration["switch"].as_string()
_TYPES: dict[str, Clause] = {
    _TYPE: true(),
    **dict.fromkeys(("DHCP agent", "L3 agent", "Metadata agent"), _table.c.runs_services),
    "Open vSwitch agent": _SWITCH == "ovs",
    "Linux bridge agent": _SWITCH == "linuxbridge",
}


class Agent(Struct, frozen=True, kw_only=True):
    id: str
    host: str
    registration: Host
    description: str
    admin_state_up: bool
    strays: tuple[Stray, ...]
    problems: tuple[str, ...]
    created_at: str
    started_at: str
    heard_at: float
    protocol: int
    alive: bool


def _by_life(ctx: Context, texts: Sequence[str]) -> Clause:
    alive = _table.c.heard_at > ctx.alive_since
    return or_(*(alive if Boolean().check("alive", text) else not_(alive) for text in set(texts)))


def _by_type(ctx: Context, texts: Sequence[str]) -> Clause:
    """A host's one agent answers to the type of each of Neutron's whose work it can do."""
    return or_(false(), *(_TYPES[text] for text in _TYPES.keys() & texts))


def _configurations(agent: Agent) -> dict[str, Any]:
    registered = msgspec.structs.asdict(agent.registration)
    del registered["name"]
    found = {"strays": agent.strays, "problems": agent.problems}
    return {**registered, "protocol": agent.protocol, **found}


class Agents(Resource[Agent]):
    name = "agent"
    table = _table
    not_found = AgentNotFound
    verbs = ("update", "delete")
    readers = READERS
    fields = (
        Field("id", Uuid()),
        Field("host", Text()),
        Field("agent_type", Text(), get=lambda agent: _TYPE, where=_by_type),
        constant("binary", Text(), "quantum-agent"),
        constant("topic", Text(), "N/A"),
        constant("availability_zone", Nullable(Text()), None),
        Field("description", Nullable(Text(), ""), update=Who.ADMIN),
        Field("admin_state_up", Boolean(), update=Who.ADMIN),
        Field("alive", Boolean(), where=_by_life),
        Field("configurations", Dictionary(), get=_configurations),
        Field("created_at", Time()),
        Field("started_at", Time()),
        Field("heartbeat_timestamp", Time(), get=lambda agent: timestamp(agent.heard_at)),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Agent]:
        since = ctx.alive_since
        alive = {row.id: row.heard_at > since for row in rows}
        return records.convert(rows, Agent, alive=alive)

    def seen_by(self, role: str) -> Clause:
        """As in Neutron, a project's list is empty rather than refused."""
        return true() if role == "admin" else false()

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        if host := ctx.tx.scalar(_HOST_OF, id=id):
            bindings.lock_host(ctx, host)

    def update(self, ctx: Context, record: Agent, values: Values) -> Agent:
        """A disabled host keeps its ports and takes no new ones."""
        if values:
            ctx.tx.run(_UPDATE, key=record.id, **values)
        if values.get("admin_state_up") and not record.admin_state_up:
            bindings.rebind_all(ctx, record.host)
        return replace(record, **values)

    def delete(self, ctx: Context, record: Agent) -> None:
        """Evict the host: the admin vouches that it carries nothing any more."""
        ctx.tx.run(_DELETE, id=record.id)
        vifs.abandon(ctx, record.host)
        bindings.evict(ctx, record.host)
        carriers.confirm(ctx, record.host, carriers.leaving(ctx.tx, record.host))


AGENTS = Agents()
