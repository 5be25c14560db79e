"""The OpenAPI document, made from what the routes say of themselves."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from quantum.api.about import About, Form, Noted
from quantum.api.exchange import MAX_BODY_BYTES, Endpoint, Exchange, Reply
from quantum.api.schemas import Schemas
from quantum.plugin import Extension

Json = dict[str, Any]

PATH = "/v2.0/openapi.json"
EXTENSIONS = (Extension("openapi", "OpenAPI", f"{PATH} describes this server's routes."),)

_ABOUT = About("Show this document", reply=dict[str, Any], public=True)
_INTRODUCTION = (
    "Neutron's v2.0 API, with Quantum's extensions and the routes of this server's plugins. "
    "A request is described in its canonical form. The server also takes Neutron's looser ones, "
    'such as "true" for true.'
)
_PLACEHOLDER = re.compile(r"\{(\w+)(?::[^}]*)?\}")
_ERRORS = {
    400: "The request is not valid.",
    401: "The token is missing, unknown or expired.",
    403: "The token's role or project does not allow this.",
    404: "Something that the request names does not exist, or the caller may not see it.",
    409: "It conflicts with what is there, or would pass a quota.",
    412: "The resource is not at a revision that If-Match allows.",
    413: f"The body is over {MAX_BODY_BYTES >> 20} MiB.",
    503: "No segment is free, the database is out of reach, or the server is stopping.",
    504: "The host did not answer in time.",
}
_FAULT = {
    "NeutronError": {
        "type": Noted(str, "Such as NetworkNotFound. Programs may rely on it."),
        "message": Noted(str, "The cause and the mend, for people."),
        "detail": str,
    }
}
_REQUEST_ID = {
    "description": "Names the request in the server's log.",
    "required": True,
    "schema": {"type": "string"},
}
_HEADERS = {"x-openstack-request-id": {"$ref": "#/components/headers/RequestId"}}
_IF_MATCH = {
    "name": "If-Match",
    "in": "header",
    "description": "Make the change only if the resource is at this revision.",
    "schema": {"type": "string", "pattern": "^revision_number=[0-9]{1,18}$"},
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat of the request with this key is not carried out again. Use a UUID.",
    "schema": {"type": "string", "pattern": "^[!-~]{1,255}$"},
}


def with_document(endpoints: Iterable[Endpoint]) -> list[Endpoint]:
    """These, and the route that describes them. The first request for it makes the document."""
    every = list(endpoints)
    every.append(Endpoint("GET", PATH, partial(_serve, cache(partial(document, every))), _ABOUT))
    return every


def _serve(made: Callable[[], Json], exchange: Exchange) -> Reply:
    return Reply(200, {**made(), "servers": [{"url": exchange.request.application_url}]})


def template(path: str) -> str:
    """A route's path, as OpenAPI writes it."""
    return _PLACEHOLDER.sub(r"{\1}", path.replace("{.format:json}", "")).rstrip("/") or "/"


def document(endpoints: Iterable[Endpoint]) -> Json:
    schemas = Schemas()
    paths: dict[str, Json] = {}
    errors: set[int] = set()
    for each in endpoints:
        if each.about:
            path = template(each.path)
            operation = _operation(schemas, each.method, path, each.about)
            paths.setdefault(path, {})[each.method.lower()] = operation
            errors |= _errors(each.method, each.about)
    fault = schemas.of(_FAULT, reply=True)
    refusal = _content({"$ref": "#/components/schemas/Error"})
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Quantum",
            "version": version("quantum-net"),
            "description": _INTRODUCTION,
        },
        "security": [{"token": []}],
        "paths": dict(sorted(paths.items())),
        "components": {
            "securitySchemes": {
                "token": {"type": "apiKey", "in": "header", "name": "X-Auth-Token"}
            },
            "parameters": {"IfMatch": _IF_MATCH, "IdempotencyKey": _IDEMPOTENCY_KEY},
            "headers": {"RequestId": _REQUEST_ID},
            "responses": {
                f"Error{status}": _response(status, _ERRORS.get(status)) | refusal
                for status in sorted(errors)
            },
            "schemas": {"Error": fault, **schemas.finish()},
        },
    }


def _operation(schemas: Schemas, method: str, path: str, about: About) -> Json:
    words = _PLACEHOLDER.sub(r"by_\1", path.removeprefix("/v2.0/")).strip("/") or "versions"
    operation: Json = {
        "operationId": re.sub(r"\W", "_", f"{method.lower()}_{words}"),
        "summary": about.summary,
        "tags": [path.split("/")[2] if path.count("/") > 1 and not about.public else "discovery"],
    }
    if about.roles:
        operation["description"] = f"Roles: {', '.join(about.roles)}."
    if about.public:
        operation["security"] = []
    operation["parameters"] = [
        *(
            {"name": name, "in": "path", "required": True, "schema": _segment()}
            for name in _PLACEHOLDER.findall(path)
        ),
        *_optional(schemas, "query", about.query),
        *_optional(schemas, "header", about.headers),
        *([{"$ref": "#/components/parameters/IfMatch"}] if about.conditional else []),
        *([{"$ref": "#/components/parameters/IdempotencyKey"}] if method != "GET" else []),
    ]
    if about.body is not None:
        content = _content(schemas.of(about.body, reply=False))
        operation["requestBody"] = {"required": about.body is not Any, **content}
    reply = {} if about.reply is None else _content(schemas.of(about.reply, reply=True))
    operation["responses"] = {
        **{str(s): _response(s) | ({} if s == 204 else reply) for s in _successes(method, about)},
        **{
            str(status): {"$ref": f"#/components/responses/Error{status}"}
            for status in sorted(_errors(method, about))
        },
    }
    return operation


def _segment() -> Json:
    return {"type": "string", "minLength": 1}


def _optional(schemas: Schemas, place: str, forms: Mapping[str, Form]) -> Iterable[Json]:
    for name, form in forms.items():
        noted = form if isinstance(form, Noted) else Noted(form)
        note = {"description": noted.note} if noted.note else {}
        yield {"name": name, "in": place, **note, "schema": schemas.of(noted.form, reply=False)}


def _successes(method: str, about: About) -> Sequence[int]:
    if about.status is not None:
        return [about.status] if isinstance(about.status, int) else about.status
    return [204 if about.reply is None else 201 if method == "POST" else 200]


def _errors(method: str, about: About) -> set[int]:
    found = set(about.errors)
    if not about.public:
        found |= {400, 401, 403, 404, 503}
    if method != "GET":
        found.add(409)
    if about.conditional:
        found.add(412)
    if about.body is not None:
        found.add(413)
    return found


def _response(status: int, description: str | None = None) -> Json:
    return {"description": description or HTTPStatus(status).phrase, "headers": _HEADERS}


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
