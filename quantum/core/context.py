"""What a rule is given to do its work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from quantum.core import outages
from quantum.core.access import Caller
from quantum.core.facts import Fact
from quantum.core.metadata.settings import MetadataSettings
from quantum.core.meters import Meters
from quantum.core.tally import Tally
from quantum.core.webhooks.settings import WebhookSettings
from quantum.db.transaction import Tx
from quantum.errors import ServiceUnavailable
from quantum.model.quotas import QuotaSettings
from quantum.plugin import Plugin, Transaction


@dataclass(frozen=True, slots=True)
class Setup:
    """What this server was started with."""

    plugins: Mapping[str, Plugin]
    gates: tuple[str, ...]
    """The listeners that must hear of a binding before its port is ACTIVE."""
    agent_down_seconds: float
    keep_changes_seconds: float
    keep_unheard_seconds: float
    keep_history_days: float
    dns_domain: str
    default_router_mode: str
    members_choose_router_mode: bool
    require_port_filter: bool
    quotas: QuotaSettings
    metadata: MetadataSettings
    webhooks: WebhookSettings
    handle: Callable[["Context", str], Transaction]
    meters: Meters = field(default_factory=Meters)

    @property
    def heartbeat_seconds(self) -> float:
        return self.agent_down_seconds / 3


@dataclass(frozen=True, slots=True)
class Context:
    tx: Tx
    caller: Caller
    request_id: str
    setup: Setup
    facts: list[Fact] = field(default_factory=list)
    """Those that have not been followed yet."""
    tally: Tally = field(default_factory=Tally)

    def plugin(self, name: str) -> tuple[Plugin, Transaction]:
        """A plugin, and the handle on this transaction to call it with."""
        if name not in self.setup.plugins:  # Another server, with a newer config, used it.
            raise ServiceUnavailable(
                f"This server has not enabled the plugin '{name}'. Add it to [server] plugins."
            )
        return self.setup.plugins[name], self.setup.handle(self, name)

    @property
    def alive_since(self) -> float:
        """An agent last heard before this is dead. Its own clock can be as wrong as it likes."""
        return outages.alive_since(self.tx, self.setup.agent_down_seconds)

    def acting_as(self, caller: Caller) -> "Context":
        return replace(self, caller=caller)

    def lock_networks(self, *ids: str) -> None:
        self.tx.lock(*(f"network:{id}" for id in ids))

    def lock_hosts(self, *names: str) -> None:
        self.tx.lock(*(f"host:{name}" for name in names if name))
