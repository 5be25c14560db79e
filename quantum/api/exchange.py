"""One request as handlers see it, and what they may answer."""

import copy
import hashlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs

import msgspec
from webob import Request
from webob.request import DisconnectionError

from quantum.api.about import About
from quantum.api.keystone import VERDICT
from quantum.core import answers
from quantum.core.access import Caller
from quantum.core.context import Context
from quantum.core.journal import Interest
from quantum.core.kinds import Seconds
from quantum.core.service import Service
from quantum.errors import ApiError, HTTPBadRequest, HTTPRequestEntityTooLarge

T = TypeVar("T")

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 20
_CHEAP_BYTES = 16384  # A larger body is not parsed for a stranger.
MAX_PARAMETERS = 2000
BEGAN = "quantum.began"
"""The environ key for when the request arrived, by the monotonic clock."""
STOPPING = "quantum.stopping"
"""In the environ if the server is stopping, so that the request must not wait."""
WRITES = "quantum.writes"
"""The environ key for the number of the request's writes so far. It lasts through its waits."""
SEATS = "quantum.seats"
"""In the environ if the server catches `Crowded`, and calls the app again in the request's turn: a
semaphore, of the threads that may wait for a lock."""


class Encoded(NamedTuple):
    """A reply's body that is to be sent as it is. Any other is sent as JSON."""

    media_type: str
    content: bytes


class Reply(NamedTuple):
    status: int
    body: object = None
    headers: Sequence[tuple[str, str]] = ()


class Wait(NamedTuple):
    """Call the handler again once such a change commits, or after this long."""

    interest: Interest
    seconds: float
    then: "Handler | None" = None
    """What to call in its place, so that a change is not made twice."""


class Exchange:
    def __init__(
        self, service: Service, request: Request, request_id: str, path: Mapping[str, str]
    ) -> None:
        self.request = request
        self.path = path
        self._service = service
        self._request_id = request_id

    @cached_property
    def _token(self) -> str | Caller:
        environ = self.request.environ
        found: str | Caller | ApiError = (
            environ.get(VERDICT) or environ.get("HTTP_X_AUTH_TOKEN", "").strip()
        )
        if isinstance(found, ApiError):
            raise found
        return found

    def read(self, work: Callable[[Context], T], *, monitoring: bool = False) -> T:
        """Run work as the caller, whose token is checked in the same transaction."""
        return self._service.read(work, self._token, self._request_id, monitoring=monitoring)

    def write(self, work: Callable[[Context], T], *, repeatable: bool = False) -> T:
        """Under an Idempotency-Key it is done once, and a repeat gets its result as plain JSON."""
        environ = self.request.environ
        earlier = environ.get(WRITES, 0)
        environ[WRITES] = earlier + 1
        write = partial(
            self._service.write,
            token=self._token,
            request_id=self._request_id,
            seats=None if earlier else environ.get(SEATS),  # Starting again would repeat those.
        )
        if not repeatable and (ticket := self._ticket(earlier)):
            return answers.once(ticket, work, write)
        return write(work)

    def with_token(self, token: str) -> "Exchange":
        """The same request, for a caller whose token came some other way than in the header."""
        other = copy.copy(self)
        other._token = token
        return other

    def seconds_left(self, of: float) -> float:
        """How much of a wait is left, counted from the request's arrival."""
        return 0 if self.stopping else self.request.environ[BEGAN] + of - time.monotonic()

    @property
    def stopping(self) -> bool:
        return STOPPING in self.request.environ

    def seconds(self, parameter: str, default: float) -> float:
        given = self.query.get(parameter)
        return float(Seconds().check(parameter, given[-1])) if given else default

    @cached_property
    def query(self) -> dict[str, list[str]]:
        if not self.request.query_string:
            return {}
        try:
            text = self.request.query_string.encode("latin-1").decode()
            query = parse_qs(text, True, errors="strict", max_num_fields=MAX_PARAMETERS)
        except UnicodeError:
            raise HTTPBadRequest("The query is not UTF-8. Encode it so.") from None
        except ValueError:
            raise HTTPBadRequest(
                f"The query has over {MAX_PARAMETERS} parameters. Ask in several requests."
            ) from None
        if "%00" in text or "\0" in text:
            raise HTTPBadRequest("The query holds a NUL character. Remove it.")
        return query

    def json(self, kind: type[T]) -> T:
        """The body. Read it before the transaction begins, as a client may be slow to send it."""
        raw = self.body
        if len(raw) > _CHEAP_BYTES:
            self._authenticate()
        try:
            body = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf") or b"null")
            _check_depth(body)
            return msgspec.convert(body, kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            fault = f"contains invalid data: {str(error)[:200]}. Send one JSON object, in UTF-8"
        except RecursionError:
            fault = f"is nested over {MAX_DEPTH} deep. Flatten it"
        self._authenticate()
        raise HTTPBadRequest(f"Body {fault}.")

    def _ticket(self, earlier_writes: int) -> answers.Ticket | None:
        request = self.request
        key = request.environ.get("HTTP_IDEMPOTENCY_KEY")
        if key is None or request.method in ("GET", "HEAD"):
            return None
        if not re.fullmatch(r"[!-~]{1,255}", key):
            raise HTTPBadRequest("An Idempotency-Key is 1 to 255 ASCII characters. Use a UUID.")
        line = repr((request.method, request.environ.get("PATH_INFO"), request.query_string))
        digest = hashlib.sha256(line.encode() + self.body).digest()
        # Not the Caller that Keystone made of it, which is no secret, and which others share.
        token = request.environ.get("HTTP_X_AUTH_TOKEN", "").strip()
        return answers.Ticket(token, f"{key} {earlier_writes}", digest)

    def _authenticate(self) -> None:
        self.read(lambda ctx: None)

    @cached_property
    def body(self) -> bytes:
        length = self.request.content_length or 0
        if length > MAX_BODY_BYTES:
            raise too_large()
        try:  # It allocates as much as it is asked for.
            raw = self.request.body_file.read((length if length > 0 else MAX_BODY_BYTES) + 1)
        except DisconnectionError:
            raise HTTPBadRequest("The body is shorter than its Content-Length.") from None
        if len(raw) > MAX_BODY_BYTES:
            raise too_large()
        return raw


Handler = Callable[[Exchange], Reply | Wait]


class Endpoint(NamedTuple):
    method: str
    path: str
    handler: Handler
    about: About | None = None
    """Without it, the route is left out of the OpenAPI document."""


def too_large() -> HTTPRequestEntityTooLarge:
    return HTTPRequestEntityTooLarge("The body is over 4 MiB. Send it in several requests.")


def _check_depth(body: Any) -> None:
    level = [body] if isinstance(body, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return
    raise RecursionError
