"""Who has held an address."""

from collections.abc import Iterator
from datetime import date

from quantum.api.about import About, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2.reading import parameters
from quantum.core import history
from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.kinds import Integer, Ip, Time, Uuid
from quantum.model.history import DEFAULT_LIMIT, MAX_LIMIT, History
from quantum.plugin import Extension

EXTENSIONS = (Extension("address-history", "Address history", "Who held an address, and when."),)

_QUERY = {
    "at": Noted(Time(), "Only those who held it in this second, or on this date in UTC."),
    "network_id": Noted(Uuid(), "Only on this network."),
    "limit": Noted(Integer(1, MAX_LIMIT), f"The most to give. The default is {DEFAULT_LIMIT}."),
}


def endpoints() -> Iterator[Endpoint]:
    about = About(
        "Show who has held a fixed or floating address",
        reply={"address_history": History},
        query=_QUERY,
        roles=READERS,
    )
    yield Endpoint("GET", "/v2.0/address-history/{address}", _show, about)


def _show(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> History:
        given = parameters(exchange, _QUERY)
        return history.of_address(
            ctx,
            Ip().check("the address", exchange.path["address"]),
            at=given.get("at"),
            whole_day="at" in given and _is_date(exchange.query["at"][0]),
            network_id=given.get("network_id"),
            limit=given.get("limit", DEFAULT_LIMIT),
        )

    return Reply(200, {"address_history": exchange.read(work)})


def _is_date(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True
