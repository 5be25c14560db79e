"""Asking why. A request puts questions to hosts, and waits a few seconds for their answers."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantum.api.about import About, Maybe, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply, Wait
from quantum.api.v2.reading import unwrap
from quantum.api.v2.resources import JSON
from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.kinds import Choice, Integer, Kind, Object, Schema, Seconds, Text
from quantum.core.why import facts, questions, subjects, walk
from quantum.core.why.case import Case, Service
from quantum.errors import HTTPBadRequest, ServiceUnavailable, TooManyQuestions
from quantum.hints import shown
from quantum.model.diagnosis import DEFAULT_SECONDS, Diagnosis
from quantum.model.questions import MOST_SECONDS
from quantum.plugin import Extension

EXTENSIONS = (Extension("diagnoses", "Why", "Walks a path, and says what is in its way."),)


class _Patience(Seconds):
    def schema(self, reply: bool) -> Schema:
        return {"type": "number", "minimum": 1, "maximum": MOST_SECONDS}

    def parse(self, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{shown(value)} is not a number. Give seconds")
        if not 1 <= value <= MOST_SECONDS:
            raise ValueError(f"{shown(value)} will not do. Give seconds, from 1 to {MOST_SECONDS}")
        return float(value)


_FIELDS: dict[str, tuple[Kind, str]] = {
    "target": (Text(empty=False), "A port's id or name, an address, an instance, or `outside`."),
    "source": (Text(empty=False), "The same. By default it is outside, if there is a path."),
    "protocol": (Choice(("tcp", "udp")), "Given with `port`. With neither, a source pings."),
    "port": (Integer(1, 65535), "The target's TCP or UDP port."),
    "timeout": (_Patience(), f"Seconds to wait for hosts. The default is {DEFAULT_SECONDS:g}."),
}
_REQUEST = Object(dict, {key: kind for key, (kind, _) in _FIELDS.items()}, all_required=False)


def endpoints() -> Iterator[Endpoint]:
    form = {key: (Noted if key == "target" else Maybe)(*about) for key, about in _FIELDS.items()}
    about = About(
        "Walk a path, and say what is in its way",
        body={"diagnosis": form},
        reply={"diagnosis": Diagnosis},
        status=200,
        roles=READERS,
        errors=[404, 409],
    )
    yield Endpoint("POST", "/v2.0/diagnoses" + JSON, _begin, about)


def _begin(exchange: Exchange) -> Reply | Wait:
    body = exchange.json(object)

    def work(ctx: Context) -> _Waiting:
        ctx.caller.require(READERS, "ask why")
        given = _REQUEST.check("diagnosis", unwrap(body, "diagnosis"))
        if "target" not in given:
            raise HTTPBadRequest("The diagnosis has no target. Name a port, address or instance.")
        if ("protocol" in given) != ("port" in given):
            raise HTTPBadRequest("protocol and port go together. Give both, or neither.")
        service = Service(given["protocol"], given["port"]) if "port" in given else None
        ends = subjects.choose(ctx, given["target"], given.get("source"))
        seconds = given.get("timeout", DEFAULT_SECONDS)
        return _Waiting(facts.gather(ctx, *ends, service), str(uuid.uuid4()), seconds)

    waiting = exchange.read(work)
    if not (asked := walk.questions(waiting.case, waiting.id, waiting.seconds)):
        return Reply(200, {"diagnosis": walk.diagnose(waiting.case, {})})
    # A repeat has an id of its own, so it must ask for itself.
    exchange.write(lambda ctx: questions.ask(ctx, asked), repeatable=True)
    return waiting(exchange)


@dataclass(frozen=True)
class _Waiting:
    case: Case
    id: str
    seconds: float

    def __call__(self, exchange: Exchange) -> Reply | Wait:
        heard, more = exchange.read(lambda ctx: questions.heard(ctx, self.id))
        if more and (left := exchange.seconds_left(self.seconds)) > 0:
            return Wait(more, left, self)
        exchange.write(lambda ctx: questions.drop(ctx, self.id), repeatable=True)
        if more and exchange.stopping:
            raise ServiceUnavailable("The server is stopping. Ask again.")
        if any(each.answer.busy for each in heard.values()):  # Else no step would fail.
            raise TooManyQuestions("Too many paths are being walked. Ask again in a few seconds.")
        return Reply(200, {"diagnosis": walk.diagnose(self.case, heard)})
