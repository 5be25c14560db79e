"""Posts events to Nova, with a token from Keystone."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

import msgspec
from msgspec import Struct

from quantum.errors import Unreachable
from quantum_plugins.nova.notices import Notice
from quantum_plugins.nova.settings import NovaSettings

log = logging.getLogger(__name__)

_NONE_KNOWN = b"No instances found for any event"  # With a 404, where newer Novas answer 207.
_MENDS = {
    401: "Check that Nova uses the Keystone at [nova] auth_url.",
    403: "Give the user in [nova] the service role.",
}
_WRONG_URL = "Check its log, and that this is its API's URL."


class _Verdict(Struct):
    name: str
    server_uuid: str
    code: int


class _Answer(Struct):
    events: list[_Verdict]


def is_installed() -> bool:
    return find_spec("keystoneauth1") is not None


class Sender:
    def __init__(self, settings: NovaSettings) -> None:
        from keystoneauth1 import adapter, session
        from keystoneauth1.identity import v3

        self._auth = v3.Password(
            auth_url=settings.auth_url.rstrip("/").removesuffix("/v3") + "/v3",
            username=settings.username,
            password=settings.password,
            user_domain_name=settings.user_domain_name,
            project_name=settings.project_name,
            project_domain_name=settings.project_domain_name,
        )
        # A redirect could take the password, or the token, anywhere.
        self._session = session.Session(
            self._auth,
            verify=str(settings.cafile) if settings.cafile else True,
            timeout=settings.timeout,
            redirect=False,
        )
        self._nova = adapter.Adapter(
            self._session,
            service_type="compute",
            interface=settings.endpoint_type,
            region_name=settings.region_name,
            endpoint_override=settings.endpoint_override,
        )

    def send(self, notices: Sequence[Notice]) -> None:
        """Raises unless Nova has judged each. One that it turns down would never do better."""
        from keystoneauth1.exceptions import ClientException

        body = {"events": msgspec.to_builtins(notices)}
        try:
            reply = self._nova.post("/os-server-external-events", json=body, raise_exc=False)
        except ClientException as error:
            self._auth.invalidate()  # The catalogue comes with the token, and may be mended.
            cause = str(error).rstrip(".")
            raise Unreachable(
                f"Cannot log in to Keystone, or find or reach Nova: {cause}. Check [nova]."
            ) from None
        if reply.status_code == 404 and _NONE_KNOWN in reply.content:
            return
        try:
            verdicts = msgspec.json.decode(reply.content, type=_Answer).events
        except (msgspec.DecodeError, UnicodeError):
            self._auth.invalidate()
            mend = _MENDS.get(reply.status_code, _WRONG_URL)
            raise Unreachable(f"Nova answered {reply.status_code} at {reply.url}. {mend}") from None
        for each in verdicts:
            # 404 is usual: an instance's ports outlast it by a moment.
            level = logging.DEBUG if each.code in (200, 404) else logging.WARNING
            log.log(level, "Nova answered %d to %s of %s", each.code, each.name, each.server_uuid)
