"""Removes the oldest changes from the log.

A change stays for `keep_changes_seconds`, and then while a listener or a webhook has yet to hear
it, up to `keep_unheard_seconds`. Agents hold nothing back: one that is too late gets everything.
"""

import logging

from sqlalchemy import bindparam, func, select, update

from quantum.core import listeners
from quantum.core.context import Context
from quantum.core.webhooks import messages, progress
from quantum.core.webhooks.subscriptions import WEBHOOKS, Webhook, end_of
from quantum.db import changelog, tables
from quantum.db.tables.webhooks import webhooks
from quantum.db.transaction import timestamp

log = logging.getLogger(__name__)

_BATCH = 1000

_listeners = tables.listeners
_SLOWEST = select(
    select(func.min(_listeners.c.seq)).scalar_subquery(),
    select(func.min(webhooks.c.position)).scalar_subquery(),
)
_PASS_LISTENERS = (
    update(_listeners)
    .where(_listeners.c.seq < bindparam("to"))
    .values(seq=bindparam("to"))
    .returning(_listeners.c.id)
)
_HOOKS_BEHIND = (
    select(webhooks).where(webhooks.c.position < bindparam("to")).order_by(webhooks.c.id)
)
_NOTE_LOSS = update(webhooks).where(webhooks.c.id == bindparam("key"))


def prune_some(ctx: Context) -> bool:
    """Whether there may be more to prune. Any server may, and they take turns."""
    tx, setup = ctx.tx, ctx.setup
    tx.lock("pruning")
    rows = changelog.oldest(tx, _BATCH)

    def last_older_than(seconds: float) -> int:
        time = timestamp(max(0, tx.seconds - seconds))
        return max((row.seq for row in rows if row.at < time), default=0)

    if not (old := last_older_than(setup.keep_changes_seconds)):
        return False
    if overdue := last_older_than(setup.keep_unheard_seconds):
        _leave_behind(ctx, overdue)
    seq, position = tx.all(_SLOWEST)[0]
    heard = min(old if seq is None else seq, old if position is None else (position - 1) // 2)
    return changelog.prune(tx, min(old, heard)) == _BATCH


def _leave_behind(ctx: Context, seq: int) -> None:
    """Move every reader on to `seq`, and let each that misses something know."""
    for (name,) in ctx.tx.all(_PASS_LISTENERS, to=seq):
        log.warning("Listener %s is too far behind, and will be given a snapshot.", name)
        listeners.ask_resync(ctx, name)
    for hook in WEBHOOKS.load(ctx, ctx.tx.all(_HOOKS_BEHIND, to=end_of(seq))):
        if _misses_any(ctx, hook, end_of(seq)):
            ctx.tx.run(_NOTE_LOSS, key=hook.id, events_dropped_at=ctx.tx.seconds)
        progress.pass_over(ctx, [hook.id], end_of(seq))


def _misses_any(ctx: Context, hook: Webhook, end: int) -> bool:
    position = hook.position
    while position < end:
        try:
            batch, position = messages.after(ctx, hook, position)
        except ValueError:  # It is stuck on an event that cannot be read.
            return True
        if batch:
            return batch[0].position <= end
    return False
