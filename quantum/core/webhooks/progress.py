"""How far each subscription has got, and what is new in the log for them all."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import bindparam, select, update

from quantum.core.context import Context
from quantum.core.webhooks.subscriptions import HEALTHY, ONE_TOPIC, WEBHOOKS, Webhook
from quantum.db import changelog
from quantum.db.tables.webhooks import webhooks

LONGEST_PAUSE_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.25
_BATCH = 500

_PROJECT = re.compile(r'"project_id":("(?:[^"\\]|\\.)*")')
_ANY = select(webhooks.c.id).limit(1)
_ACTIVE = select(webhooks).where(webhooks.c.status == "ACTIVE")
_ACTIVE_AMONG = _ACTIVE.where(webhooks.c.id.in_(bindparam("ids")))
_THIS = update(webhooks).where(webhooks.c.id == bindparam("key"))
# A server that has lost the lock can neither rewind a subscription, nor fail one that has moved on.
_FORWARD = _THIS.where(webhooks.c.position < bindparam("to")).values(position=bindparam("to"))
_UNCHANGED = _THIS.where(
    webhooks.c.revision_number == bindparam("revision"), webhooks.c.position == bindparam("at")
)


class News(NamedTuple):
    seq: int
    """How far the log was read."""
    projects: dict[str, tuple[int, int]]
    """The first and last change that may concern each."""
    edited: set[str]
    hooks: Sequence[Webhook]
    """Those of `edited` that are active."""


def exist(ctx: Context) -> bool:
    return ctx.tx.first(_ANY) is not None


def everything(ctx: Context) -> News:
    return News(changelog.head(ctx.tx), {}, set(), WEBHOOKS.load(ctx, ctx.tx.all(_ACTIVE)))


def since(ctx: Context, seq: int) -> News:
    projects: dict[str, tuple[int, int]] = {}
    edited = set()
    for row in changelog.after(ctx.tx, seq, _BATCH):
        seq = row.seq
        if row.topic and row.topic.startswith(ONE_TOPIC):
            edited.add(row.topic.removeprefix(ONE_TOPIC))
        for project in map(msgspec.json.decode, _PROJECT.findall(row.event or "")):
            projects[project] = projects.get(project, (seq, seq))[0], seq
    return News(seq, projects, edited, WEBHOOKS.load(ctx, ctx.tx.all_among(_ACTIVE_AMONG, edited)))


def active(ctx: Context, id: str) -> Webhook | None:
    return next(iter(WEBHOOKS.load(ctx, ctx.tx.all_among(_ACTIVE_AMONG, [id]))), None)


def delivered(ctx: Context, id: str, position: int) -> None:
    ctx.tx.run(_FORWARD, key=id, to=position, **HEALTHY)


def pass_over(ctx: Context, ids: Collection[str], position: int) -> None:
    """Nothing up to here was for these."""
    ctx.tx.run_many(_FORWARD, [{"key": id, "to": position} for id in sorted(ids)])


def failed(ctx: Context, hook: Webhook, reason: str) -> None:
    ctx.tx.afterwards.append(ctx.setup.meters.webhook_failures.inc)
    now = ctx.tx.seconds
    since = hook.failing_since or now
    left = since + ctx.setup.webhooks.give_up_seconds - now
    pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(hook.failures, 20), LONGEST_PAUSE_SECONDS, left)
    ctx.tx.run(
        _UNCHANGED,
        key=hook.id,
        revision=hook.revision_number,
        at=hook.position,
        status="ACTIVE" if left > 0 else "FAILED",
        status_reason=reason,
        failures=hook.failures + 1,
        failing_since=since,
        retry_at=now + pause if left > 0 else None,
    )
