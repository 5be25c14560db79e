"""Each listener's place in the change log, and the holds that it has on ports."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import bindparam, delete, insert, select, update

from quantum.core import status
from quantum.core.access import ADMINS
from quantum.core.context import Context
from quantum.core.fields import Field
from quantum.core.kinds import Boolean, Integer, Text
from quantum.core.resource import Resource
from quantum.db import changelog, records, tables
from quantum.db.transaction import Entry, Rows
from quantum.errors import ListenerNotFound
from quantum.model import Binding
from quantum.plugin import Placement, Snapshot

_table, _holds, _bindings = tables.listeners, tables.holds, tables.bindings
_THIS = _table.c.id == bindparam("name")
_ROW = select(_table).where(_THIS)
_RUNNER = select(_table.c.runner).where(_THIS).with_for_update()
_NAMES = select(_table.c.id).union(select(_holds.c.listener))
_INSERT = insert(_table).values(seq=0, runner="", resyncs_asked=1, resyncs_done=0, error="")
_UPDATE = update(_table).where(_THIS)
_ASK = _UPDATE.values(resyncs_asked=_table.c.resyncs_asked + 1)
_DELETE = delete(_table).where(_THIS)
_HELD = select(_holds.c.binding_id, _holds.c.reason).where(
    _holds.c.listener == bindparam("name"), _holds.c.until_heard == bindparam("until_heard")
)
_BINDING_OF = select(_bindings.c.id).where(_bindings.c.port_id == bindparam("port_id"))


class Progress(Struct, frozen=True, kw_only=True):
    id: str
    seq: int
    resyncs_asked: int
    resyncs_done: int
    error: str
    behind: int = 0

    @property
    def resyncing(self) -> bool:
        return self.resyncs_done < self.resyncs_asked


class Everything(NamedTuple):
    snapshot: Snapshot
    seq: int
    unheard: list[str]
    """The bindings in it that are waiting for the listener."""


class Listeners(Resource[Progress]):
    name = "listener"
    table = _table
    not_found = ListenerNotFound
    verbs = ()
    fields = (
        Field("id", Text()),
        Field("behind", Integer()),
        Field("resyncing", Boolean()),
        Field("error", Text(status.MAX_REASON)),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Progress]:
        head = changelog.head(ctx.tx)
        return records.convert(rows, Progress, behind={row.id: head - row.seq for row in rows})


LISTENERS = Listeners()


def enrol(ctx: Context, name: str) -> None:
    ctx.tx.lock("listeners")
    if ctx.tx.first(_ROW, name=name) is None:
        ctx.tx.run(_INSERT, id=name)


def take_over(ctx: Context, name: str, runner: str) -> None:
    enrol(ctx, name)
    ctx.tx.run(_UPDATE, name=name, runner=runner)


def check_runner(ctx: Context, name: str, runner: str) -> None:
    """Refuse the writes of a runner that lost its lock during a call, and has been replaced."""
    if ctx.tx.scalar(_RUNNER, name=name) != runner:
        raise ListenerNotFound(f"Listener {name} is run elsewhere now, or disabled.")


def keep_only(ctx: Context, enabled: Collection[str]) -> None:
    """A disabled listener's holds end with it. If it comes back, it starts from a snapshot."""
    for name in enabled:
        enrol(ctx, name)
    for (name,) in ctx.tx.all(_NAMES):
        if name not in enabled:
            for until_heard in (True, False):
                status.set_holds(ctx, name, _held(ctx, name, until_heard), None, until_heard)
            ctx.tx.run(_DELETE, name=name)


def ask_resync(ctx: Context, name: str) -> Progress:
    ctx.caller.require(ADMINS, "resync a listener")
    ctx.tx.run(_ASK, name=name)
    ctx.tx.entries.append(Entry())  # Wakes whichever server runs it.
    return LISTENERS.find(ctx, name)


def everything(ctx: Context, name: str) -> Everything:
    tx = ctx.tx
    tx.take_its_time()
    ports = {port.id: port for port in records.as_ports(tx, tx.all(select(tables.ports)))}
    snapshot = Snapshot(
        networks=records.as_networks(tx, tx.all(select(tables.networks))),
        subnets=records.as_subnets(tx, tx.all(select(tables.subnets))),
        ports=list(ports.values()),
        placements=[
            Placement(
                port=ports[row.port_id],
                host=row.host,
                segment=msgspec.convert(row.decision, Binding).segment,
            )
            for row in tx.all(select(_bindings))
        ],
    )
    return Everything(snapshot, changelog.head(tx), _held(ctx, name, until_heard=True))


def advance(ctx: Context, name: str, seq: int, heard: Sequence[str], resyncs_done: int) -> None:
    """Record that the listener has handled all up to `seq`, these bindings among it."""
    status.set_holds(ctx, name, heard, None, until_heard=True)
    ctx.tx.run(_UPDATE, name=name, seq=seq, resyncs_done=resyncs_done, error="")


def record_failure(ctx: Context, name: str, error: str) -> None:
    """Show the error on the listener, and on each port that it keeps waiting."""
    reason = status.unheard(name, error)
    waiting = ctx.tx.all(_HELD, name=name, until_heard=True)
    stale = [row.binding_id for row in waiting if row.reason != reason]
    status.set_holds(ctx, name, stale, reason, until_heard=True)
    ctx.tx.run(_UPDATE, name=name, error=status.plain(error))


def set_hold(ctx: Context, name: str, port_id: str, reason: str | None) -> None:
    if reason is not None:
        reason = status.plain(f"Held by the listener '{name}': {reason}")
    ids = [row.id for row in ctx.tx.all(_BINDING_OF, port_id=port_id)]
    status.set_holds(ctx, name, ids, reason, until_heard=False)


def _held(ctx: Context, name: str, until_heard: bool) -> list[str]:
    return [row.binding_id for row in ctx.tx.all(_HELD, name=name, until_heard=until_heard)]
