"""As much of Identity v3 as OpenStack's clients need, over Quantum's own tokens.

Signing in makes nothing: it hands back the same token, with a catalogue. So no right, and no
lifetime, can be gained here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct

from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.core import projects, tokens
from quantum.core.context import Context
from quantum.core.kinds import Boolean, Integer
from quantum.core.tokens import Token
from quantum.errors import (
    ApiError,
    HTTPBadRequest,
    HTTPNotFound,
    HTTPUnauthorized,
    PolicyNotAuthorized,
)
from quantum.hints import nearest, shown

_ROOT = "/identity"
_REGION = "RegionOne"
_DOMAIN = {"id": "default", "name": "Default"}
_NEVER = "9999-12-31T00:00:00Z"  # Clients need a date.
_MAX_SIGN_IN_BYTES = 16384  # Anyone may send one.
_SUBJECT = "X-Subject-Token"

_Item = dict[str, Any]


class _Named(Struct):
    id: str | None = None
    name: str | None = None

    @property
    def names(self) -> set[str]:
        return set(filter(None, (self.id, self.name)))


class _Project(_Named):
    domain: _Named | None = None


class _Scope(Struct):
    project: _Project | None = None
    domain: _Named | None = None


class _Secret(Struct):
    id: str


class _Identity(Struct):
    methods: list[str]
    token: _Secret | None = None


class _Auth(Struct):
    identity: _Identity
    scope: _Scope | str | None = None


class _SignIn(Struct):
    auth: _Auth


def endpoints(*, served: bool) -> Iterator[Endpoint]:
    routes: dict[str, dict[str, Callable[[Exchange], Reply]]] = {
        "": {"GET": _versions},
        "/": {"GET": _versions},
        "/v3": {"GET": _version},
        "/v3/": {"GET": _version},
        "/v3/auth/tokens": {"POST": _sign_in, "GET": _validate},
        "/v3/projects": {"GET": _projects},
        "/v3/projects/{id}": {"GET": _project},
        "/v3/domains": {"GET": _domains},
        "/v3/domains/{id}": {"GET": _domain},
        "/{rest:.+}": {},
    }
    for path, handlers in routes.items():
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            handler = handlers.get(method, _not_served) if served else _left_to_keystone
            yield Endpoint(method, _ROOT + path, partial(_with_keystones_errors, handler))
    # Where a sign-in comes if auth_url is the server's own URL, or that with Keystone's /v3.
    astray = partial(_with_keystones_errors, _misplaced if served else _left_to_keystone)
    for path in ("/auth/tokens", "/v3/auth/tokens"):
        yield Endpoint("POST", path, astray)


def _not_served(exchange: Exchange) -> Reply:
    """Clients take a 404 for a DELETE to mean that the thing is gone, and report success."""
    refusal = PolicyNotAuthorized if exchange.request.method == "DELETE" else HTTPNotFound
    raise refusal(
        "Quantum's Identity API only signs in and looks up projects. There are no users, and a "
        "project needs no creating. `quantum token` makes and revokes tokens, and `openstack "
        "project cleanup` deletes what a project has."
    )


def _misplaced(exchange: Exchange) -> Reply:
    raise HTTPNotFound(f"This is not where to sign in. Set auth_url to {_url(exchange)[:-1]}.")


def _left_to_keystone(exchange: Exchange) -> Reply:
    raise HTTPNotFound(
        "This server has [server] auth = keystone, so it serves no Identity API. "
        "Set auth_url to Keystone's."
    )


def _with_keystones_errors(handler: Callable[[Exchange], Reply], exchange: Exchange) -> Reply:
    """Clients show the message only if it comes in this shape."""
    try:
        return handler(exchange)
    except ApiError as error:
        if error.status >= 500:
            raise
        title = HTTPStatus(error.status).phrase
        fault = {"code": error.status, "title": title, "message": str(error)}
        return Reply(error.status, {"error": fault})


def _versions(exchange: Exchange) -> Reply:
    return Reply(300, {"versions": {"values": [_v3(exchange)]}})


def _version(exchange: Exchange) -> Reply:
    return Reply(200, {"version": _v3(exchange)})


def _v3(exchange: Exchange) -> _Item:
    return {"id": "v3.0", "status": "stable", "links": [{"rel": "self", "href": _url(exchange)}]}


def _sign_in(exchange: Exchange) -> Reply:
    try:
        raw = exchange.request.body_file.read(_MAX_SIGN_IN_BYTES)
        auth = msgspec.json.decode(raw, type=_SignIn).auth
    except (msgspec.DecodeError, UnicodeError, RecursionError, OSError) as error:
        raise HTTPBadRequest(
            f"Body contains invalid data: {str(error)[:200]}. "
            "Send Identity v3's request for the token method, in under 16 KiB."
        ) from None
    if auth.identity.methods != ["token"] or not auth.identity.token:
        raise HTTPUnauthorized(
            "Quantum has tokens, and no users or passwords. Set auth_type to v3token, and token "
            "to one from `quantum token create`."
        )
    secret = auth.identity.token.id.strip()
    token = exchange.with_token(secret).read(lambda ctx: tokens.own(ctx, secret))
    if auth.scope not in (None, "unscoped") and not _is_own(auth.scope, token):
        holder = f"project {shown(token.project_id)}" if token.project_id else "hosts"
        raise HTTPUnauthorized(
            f"This token is for {holder}, in the domain Default, and takes no other scope. Leave "
            "the scope out, or make a token with `quantum token create --project NAME`."
        )
    return Reply(201, _described(exchange, token), headers=[(_SUBJECT, secret)])


def _is_own(scope: _Scope | str | None, token: Token) -> bool:
    """The domain stands for the token's part of it. Terraform must name some scope, and this one
    is right for every token."""
    if not isinstance(scope, _Scope):
        return False
    if not (project := scope.project):
        return scope.domain is not None and {*map(_is_default, scope.domain.names)} == {True}
    domains = project.domain.names if project.domain else ()
    return project.names == {token.project_id} and all(map(_is_default, domains))


def _is_default(domain: str) -> bool:
    return domain.lower() == _DOMAIN["id"]


def _validate(exchange: Exchange) -> Reply:
    secret = exchange.request.headers.get("X-Auth-Token", "").strip()
    token = exchange.read(lambda ctx: tokens.own(ctx, secret))
    if exchange.request.headers.get(_SUBJECT, "").strip() != secret:
        raise PolicyNotAuthorized(
            f"A token can describe only itself. Send it as both X-Auth-Token and {_SUBJECT}."
        )
    return Reply(200, _described(exchange, token), headers=[(_SUBJECT, secret)])


def _described(exchange: Exchange, token: Token) -> _Item:
    """A token has no user, so it stands for one itself."""
    services = {"network": exchange.request.application_url, "identity": _url(exchange)}
    body = {
        "methods": ["token"],
        "issued_at": token.created_at,
        "expires_at": token.expires_at or _NEVER,
        "user": {"id": token.id, "name": token.id, "domain": _DOMAIN},
        "roles": [{"id": token.role, "name": token.role}],
        "catalog": [_service(kind, url) for kind, url in services.items()],
    }
    if token.project_id:
        body["project"] = {"id": token.project_id, "name": token.project_id, "domain": _DOMAIN}
    return {"token": body}


def _service(kind: str, url: str) -> _Item:
    place = {"region": _REGION, "region_id": _REGION, "url": url}
    ways = ("public", "internal", "admin")
    found = [{"id": f"{kind}-{way}", "interface": way, **place} for way in ways]
    return {"id": kind, "type": kind, "name": "quantum", "endpoints": found}


def _projects(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> list[str]:
        if named := exchange.query.get("name"):
            return [projects.find(ctx, named[-1])]
        return projects.in_use(ctx)

    found = [_shown_project(name) for name in exchange.read(work)]
    filters = ("name", "enabled", "domain_id", "parent_id", "is_domain")
    return _listed(exchange, "projects", found, filters)


def _project(exchange: Exchange) -> Reply:
    name = exchange.read(lambda ctx: projects.find(ctx, exchange.path["id"]))
    return Reply(200, {"project": _shown_project(name)})


def _shown_project(name: str) -> _Item:
    place = {"domain_id": _DOMAIN["id"], "parent_id": _DOMAIN["id"], "is_domain": False}
    return {"id": name, "name": name, "description": "", "enabled": True, "tags": [], **place}


def _domains(exchange: Exchange) -> Reply:
    return _listed(exchange, "domains", [exchange.read(_shown_domain)], ("name", "enabled"))


def _domain(exchange: Exchange) -> Reply:
    found = exchange.read(_shown_domain)
    if not _is_default(exchange.path["id"]):
        raise HTTPNotFound(f"There is no domain {shown(exchange.path['id'])}, only Default.")
    return Reply(200, {"domain": found})


def _shown_domain(ctx: Context) -> _Item:
    return {**_DOMAIN, "description": "", "enabled": True, "tags": []}


def _listed(exchange: Exchange, key: str, items: Sequence[_Item], filters: Sequence[str]) -> Reply:
    """`items` are in the order of their ids. Clients page by the last id that they got."""
    given: Mapping[str, str] = {name: texts[-1] for name, texts in exchange.query.items()}
    valid = {*filters, "limit", "marker"}
    if unknown := sorted(given.keys() - valid):
        hint = nearest(unknown[0], valid)
        raise HTTPBadRequest(f"{shown(unknown[0])} is not a parameter here. {hint}")
    wanted: _Item = {name: given[name] for name in filters if name in given}
    for flag in wanted.keys() & {"enabled", "is_domain"}:
        wanted[flag] = Boolean().check(flag, wanted[flag])
    limit = Integer().check("limit", given.get("limit", "0"))
    found = [i for i in items if wanted.items() <= i.items() and i["id"] > given.get("marker", "")]
    return Reply(200, {key: found[: limit or None], "links": {"next": None, "previous": None}})


def _url(exchange: Exchange) -> str:
    return f"{exchange.request.application_url}{_ROOT}/v3/"
