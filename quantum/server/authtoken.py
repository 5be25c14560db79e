"""`[keystone_authtoken]`, and keystonemiddleware behind it. Only `auth = keystone` imports this."""

import logging
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from wsgiref.types import WSGIEnvironment

import msgspec
import webob
from keystoneauth1 import exceptions, loading
from keystonemiddleware import auth_token
from keystonemiddleware.exceptions import KeystoneMiddlewareException
from oslo_config import cfg, types

from quantum.api.keystone import Identity, Keystone, away
from quantum.config import Config
from quantum.errors import HTTPUnauthorized
from quantum.hints import nearest, one_line, shown
from quantum.model import Secret, Settings

log = logging.getLogger(__name__)

SECTION = "keystone_authtoken"
# The middleware's own would wait for ever on a Keystone that hangs.
_DEFAULTS = {"http_connect_timeout": 10, "http_request_max_retries": 1, "service_type": "network"}
# These need a pipeline, or sections, that Quantum does not have.
_UNSUPPORTED = ("auth_section", "cache", "delay_auth_decision", "use_oslo_cache")
_TOKEN = re.compile(r"[!-~]{1,8192}")
_TOKENS = ("HTTP_X_AUTH_TOKEN", "HTTP_X_SERVICE_TOKEN")
_PLACE = ("REQUEST_METHOD", "SCRIPT_NAME", "PATH_INFO", "SERVER_NAME", "SERVER_PORT")


def load(config: Config) -> Keystone:
    """Checks the section, and sends nothing to Keystone."""
    given = _read(config)
    url = given.setdefault("www_authenticate_uri", given.get("auth_url"))
    if not re.fullmatch(r"https?://[!#-~]+", url or ""):
        key = "auth_url" if url == given.get("auth_url") else "www_authenticate_uri"
        raise config.error(SECTION, key, "give Keystone's URL, like https://HOST:5000/v3.")
    options = cfg.ConfigOpts()
    options([], default_config_files=[], default_config_dirs=[], use_env=False)
    try:
        middleware = auth_token.AuthProtocol(
            webob.Response(), {**_DEFAULTS, **given, "oslo_config_config": options}
        )
    except (exceptions.ClientException, KeystoneMiddlewareException, OSError, ValueError) as error:
        raise config.error(SECTION, None, str(error)) from None
    return Keystone(lambda environ: _validate(middleware, environ), url)


def _validate(middleware: Any, environ: WSGIEnvironment) -> Identity:
    """The middleware sees no header but the tokens, and nothing here reads one that it sets."""
    tokens = {key: text for key in _TOKENS if (text := environ.get(key, "").strip())}
    if _TOKENS[0] not in tokens or not all(map(_TOKEN.fullmatch, tokens.values())):
        raise _unauthorized()
    place = {key: environ.get(key, "") for key in _PLACE}
    request = webob.Request.blank("/", environ={**place, **tokens})
    try:
        status = request.get_response(middleware).status_code
    except (exceptions.ClientException, OSError) as error:
        log.error("Cannot use Keystone: %s", one_line(str(error)))
        raise away() from None
    if status == 401:
        raise _unauthorized()
    if status != 200:
        log.error("Keystone is away or refuses the server's user. Check [%s].", SECTION)
        raise away()
    user = request.environ["keystone.token_auth"].user
    return Identity(user.project_id, user.role_names)


def _unauthorized() -> HTTPUnauthorized:
    return HTTPUnauthorized(
        "The X-Auth-Token header is missing, or Keystone does not accept a token that was sent. "
        "Get a new one from Keystone."
    )


def _read(config: Config) -> dict[str, Any]:
    """The keys are those that the middleware and the chosen way of signing in declare."""
    ((_, own),) = auth_token.list_opts()
    auth_type = _auth_type(config)
    known = [*own, *loading.get_auth_plugin_conf_options(auth_type)]
    names = {
        (name or option.dest).replace("-", "_"): option
        for option in known
        for name in (*(old.name for old in option.deprecated_opts), option.dest)
    }
    fields = [(name, _type_of(option) | None, None) for name, option in names.items()]
    kind: Any = msgspec.defstruct("AuthToken", fields, bases=(Settings,))
    section = config.section(SECTION, kind)
    given = {}
    for name, value in msgspec.structs.asdict(section).items():
        if value is None:
            continue
        if fault := _fault(names[name], value):
            raise config.error(SECTION, name, fault)
        given[names[name].dest] = str(value) if isinstance(value, Path) else value
    if auth_type in ("password", "v3password"):
        _require_user(config, {key for key, value in given.items() if value})
    return given | {"auth_type": auth_type}


def _require_user(config: Config, given: set[str]) -> None:
    """keystoneauth1 starts without these, and then every token gets 503."""
    needs = {"username": {"user_id"}, "password": set()}
    for name, owner in (("username", "user"), ("project_name", "project")):
        if name in given and f"{owner}_id" not in given:
            others = {f"{owner}_domain_id", "default_domain_id", "default_domain_name"}
            needs[f"{owner}_domain_name"] = others
    for key, others in needs.items():
        if not given & {key, *others}:
            value = "Default" if "domain" in key else "..."
            problem = f"this is required for the server's user. Add `{key} = {value}`."
            raise config.error(SECTION, key, problem)


def _auth_type(config: Config) -> str:
    # keystoneauth1's own list loads every plugin, and logs an error for each that lacks a package.
    known = entry_points(group=loading.PLUGIN_NAMESPACE).names
    name = config.peek(SECTION, "auth_type")
    if name.lower() not in known:
        problem = (
            f"{shown(name)} is not known. {nearest(name, known)}"
            if name
            else "this is required. Add `auth_type = password`, with auth_url and a service user."
        )
        raise config.error(SECTION, "auth_type", problem)
    try:
        usable = loading.get_plugin_loader(name.lower()).available
    except (ImportError, exceptions.NoMatchingPlugin):
        usable = False
    if not usable:
        problem = f"{shown(name)} needs an extra of keystoneauth1. Install that, or use password."
        raise config.error(SECTION, "auth_type", problem)
    return name.lower()


def _type_of(option: Any) -> Any:
    if option.secret:
        return Secret
    if option.dest.endswith("file"):
        return Path
    if isinstance(option.type, types.List):
        return tuple[str, ...]
    return {types.Boolean: bool, types.Integer: int}.get(type(option.type), str)


def _fault(option: Any, value: Any) -> str | None:
    if option.dest in _UNSUPPORTED and value:
        return "Quantum does not support this. Remove it."
    if isinstance(value, Path) and not value.is_file():
        return f"there is no file {value}."
    if isinstance(value, str) and getattr(option.type, "choices", None):
        try:
            option.type(value)
        except ValueError:
            return f"{shown(value)} is not known. {nearest(value, option.type.choices)}"
    return None
