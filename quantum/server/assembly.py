"""From a config to a running core with its WSGI app."""

import ssl
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace
from sqlalchemy import URL
from sqlalchemy.exc import ProgrammingError

from quantum import loader
from quantum.api.app import App
from quantum.api.keystone import Keystone
from quantum.config import Config
from quantum.core import tokens
from quantum.core.context import Setup
from quantum.core.delivery import Delivery, Reader
from quantum.core.handle import Handle
from quantum.core.metadata.settings import MetadataSettings
from quantum.core.service import Service
from quantum.core.upkeep import Upkeep
from quantum.core.webhooks import progress
from quantum.core.webhooks.dispatch import Dispatcher
from quantum.core.webhooks.settings import WebhookSettings
from quantum.db import engines
from quantum.db.database import Database
from quantum.db.trouble import trouble_of
from quantum.errors import ConfigError, HTTPUnauthorized, LoadError, ServiceUnavailable
from quantum.model.quotas import QuotaSettings
from quantum.plugin import Listener, Plugin
from quantum.server.courier import HttpCourier
from quantum.server.settings import ServerSettings


class Assembly:
    """Making one checks the whole config, and changes nothing."""

    def __init__(self, config: Config, settings: ServerSettings) -> None:
        self.settings = settings
        self._plugins = _load(config, "plugins", settings.plugins, Plugin)
        self._listeners = _load(config, "listeners", settings.listeners, Listener)
        self._metadata = config.section("metadata", MetadataSettings)
        self._webhooks = config.section("webhooks", WebhookSettings)
        self._quotas = _quotas(config, next(iter(self._plugins.values())))
        self._trust = _trust(config, self._webhooks)
        sections = ["metadata", "quotas", "webhooks", *self._plugins, *self._listeners]
        self._keystone = _keystone(config) if settings.auth == "keystone" else None
        sections += ["keystone_authtoken"] if self._keystone else []
        config.refuse_other_sections("server", sections)
        self._url = database_url(config, settings)

    @contextmanager
    def running(self) -> Iterator[App]:
        setup = Setup(
            plugins=self._plugins,
            gates=tuple(name for name, each in self._listeners.items() if each.gates_ports),
            agent_down_seconds=self.settings.agent_down_seconds,
            keep_changes_seconds=self.settings.keep_changes_seconds,
            keep_unheard_seconds=self.settings.keep_unheard_seconds,
            keep_history_days=self.settings.keep_history_days,
            dns_domain=self.settings.dns_domain,
            default_router_mode=self.settings.default_router_mode,
            members_choose_router_mode=self.settings.members_choose_router_mode,
            require_port_filter=self.settings.require_port_filter,
            quotas=self._quotas,
            metadata=self._metadata,
            webhooks=self._webhooks,
            handle=Handle,
        )
        self.settings.folder.make()
        if self.settings.database is None:
            self.settings.folder.refuse_lost_database()
        with ExitStack() as stack:
            database = Database(self._url)
            stack.callback(database.close)
            service = Service(database, setup)
            app = App(service, self._keystone)
            with explained(database):
                service.prepare(self._listeners)
                _ensure_admin_token(database, self.settings)
                readers = list(self._readers(service))
            service.feed.start()
            stack.callback(service.feed.stop)
            upkeep = Upkeep(service)
            upkeep.start()
            stack.callback(upkeep.stop)
            for reader in readers:
                reader.start()
                stack.callback(reader.stop)
            yield app

    def _readers(self, service: Service) -> Iterator[Reader]:
        for name, listener in self._listeners.items():
            yield Delivery(service, name, listener)
        # Subscriptions that are no longer allowed must come to show it.
        if service.read(progress.exist) or self._webhooks.allowed_addresses:
            tls = self._trust or ssl.create_default_context()
            yield Dispatcher(service, partial(HttpCourier, self._webhooks, tls))


def classes(config: Config, key: str, names: Iterable[str], contract: type) -> dict[str, Any]:
    """Those that `[server] plugins` or `listeners` names, in any case, by their own spelling."""
    group = f"quantum.{key}"
    spelt = (loader.spelt(group, name) for name in names)
    try:
        return {name: loader.load(group, name, contract) for name in spelt}
    except LoadError as error:
        raise config.error("server", key, str(error)) from None


def _load(config: Config, key: str, names: Sequence[str], contract: type) -> dict[str, Any]:
    kinds = classes(config, key, names, contract)
    return {name: kind(config.section(name, kind.Settings)) for name, kind in kinds.items()}


def _quotas(config: Config, first: Plugin) -> QuotaSettings:
    """Unless the operator says, no project can take much over half of the first plugin's ids."""
    quotas = config.section("quotas", QuotaSettings)
    ids = sum(each.high - each.low + 1 for each in first.id_ranges())
    if not ids or config.peek("quotas", "network"):
        return quotas
    # As many again may be held by networks that it has deleted.
    return replace(quotas, network=min(quotas.network, max(ids // 4, 1)))


def _keystone(config: Config) -> Keystone:
    try:
        from quantum.server import authtoken
    except ModuleNotFoundError as error:
        problem = f"this needs the package {error.name}. Run: pip install 'quantum-net[keystone]'"
        raise config.error("server", "auth", problem) from None
    return authtoken.load(config)


def _trust(config: Config, settings: WebhookSettings) -> ssl.SSLContext | None:
    if settings.ca_certificate is None:
        return None
    try:
        return ssl.create_default_context(cafile=settings.ca_certificate)
    except OSError as error:
        problem = f"cannot load it: {error.strerror}. Give a file of PEM certificates."
        raise config.error("webhooks", "ca_certificate", problem) from None


def database_url(config: Config, settings: ServerSettings) -> URL:
    if settings.database is None:
        # A SQLite file here is then an old one, and hosts would follow it back in time.
        if config.path is None and settings.folder.database_is_elsewhere():
            raise ConfigError(
                f"The server of {settings.folder.path} last ran on the database that its config "
                "names. Give that --config, or to go back to SQLite one that names no database."
            )
        return engines.sqlite_url(settings.folder.database)
    try:
        return engines.parse_url(settings.database)
    except ValueError as error:
        raise config.error("server", "database", str(error)) from None


@contextmanager
def explained(database: Database) -> Iterator[None]:
    try:
        yield
    except (ServiceUnavailable, ProgrammingError) as error:  # The second, for a lack of rights.
        where = database.engine.url.set(query={}).render_as_string(hide_password=True)
        cause = " ".join(str(error.__cause__).split())
        mend = trouble_of(error.__cause__).mend
        if isinstance(error, ProgrammingError):
            mend = "See that its user owns it."
        raise ConfigError(f"Cannot use the database {where}: {cause.rstrip('.')}. {mend}") from None


def _ensure_admin_token(database: Database, settings: ServerSettings) -> None:
    try:
        database.read(lambda tx: tokens.authenticate(tx, settings.folder.admin_token()))
    except HTTPUnauthorized:
        new_admin_token(database, settings)


def new_admin_token(database: Database, settings: ServerSettings) -> str:
    folder = settings.folder
    name, old = folder.name, folder.admin_token()
    token = database.write(lambda tx: tokens.replace_admin(tx, name, old))
    folder.save_admin_token(token)
    return token
