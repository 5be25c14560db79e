"""Works out a router's status from its hosts' faults and reports."""

from msgspec.structs import replace
from sqlalchemy import bindparam, func, select

from quantum.core import journal, status
from quantum.core.context import Context
from quantum.core.routing import homes
from quantum.core.routing.checks import OTHER_MODES
from quantum.core.routing.wiring import Wiring
from quantum.db.tables.routing import router_hosts
from quantum.db.transaction import AnyRow, Rows

DISABLED = "The router is disabled. Set its admin_state_up to true."
NO_NETWORK_HOST = (
    "No network host can run the router. An admin must set [agent] network_host on a live host "
    "that reaches its networks."
)
TROUBLES = {
    "lost": "A host of the router has stopped answering. An admin must start its agent.",
    "no_uplink": (
        "A host of the router does not reach the external network. An admin must give it an "
        "uplink, or move the guests."
    ),
    "no_address": (
        "The external network has no address left for a host of the router. An admin must free "
        "one, or widen its allocation_pools."
    ),
    "failed": "A host could not set the router up. An admin can see why in its status_detail.",
    "impaired": "One of its networks does not work on a host. An admin can see its status_detail.",
    "partial": (
        "A host of the router does not reach all of its subnets, and routes only the others. "
        "An admin must give it an uplink, or put the router on a network host that has them all."
    ),
}
_IDLE = "The router has no interfaces, so there is nothing for a host to route yet."
_NO_GUESTS = "No host runs the router yet. It starts on each Linux host that has one of its guests."
_NO_STANDBY = "The router has no standby. An admin must set [agent] network_host on a second host."

_c = router_hosts.c
# One row for each way that its hosts stand.
_KINDS = (
    select(_c.state, _c.fault, _c.reason, homes.LOST)
    .add_columns(func.min(_c.host).label("host"), func.count().label("n"))
    .select_from(homes.JOINED)
    .where(_c.router_id == bindparam("router_id"))
    .group_by(_c.state, _c.fault, _c.reason, homes.JOINED.right.c.lost)
    .order_by("host")
)


def trouble(home: homes.Home | AnyRow) -> str:
    """A key of `TROUBLES`, or nothing."""
    found = ("lost" if home.lost else "", home.fault, home.state, "impaired" if home.reason else "")
    return next((name for name in TROUBLES if name in found), "")


def detail(home: homes.Home) -> str:
    return " ".join(filter(None, (home.fault_detail, home.reason)))


def refresh(ctx: Context, wiring: Wiring) -> None:
    router = wiring.router
    kinds = ctx.tx.all(_KINDS, router_id=router.id)
    worst = next((kind for name in TROUBLES for kind in kinds if trouble(kind) == name), None)
    state, reason = _standing(wiring, kinds)
    notes, more = [reason], ""
    if worst and router.admin_state_up:
        home = homes.of_router(ctx, router.id, [worst.host])[worst.host]
        notes.append(TROUBLES[trouble(home)])
        more = status.plain(f"Host {home.host}: {detail(home) or 'It has stopped answering.'}")
    if router.ha and sum(kind.n for kind in kinds) == 1:
        notes.append(_NO_STANDBY)
    if unrouted := [each.cidr for each in wiring.untranslated if not each.vouched]:
        notes.append(
            f"{', '.join(unrouted[:3])} cannot reach outside, as the prefix could be someone "
            f"else's. Use a shared subnet pool, or have an admin attach it. Or: {OTHER_MODES}."
        )
    reason = " ".join(filter(None, notes))
    journal.change(
        ctx, router, replace(router, status=state, status_reason=reason, status_detail=more)
    )


def _standing(wiring: Wiring, kinds: Rows) -> tuple[str, str]:
    router = wiring.router
    if not router.admin_state_up:
        return "DOWN", DISABLED
    if not kinds and not wiring.interfaces:
        # No host owes it anything yet. Terraform attaches nothing until it sees ACTIVE.
        return "ACTIVE", _IDLE if router.distributed else f"{_IDLE} {NO_NETWORK_HOST}"
    if not kinds:
        return "DOWN", _NO_GUESTS if router.distributed else NO_NETWORK_HOST
    # Clusters keep a distributed router's hosts from reaching everything, and that is no failure.
    harmless = ("", "impaired", "partial" if router.distributed else "")
    live = [kind for kind in kinds if not kind.lost]
    sound = [kind for kind in live if trouble(kind) in harmless and kind.fault in harmless]
    if not live:
        return "DOWN", ""
    if not sound or (router.distributed and len(sound) < len(live)):
        return "ERROR", ""
    if any(kind.state == "active" for kind in sound):
        return "ACTIVE", ""
    return "BUILD", "Waiting for a host to start the router."
