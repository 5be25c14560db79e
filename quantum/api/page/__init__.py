"""The status page's files. They hold no data, so they need no token."""

from collections.abc import Iterator
from functools import cache, partial
from importlib.resources import files

from quantum.api.exchange import Encoded, Endpoint, Exchange, Reply

_TYPES = {"css": "text/css", "html": "text/html", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With these, the browser refuses to read any string as markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    ("content-security-policy", _POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cache-control", "no-cache"),
)


def endpoints() -> Iterator[Endpoint]:
    # Every link is relative, so the page works wherever the app is mounted.
    yield Endpoint("GET", "/status", partial(_serve, "index.html"))
    yield Endpoint("GET", "/status/", _to_the_page)
    for file in files(__name__).iterdir():
        if file.name.endswith((".css", ".js", ".svg")):
            yield Endpoint("GET", f"/status/{file.name}", partial(_serve, file.name))


def _serve(name: str, exchange: Exchange) -> Reply:
    return Reply(200, _read(name), _HEADERS)


def _to_the_page(exchange: Exchange) -> Reply:
    return Reply(308, Encoded("text/plain", b"See /status.\n"), [("location", "../status")])


@cache
def _read(name: str) -> Encoded:
    media_type = _TYPES[name.rpartition(".")[2]]
    return Encoded(f"{media_type}; charset=utf-8", (files(__name__) / name).read_bytes())
