"""Holds each project to its limits.

A row for each project and kind has both the count and the limit. A request changes it as its last
work, in one statement, and is refused if the count has then passed the limit. The row stays locked
until the commit, so the count is exact, and only the same project waits. Rows are taken in order
and after every other lock, so they never deadlock.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import asdict
from sqlalchemy import bindparam, func, select, text, update

from quantum.core.access import ADMINS, COMPUTE, READERS, Who
from quantum.core.context import Context
from quantum.core.fields import Field, Shape
from quantum.core.kinds import Boolean, Integer, Text
from quantum.db.tables import networks, quotas, segments
from quantum.errors import HTTPBadRequest, OverQuota, PolicyNotAuthorized
from quantum.model.quotas import API_KINDS, NO_LIMIT, UNCOUNTED, highest

QUOTA_READERS = (*READERS, COMPUTE)

_COUNT = text("""
    INSERT INTO quotas (project_id, kind, used) VALUES (:project, :kind, :by)
    ON CONFLICT (project_id, kind) DO UPDATE SET used = quotas.used + excluded.used
    RETURNING used, most""")
_OF_PROJECT = quotas.c.project_id == bindparam("project")
_ROWS = select(quotas).where(_OF_PROJECT)
_SET = update(quotas).where(_OF_PROJECT, quotas.c.kind == bindparam("key"))
_CHOSEN = select(quotas).where(quotas.c.most.is_not(None)).order_by(quotas.c.project_id)
_OWNERS = select(networks.c.id, networks.c.project_id).where(networks.c.id.in_(bindparam("ids")))
_LINGERING = select(func.count(segments.c.network_id.distinct())).where(
    segments.c.retired_by == bindparam("project")
)


class Standing(NamedTuple):
    used: int
    limit: int


class Limits(Shape[Any]):
    """What an admin sends."""

    name = "quota"
    fields = (
        *(Field(kind, Integer(NO_LIMIT), update=Who.ADMIN) for kind in API_KINDS),
        Field("force", Boolean(), update=Who.ADMIN),
        Field("check_limit", Boolean(), update=Who.ADMIN),
    )


LIMITS = Limits()


def settle(ctx: Context) -> None:
    """Count what the request has made and deleted. Raises `OverQuota`."""
    asked, given = ctx.tally.asked + Counter(), ctx.tally.given
    changes = Counter(ctx.tally.asked)
    changes.update(given)
    shared = _shared_addresses(ctx)
    changes.update(shared)
    asked += shared
    over: dict[str, dict[str, Standing]] = {}
    for (project_id, kind), by in sorted(changes.items()):
        if not (by or asked[project_id, kind]):
            continue
        used, most = ctx.tx.all(_COUNT, project=project_id, kind=kind, by=by)[0]
        if more := asked[project_id, kind]:
            had = Standing(used - more - max(given[project_id, kind], 0), _limit(ctx, kind, most))
            if not _fits(kind, had, more):
                over.setdefault(project_id, {})[kind] = had
            elif kind == "network":
                _check_lingering(ctx, project_id, had.limit)
    for project_id, full in over.items():
        raise _refusal(project_id, full)


def require_room(ctx: Context, project_id: str, wanted: Mapping[str, int]) -> None:
    """Raise `OverQuota` unless the project could have this many more of each kind.

    It only reads, and keeps nothing for the caller: what is then made is checked again.
    """
    now = _standings(ctx, project_id)
    if full := {k: now[k] for k, more in wanted.items() if more and not _fits(k, now[k], more)}:
        raise _refusal(project_id, full)
    if wanted.get("network"):
        _check_lingering(ctx, project_id, now["network"].limit)


def standings(ctx: Context, project_id: str) -> dict[str, Standing]:
    _check_reader(ctx, project_id)
    return _standings(ctx, project_id)


def limits(ctx: Context, project_id: str) -> dict[str, int]:
    return {kind: each.limit for kind, each in standings(ctx, project_id).items()}


def defaults(ctx: Context, project_id: str) -> dict[str, int]:
    _check_reader(ctx, project_id)
    return _defaults(ctx)


def index(ctx: Context) -> dict[str, dict[str, int]]:
    """The limits of each project that has any of its own."""
    ctx.caller.require(ADMINS, "list quotas")
    found: dict[str, dict[str, int]] = {}
    for row in ctx.tx.all(_CHOSEN):
        found.setdefault(row.project_id, _defaults(ctx))[row.kind] = row.most
    return found


def change(ctx: Context, project_id: str, body: Any) -> dict[str, int]:
    _check_writer(ctx, project_id)
    values = dict(LIMITS.check_changes(body))
    checked, forced = values.pop("check_limit", None), values.pop("force", False)
    if checked and forced:
        raise HTTPBadRequest("check_limit and force cannot both be true. Leave one of them out.")
    for kind, most in sorted(values.items()):
        used = ctx.tx.scalar(_COUNT, project=project_id, kind=kind, by=0)
        if 0 <= most < used and not forced and checked is not False:
            raise HTTPBadRequest(
                f"Quota limit {most} for {kind} must be greater than or equal to already used "
                f"{used}. Delete some first, or set force."
            )
        ctx.tx.run(_SET, project=project_id, key=kind, most=most)
    return limits(ctx, project_id)


def reset(ctx: Context, project_id: str) -> None:
    _check_writer(ctx, project_id)
    for kind in sorted(API_KINDS):
        ctx.tx.run(_SET, project=project_id, key=kind, most=None)


def _check_reader(ctx: Context, project_id: str) -> None:
    ctx.caller.require(QUOTA_READERS, "read quotas")
    if not (ctx.caller.role == COMPUTE or ctx.caller.owns(project_id)):
        raise PolicyNotAuthorized(
            "Only an admin can read another project's quotas. "
            f"Ask for those of {ctx.caller.project_id}."
        )
    Text(empty=False).check("project_id", project_id)


def _check_writer(ctx: Context, project_id: str) -> None:
    ctx.caller.require(ADMINS, "change quotas")
    Text(empty=False).check("project_id", project_id)


def _standings(ctx: Context, project_id: str) -> dict[str, Standing]:
    rows = {row.kind: (row.used, row.most) for row in ctx.tx.all(_ROWS, project=project_id)}
    found = ((kind, *rows.get(kind, (0, None))) for kind in API_KINDS)
    return {kind: Standing(used, _limit(ctx, kind, most)) for kind, used, most in found}


def _defaults(ctx: Context) -> dict[str, int]:
    return asdict(ctx.setup.quotas) | UNCOUNTED


def _limit(ctx: Context, kind: str, chosen: int | None) -> int:
    return _defaults(ctx)[kind] if chosen is None else chosen


def _most(kind: str, limit: int) -> int:
    return highest(kind) if limit == NO_LIMIT else min(limit, highest(kind))


def _fits(kind: str, now: Standing, more: int) -> bool:
    return now.used + more <= _most(kind, now.limit)


def _shared_addresses(ctx: Context) -> Counter[tuple[str, str]]:
    changed, owners = {key: by for key, by in ctx.tally.addresses.items() if by}, ctx.tally.owners
    unknown = {network_id for _, network_id in changed} - owners.keys()
    owners |= {row.id: row.project_id for row in ctx.tx.all_among(_OWNERS, unknown)}
    shared: Counter[tuple[str, str]] = Counter()
    for (project_id, network_id), by in changed.items():
        if project_id != owners[network_id]:
            shared[project_id, "shared_ip"] += by
    return shared


def _check_lingering(ctx: Context, project_id: str, limit: int) -> None:
    """While a host is silent, making and deleting networks would otherwise use up every id."""
    if limit != NO_LIMIT and (count := ctx.tx.scalar(_LINGERING, project=project_id)) > limit:
        raise OverQuota(
            f"Quota exceeded for resources: ['network']. Project {project_id} has deleted {count} "
            "networks whose hosts have not yet confirmed that. Wait, or ask an admin to start "
            "those hosts' agents."
        )


def _refusal(project_id: str, full: Mapping[str, Standing]) -> OverQuota:
    """The first sentence is Neutron's, which clients match."""
    each = (f"{kind}: {now.used} of {_most(kind, now.limit)}" for kind, now in full.items())
    capped = all(_most(kind, now.limit) == highest(kind) for kind, now in full.items())
    mend = f"Delete some{'' if capped else ', or ask an admin to raise its quota'}."
    if any(now.limit == 0 for now in full.values()):
        mend = "Ask an admin to raise its quota."
    return OverQuota(
        f"Quota exceeded for resources: {sorted(full)}. Project {project_id} has no room for what "
        f"this needs ({', '.join(each)} in use). {mend}"
    )
