"""Chooses which server the client asks, and when to ask another.

A write that may go to several carries an Idempotency-Key, so that they carry it out once between
them. That holds even if a frozen one gets to it after the client has had its answer elsewhere.
"""

import logging
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec

from quantum.errors import SERVER_TROUBLE, ApiError, OutcomeUnknown, QuantumError, Unreachable
from quantum.link import Link, Request, Vigil

log = logging.getLogger(__name__)

_KEY = "Idempotency-Key"
_PROBE = "/extensions/agent"  # It is cheap, any token may read it, and it needs the database.
_PAUSE_SECONDS = 0.5
_WATCH = re.compile(r"[?&]wait=(\d+(?:\.\d+)?)")


class Servers:
    """It stays with one server for as long as that works."""

    def __init__(
        self, urls: Sequence[str], token: str, ca: Path | str | None, timeout: float
    ) -> None:
        self._links = list({link.url: link for link in (Link(url, ca) for url in urls)}.values())
        self.current = self._links[0]
        self._headers = {"X-Auth-Token": token, "Content-Type": "application/json"}
        self._timeout = timeout
        self._well_at = dict.fromkeys(self._links, float("-inf"))

    def ask(
        self,
        method: str,
        target: str,
        body: bytes | None,
        headers: Mapping[str, str],
        patience: float,
    ) -> bytes:
        """The body of a good answer. Each server is tried once, or more if a write is in doubt."""
        request = Request(method, target, body, {**self._headers, **headers})
        if len(self._links) == 1:
            return _accepted(*self.current.exchange(request, self._timeout))
        writes = method not in ("GET", "HEAD")
        if writes and _KEY.lower() not in map(str.lower, headers):
            request = request._replace(headers={**request.headers, _KEY: str(uuid.uuid4())})
        deadline, in_doubt = time.monotonic() + self._timeout, False
        while True:
            faults: dict[Link, QuantumError] = {}
            while link := next((each for each in self._in_turn() if each not in faults), None):
                answer, may_be_done = self._try(link, request, patience)
                if not isinstance(answer, QuantumError):
                    self._move_to(link, faults)
                    return _accepted(*answer)
                faults[link] = answer
                in_doubt |= writes and may_be_done
            if not in_doubt or time.monotonic() >= deadline:
                raise _summary([faults[link] for link in self._links], in_doubt)
            time.sleep(_PAUSE_SECONDS)

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _in_turn(self) -> list[Link]:
        first = self._links.index(self.current)
        return self._links[first:] + self._links[:first]

    def _move_to(self, link: Link, faults: Mapping[Link, QuantumError]) -> None:
        if fault := faults.get(self.current):
            log.info("Using the server %s from now on. %s", link.url, fault)
            self.current = link

    def _try(
        self, link: Link, request: Request, patience: float
    ) -> tuple[tuple[int, bytes] | QuantumError, bool]:
        """The answer, or why to ask another; and whether this one may have done the work."""
        watch = _WATCH.search(request.target)
        quiet_until = time.monotonic() + (float(watch[1]) if watch else 0)
        vigil = Vigil(patience, partial(self._should_leave, link, quiet_until, patience))
        sent: list[None] = []
        try:
            status, raw = link.exchange(request, self._timeout, vigil, lambda: sent.append(None))
        except Unreachable as error:
            return error, bool(sent)
        if status in (502, 503, 504):
            refusal, from_proxy = _refusal(status, raw), _fault(raw) is None
            if from_proxy or type(refusal) in SERVER_TROUBLE:
                return refusal, from_proxy or isinstance(refusal, OutcomeUnknown)
        self._well_at[link] = time.monotonic()
        return (status, raw), True

    def _should_leave(self, link: Link, quiet_until: float, patience: float) -> bool:
        """A slow answer is waited for, unless its server is unwell and another is not."""
        # A watch is silent by design. The agent's heartbeats find out for it.
        if (link is self.current and time.monotonic() < quiet_until) or self._well(link, patience):
            return False
        others = (each for each in self._in_turn() if each is not link)
        if better := next((each for each in others if self._well(each, patience)), None):
            self._move_to(better, {link: Unreachable(f"{link.url} has stopped answering.")})
        return better is not None

    def _well(self, link: Link, patience: float) -> bool:
        if time.monotonic() - self._well_at[link] < patience:
            return True
        try:
            status, _ = link.exchange(Request("GET", _PROBE, None, self._headers), patience)
        except Unreachable:
            return False
        if status < 500:
            self._well_at[link] = time.monotonic()
        return status < 500


def _summary(faults: Sequence[QuantumError], in_doubt: bool) -> QuantumError:
    refusal = next((fault for fault in faults if isinstance(fault, ApiError)), None)
    if refusal and not in_doubt:
        return refusal
    doubt = ["The change may or may not have been made."] if in_doubt else []
    return Unreachable(" ".join([*dict.fromkeys(map(str, faults)), *doubt]))


def _accepted(status: int, raw: bytes) -> bytes:
    if status >= 300:
        raise _refusal(status, raw)
    return raw


def _refusal(status: int, raw: bytes) -> ApiError:
    kind, message = _fault(raw) or ("", f"The server answered {status}: {raw[:200]!r}")
    return ApiError.from_reply(status, kind, message)


def _fault(raw: bytes) -> tuple[str, str] | None:
    try:
        fault = msgspec.json.decode(raw)["NeutronError"]
        return str(fault["type"]), str(fault["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return None
