"""What a token of Keystone's means here. It is checked before any transaction begins."""

import re
import time
from collections.abc import Callable, Collection
from typing import NamedTuple
from wsgiref.types import WSGIEnvironment

from quantum.core.access import Caller
from quantum.errors import ApiError, PolicyNotAuthorized, ServiceUnavailable
from quantum.model.tokens import PREFIX

VERDICT = "quantum.keystone"
"""The environ key for the `Caller` that Keystone vouched for, or the `ApiError` that refuses it."""

_QUEUE_SECONDS = 10  # Behind checks that hang, a request is refused rather than left to wait.
# Keystone's, strongest first. A manager is a member, and _member_ is the older name for one.
_ROLES = {
    "admin": "admin",
    "manager": "member",
    "member": "member",
    "_member_": "member",
    "reader": "reader",
}
_SERVICE_WRITES = re.compile(r"/v2\.0/(ports|vifs)([./]|$)")
# Not all that lies below a resource, as that tells of hosts and agents.
_SERVICE_READS = re.compile(
    r"/v2\.0/(extensions|networks|subnets|segments|routers|floatingips|security-groups"
    r"|security-group-rules|quotas|network-ip-availabilities|network-config)"
    r"(/[^/]+(/(default|details|tags(/[^/]+)?))?)?(\.json)?"
)


class Identity(NamedTuple):
    project_id: str | None
    roles: Collection[str]


class Keystone:
    def __init__(self, validate: Callable[[WSGIEnvironment], Identity], url: str) -> None:
        self._validate = validate
        self.challenge = f'Keystone uri="{url}"'

    def is_needed(self, environ: WSGIEnvironment) -> bool:
        """Quantum's own tokens never go to Keystone, so that hosts work while it is away."""
        own = environ.get("HTTP_X_AUTH_TOKEN", "").strip().startswith(PREFIX)
        path, bearer = environ.get("PATH_INFO"), "HTTP_AUTHORIZATION" in environ
        watching = path in ("/healthz", "/readyz") or (path == "/metrics" and bearer)
        return not (own or watching) and VERDICT not in environ

    def judge(self, environ: WSGIEnvironment, queued_at: float | None = None) -> None:
        """A refusal is kept for the handler to meet, since some paths need no token."""
        try:
            if queued_at and time.monotonic() - queued_at > _QUEUE_SECONDS:
                raise away()
            environ[VERDICT] = _caller(self._validate(environ), environ)
        except ApiError as refusal:
            environ[VERDICT] = refusal


def away() -> ServiceUnavailable:
    return ServiceUnavailable(
        "Keystone cannot be asked about the token. Try again. The server's log has the cause."
    )


def _caller(identity: Identity, environ: WSGIEnvironment) -> Caller:
    if not identity.project_id:
        raise PolicyNotAuthorized("The token is not scoped to a project. Get one that is.")
    held = {role.lower() for role in identity.roles}
    if "service" in held and "admin" not in held and _is_for_services(environ):
        return Caller("admin", identity.project_id, from_keystone=True, is_service=True)
    for theirs, ours in _ROLES.items():
        if theirs in held:
            return Caller(ours, identity.project_id, from_keystone=True)
    if "service" in held:
        raise PolicyNotAuthorized(
            "The service role can manage ports, and read what they are attached to. "
            "For this, use a token with the member or admin role."
        )
    raise PolicyNotAuthorized(
        "The token has none of the roles reader, member, admin and service. "
        "Give the user one on the project, in Keystone."
    )


def _is_for_services(environ: WSGIEnvironment) -> bool:
    path, reads = environ.get("PATH_INFO", ""), environ["REQUEST_METHOD"] in ("GET", "HEAD")
    return bool(_SERVICE_WRITES.match(path) or (reads and _SERVICE_READS.fullmatch(path)))
