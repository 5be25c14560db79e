"""Plugging and unplugging. Each request gives a host an order, and waits for the outcome."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from quantum.api.about import About, Either, New, Noted, Shown
from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.api.v2 import described
from quantum.api.v2.reading import unwrap_each
from quantum.api.v2.resources import JSON, collection_path, member_path
from quantum.core import crud, journal, vifs
from quantum.core.access import PLUGGERS
from quantum.core.context import Context
from quantum.core.kinds import ListOf, Seconds, Uuid
from quantum.core.orders import FAILED, PLUGGED, UNPLUGGING
from quantum.core.vifs import VIFS
from quantum.errors import (
    ApiError,
    InvalidInput,
    ServiceUnavailable,
    VifPlugFailed,
    VifTimedOut,
    VifUnplugFailed,
)

TIMEOUT_SECONDS = 45  # Under a client's usual 60, and over a driver's own limit.
_MAX_NETWORKS = 32
_STAYS = "stays, holding its address, until the host's agent confirms that the NIC is gone."

_TIMEOUT = Noted(Seconds(), f"How long to wait for the host, {TIMEOUT_SECONDS} by default.")
_NETWORKS = ListOf(Uuid(), _MAX_NETWORKS, repeats=True)
_WANTED = New(VIFS, {"network_ids": Noted(_NETWORKS, "For a NIC on each."), "timeout": _TIMEOUT})
_PLUG = About(
    "Give a guest a NIC, or several",
    body=described.one_or_several(VIFS, _WANTED),
    reply=Either({"vif": Shown(VIFS)}, {"vifs": [Shown(VIFS)]}),
    query={"timeout": _TIMEOUT},
    roles=PLUGGERS,
    errors=[504],
)
_UNPLUG = About("Unplug a NIC", query={"timeout": _TIMEOUT}, roles=PLUGGERS, errors=[504])


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("POST", collection_path(VIFS) + JSON, _plug, _PLUG)
    yield Endpoint("DELETE", member_path(VIFS) + JSON, _unplug, _UNPLUG)


def _plug(exchange: Exchange) -> Reply | Wait:
    body = exchange.json(object)

    def work(ctx: Context) -> tuple[list[str], list[str], bool, float]:
        ctx.caller.require(PLUGGERS, "plug NICs")
        items, bulk = unwrap_each(body, VIFS)
        given = [item for item in items if isinstance(item, dict)]
        timeouts = [Seconds().check("timeout", i["timeout"]) for i in given if "timeout" in i]
        seconds = exchange.seconds("timeout", max(timeouts, default=TIMEOUT_SECONDS))
        several = bulk or any("network_ids" in item for item in given)
        return *vifs.plug(ctx, [v for i in items for v in _each(i)]), several, seconds

    return _Plugging(*exchange.write(work))(exchange)


def _each(item: Any) -> list[Any]:
    """A VIF for each of `network_ids`. Their ids follow from the one given, for a retry's sake."""
    if not isinstance(item, dict):
        return [item]
    rest = {key: value for key, value in item.items() if key not in ("timeout", "network_ids")}
    if "network_ids" not in item:
        return [rest]
    networks = _NETWORKS.check("network_ids", item["network_ids"])
    if not networks or {"network_id", "port_id"} & rest.keys():
        raise InvalidInput.because("give network_ids one id or more, and no network_id or port_id")
    first = uuid.UUID(Uuid().check("id", rest["id"])) if "id" in rest else uuid.uuid4()
    ids = [first, *(uuid.uuid5(first, str(n)) for n in range(1, len(networks)))]
    return [{**rest, "id": str(id), "network_id": n} for id, n in zip(ids, networks, strict=True)]


@dataclass(frozen=True)
class _Plugging:
    """The rest of a POST: wait until all are plugged, or take all back."""

    ids: list[str]
    unfinished: list[str]
    """What a failure takes back. An earlier request's working NIC stays."""
    several: bool
    seconds: float
    failure: ApiError | None = None
    """Once it is set, the wait is for the others to go."""

    def __call__(self, exchange: Exchange) -> Reply | Wait:
        step = exchange.read(lambda ctx: self._look(ctx, exchange))
        if not isinstance(step, ApiError):
            return step
        exchange.write(lambda ctx: vifs.unplug(ctx, self.unfinished, undoing=True))
        return replace(self, failure=step)(exchange)

    def _look(self, ctx: Context, exchange: Exchange) -> Reply | Wait | ApiError:
        rows = vifs.rows_of(ctx, self.ids)
        alive = [row for row in rows.values() if row.state != FAILED and row.id in self.unfinished]
        left = exchange.seconds_left(self.seconds)
        wait = Wait(journal.interest_in(ctx, *(row.port_id for row in alive)), left, self)
        if self.failure:
            if alive and left > 0 and not all(row.error for row in alive):
                return wait
            stays = f" VIF {', '.join(row.id for row in alive)} {_STAYS}" if alive else ""
            raise type(self.failure)(f"{self.failure}{stays}")
        ended = [row for row in rows.values() if row.state in (FAILED, UNPLUGGING)]
        if ended or len(rows) < len(self.ids):
            errors = (row.error for row in ended if row.error)
            return VifPlugFailed(next(errors, "The VIF was deleted before it was plugged."))
        plugs = VIFS.load(ctx, [rows[id] for id in self.ids])
        if not (waiting := [plug for plug in plugs if plug.state != PLUGGED]):
            views = VIFS.view(ctx.caller, plugs)
            return Reply(201, {"vifs": views} if self.several else {"vif": views[0]})
        if exchange.stopping:
            raise _stopping(self.ids)
        if left > 0:
            return wait
        return VifTimedOut(f"Not plugged after {self.seconds:g} s. {waiting[0].status_reason}")


def _unplug(exchange: Exchange) -> Reply | Wait:
    id = exchange.path["id"]

    def work(ctx: Context) -> float:
        crud.show(ctx, VIFS, id)
        vifs.unplug(ctx, [id], undoing=False)
        return exchange.seconds("timeout", TIMEOUT_SECONDS)

    def look(ctx: Context, exchange: Exchange) -> Reply | Wait:
        row = vifs.rows_of(ctx, [id]).get(id)
        if row is None or row.state != UNPLUGGING:
            return Reply(204)
        if row.error:
            raise VifUnplugFailed(f"{row.error} The agent will try again. The VIF {_STAYS}")
        if exchange.stopping:
            raise _stopping([id])
        if (left := exchange.seconds_left(seconds)) > 0:
            return Wait(journal.interest_in(ctx, row.port_id), left, wait)
        raise VifTimedOut(f"Not unplugged after {seconds:g} s. The VIF {_STAYS}")

    def wait(exchange: Exchange) -> Reply | Wait:
        return exchange.read(lambda ctx: look(ctx, exchange))

    seconds = exchange.write(work)
    return wait(exchange)


def _stopping(ids: list[str]) -> ServiceUnavailable:
    return ServiceUnavailable(
        f"The server is stopping, and the work goes on. Ask again for VIF {', '.join(ids)}."
    )
