"""The WSGI application: routing, errors and request ids."""

import logging
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from functools import partial
from http.client import responses
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from routes import Mapper
from webob import Request

from quantum.api import identity, monitoring, openapi, page
from quantum.api.exchange import BEGAN, Encoded, Endpoint, Exchange, Handler, Reply, Wait
from quantum.api.keystone import Keystone
from quantum.api.v1 import routes as v1
from quantum.api.v2 import (
    addresses,
    allocation,
    diagnoses,
    discovery,
    history,
    hosts,
    metadata,
    plugins,
    ports,
    quotas,
    resources,
    routers,
    schedulers,
    security,
    status,
    tags,
    vifs,
    webhooks,
)
from quantum.core.service import Crowded, Service
from quantum.errors import (
    ApiError,
    HTTPBadRequest,
    HTTPInternalServerError,
    HTTPMethodNotAllowed,
    HTTPNotFound,
    LoadError,
    ServiceUnavailable,
)
from quantum.hints import shown
from quantum.model.tokens import masked

log = logging.getLogger(__name__)

PARK = "quantum.park"
"""A server that can hold a request without a thread puts a callable under this environ key. The
app calls it with a `Wait`, and answers nothing; the server calls the app again later."""
RESUME = "quantum.resume"
"""In that later call, the `Wait`."""
REQUEST_ID = "quantum.request_id"
_ROUTE, _PARKED = "quantum.route", "quantum.parked"
_WAYS_BACK = (
    ("/v2.0/v2.0", "It has /v2.0 twice: give the client the server's URL without a version."),
    ("/v2.0", "GET /v2.0/extensions lists what this server offers."),
    ("/v1", "v1's paths start with /v1.0 or /v1.1, and then /tenants/PROJECT/networks."),
    ("", "The API's paths start with /v2.0, and GET /v2.0/openapi.json lists them."),
)


def new_request_id() -> str:
    return f"req-{uuid.uuid4()}"


