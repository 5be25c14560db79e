"""What a host follows in the change log, and what has happened there.

Reading that afresh costs as much as the host is large, and a network host is large. So a server
remembers the scope that went with each host's latest cursor, and mends it from the log: whatever
alters a scope is itself on one of its topics. Forgetting one loses nothing.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, exists, or_, select

from quantum.core import journal
from quantum.core.context import Context
from quantum.core.security import hoststate as security
from quantum.core.why import questions
from quantum.db import changelog
from quantum.db.tables import bindings, carriers, segments
from quantum.db.transaction import Rows

_IS_CENTRAL = exists().where(
    bindings.c.host == carriers.c.host, bindings.c.central, bindings.c.segment_id == segments.c.id
)
_CARRIED = (
    select(segments.c.network_id, or_(segments.c.physical_network.is_(None), _IS_CENTRAL))
    .join_from(segments, carriers)
    .where(carriers.c.host == bindparam("host"), carriers.c.ports > 0)
)
_CARRIED_AMONG = _CARRIED.where(segments.c.network_id.in_(bindparam("ids")))


class Watcher(NamedTuple):
    host: str
    runs_services: bool
    filters: bool


class Scope(NamedTuple):
    watcher: Watcher
    carried: frozenset[str]
    whole: frozenset[str]
    """The carried networks of which it must know every port."""
    groups: security.Used
    topics: frozenset[str]

    @property
    def named(self) -> frozenset[str]:
        """The networks of which it must know the ports that have a name."""
        return self.carried if self.watcher.runs_services else frozenset()


Remembered = dict[str, tuple[str, Scope]]
"""By host, a cursor and the scope at that point."""


def read(ctx: Context, watcher: Watcher) -> Scope:
    rows = ctx.tx.all(_CARRIED, host=watcher.host)
    return _scope(watcher, *_networks(watcher, rows), _groups(ctx, watcher))


def follow(
    ctx: Context, watcher: Watcher, then: Scope | None, position: int, head: int
) -> tuple[Scope, Rows]:
    """The scope now, and its changes since `position`. `then` is the scope there, if known."""
    if then is None or then.watcher != watcher:
        now = read(ctx, watcher)
    else:
        touched = changelog.touched(ctx.tx, then.topics, position, head)
        now = _mended(ctx, then, touched)
        if now is then or now.topics == then.topics:
            return now, touched
    return now, changelog.touched(ctx.tx, now.topics, position, head)


def _mended(ctx: Context, scope: Scope, touched: Rows) -> Scope:
    watcher, own = scope.watcher, journal.host_topic(scope.watcher.host)
    moved = {r.network_id for r in touched if r.topic == own and r.network_id and not r.port_id}
    regrouped = security.may_have_changed(watcher.host, scope.groups, touched)
    if not (moved or regrouped):
        return scope
    rows = ctx.tx.all_among(_CARRIED_AMONG, moved, host=watcher.host)
    carried, whole = _networks(watcher, rows)
    groups = _groups(ctx, watcher) if regrouped else scope.groups
    return _scope(watcher, scope.carried - moved | carried, scope.whole - moved | whole, groups)


def _networks(watcher: Watcher, rows: Rows) -> tuple[frozenset[str], frozenset[str]]:
    whole = (id for id, is_whole in rows if is_whole and watcher.runs_services)
    return frozenset(id for id, _ in rows), frozenset(whole)


def _groups(ctx: Context, watcher: Watcher) -> security.Used:
    return security.used_on(ctx, watcher.host) if watcher.filters else {}


def _scope(
    watcher: Watcher, carried: frozenset[str], whole: frozenset[str], groups: security.Used
) -> Scope:
    topics = {
        journal.host_topic(watcher.host),
        questions.topic(watcher.host),
        *map(journal.network_topic, carried),
        *map(journal.peers_topic, whole),
        *security.topics(groups),
    }
    return Scope(watcher, carried, whole, groups, frozenset(topics))
