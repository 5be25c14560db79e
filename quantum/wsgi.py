"""The API as a WSGI application. Public."""

from contextlib import ExitStack
from pathlib import Path
from wsgiref.types import WSGIApplication

from quantum.config import Config
from quantum.server.assembly import Assembly
from quantum.server.settings import ServerSettings, read_settings

__all__ = ["create_app"]

_for_the_life_of_the_process = ExitStack()


def create_app(config: Path | str | None = None) -> WSGIApplication:
    """The API, for a WSGI server of your own. Call it in each worker, after the fork.

    Listening and TLS are then that server's business, and each watching agent holds a thread.
    """
    parsed = Config.read(config)
    settings = read_settings(parsed)
    for key in ("listen", "tls_certificate", "allow_plain_http"):
        if getattr(settings, key) != getattr(ServerSettings(), key):
            raise parsed.error("server", key, "set this in your WSGI server, not here.")
    app = _for_the_life_of_the_process.enter_context(Assembly(parsed, settings).running())
    if settings.public_url:
        settings.folder.save_address(settings.public_url, None, settings.auth, settings.database)
    return app