class App:
    def __init__(self, service: Service, keystone: Keystone | None = None) -> None:
        self.service = service
        self.keystone = keystone
        areas = (
            addresses,
            allocation,
            diagnoses,
            history,
            metadata,
            quotas,
            routers,
            schedulers,
            security,
            status,
            webhooks,
        )
        added = [each for area in areas for each in area.EXTENSIONS]
        added += openapi.EXTENSIONS
        added += plugins.extensions(service.setup.plugins)
        self.endpoints = openapi.with_document(
            [
                *discovery.endpoints(added),
                *identity.endpoints(served=keystone is None),
                *(each for area in areas for each in area.endpoints()),
                *resources.endpoints(),
                *ports.endpoints(),
                *vifs.endpoints(),
                *tags.endpoints(),
                *hosts.endpoints(),
                *plugins.endpoints(service.setup.plugins),
                *v1.endpoints(),
                *page.endpoints(),
                *monitoring.endpoints(service),
            ]
        )
        self._mapper = _mapper(self.endpoints)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ.setdefault(BEGAN, time.monotonic())
        request_id = environ.get(REQUEST_ID) or new_request_id()
        headers = [("x-openstack-request-id", request_id)]
        try:
            if self.keystone and self.keystone.is_needed(environ):
                self.keystone.judge(environ)
            reply = self._answer(environ, request_id, headers)
            media_type, body = _encoded(reply)
            headers += reply.headers
        except Crowded:
            raise
        except Exception as error:
            reply = _refusal(error, request_id)
            media_type, body = _encoded(reply)
        if self.keystone and reply.status == 401:
            headers.append(("www-authenticate", self.keystone.challenge))
        if body:
            headers += [("content-type", media_type), ("content-length", str(len(body)))]
        if _PARKED not in environ:
            self._record(environ, request_id, reply.status)
        start_response(f"{reply.status} {responses.get(reply.status, 'Refused')}", headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def _record(self, environ: WSGIEnvironment, request_id: str, status: int) -> None:
        """Labels come from the table of routes, so that no caller can make new ones."""
        method, meters = environ["REQUEST_METHOD"], self.service.setup.meters
        route, seconds = environ.get(_ROUTE), time.monotonic() - environ[BEGAN]
        labels = (method, route) if route else ("other", "other")
        meters.requests.labels(*labels, status).inc()
        if RESUME not in environ:
            meters.request_seconds.labels(*labels).observe(seconds)
        routine = method in ("GET", "HEAD") or route in (None, "/v2.0/hosts/{host}/reports")
        if log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            path = masked(environ.get("PATH_INFO", ""))
            log.log(
                level, "%s %s %.200r %d %.0f ms", request_id, method, path, status, seconds * 1e3
            )

    def _answer(
        self, environ: WSGIEnvironment, request_id: str, headers: list[tuple[str, str]]
    ) -> Reply:
        request = Request(environ)
        template, handlers, arguments = self._match(environ.get("PATH_INFO") or "/")
        handler = handlers.get("GET" if request.method == "HEAD" else request.method)
        if handler is None:
            allowed = ", ".join(handlers)
            headers.append(("allow", allowed))
            raise HTTPMethodNotAllowed(f"This URL takes {allowed}, not {shown(request.method)}.")
        environ[_ROUTE] = template
        exchange = Exchange(self.service, request, request_id, arguments)
        if RESUME in environ:
            handler = environ[RESUME].then
        while isinstance(answer := handler(exchange), Wait):
            handler = answer.then or handler
            if PARK in environ:
                environ[PARK](answer._replace(then=handler))
                environ[_PARKED] = True
                return Reply(204)
            environ[RESUME] = answer
            woken = threading.Event()
            with self.service.feed.waiting(*answer.interest, woken.set):
                woken.wait(answer.seconds)
        return answer

    def _match(self, raw_path: str) -> tuple[str, Mapping[str, Handler], dict[str, str]]:
        path = raw_path.encode("latin-1").decode(errors="replace")
        found = None if "\0" in path else self._mapper.routematch(path)
        if found is None:
            mend = next(words for start, words in _WAYS_BACK if path.startswith(start))
            raise HTTPNotFound(f"The resource {shown(path)} could not be found. {mend}")
        arguments, route = found
        return route.template, route.handlers, arguments


def _mapper(endpoints: Iterable[Endpoint]) -> Mapper:
    by_path: dict[str, dict[str, Handler]] = {}
    for method, path, handler, about in endpoints:
        if method in ("PUT", "DELETE") and about and not about.conditional:
            handler = partial(_unconditional, handler)
        if by_path.setdefault(path, {}).setdefault(method, handler) is not handler:
            raise LoadError(f"Two plugins both serve {method} {path}. Disable one of them.")
    mapper = Mapper(controller_scan=None, register=False)
    for path, handlers in by_path.items():
        mapper.connect(path)
        mapper.matchlist[-1].handlers = handlers
        mapper.matchlist[-1].template = openapi.template(path)
    mapper.create_regs([])
    return mapper


def _unconditional(handler: Handler, exchange: Exchange) -> Reply | Wait:
    """Whoever sends If-Match counts on it, so it is refused where it would not be heeded."""
    if exchange.request.environ.get("HTTP_IF_MATCH", "*").strip() != "*":
        exchange.read(lambda ctx: None)  # A stranger gets 401.
        raise HTTPBadRequest("This request cannot depend on a revision. Leave out If-Match.")
    return handler(exchange)


def _encoded(reply: Reply) -> Encoded:
    if isinstance(reply.body, Encoded):
        return reply.body
    content = b"" if reply.status == 204 else msgspec.json.encode(reply.body)
    return Encoded("application/json", content)


def _refusal(error: Exception, request_id: str) -> Reply:
    if not isinstance(error, ApiError):
        log.error("%s failed", request_id, exc_info=error)
        error = HTTPInternalServerError(
            f"The server failed, and changed nothing. Its log has the cause under {request_id}."
        )
    elif isinstance(error, ServiceUnavailable) and error.__cause__:
        log.error("%s: %s (%s)", request_id, error, error.__cause__)
    fault = {"type": type(error).__name__, "message": str(error), "detail": ""}
    return Reply(error.status, {"NeutronError": fault})
