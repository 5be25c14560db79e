"""The core as its callers see it: hand it work, and it runs that in one transaction."""

from collections.abc import Callable, Collection
from threading import Semaphore
from typing import Any, TypeVar

from msgspec.structs import replace
from sqlalchemy import func, select

from quantum.core import followers, listeners, outages, quotas, tokens
from quantum.core.access import MONITOR, SERVER, Caller
from quantum.core.agents import AGENTS
from quantum.core.context import Context, Setup
from quantum.core.network_segments import SEGMENTS
from quantum.core.networks import NETWORKS
from quantum.core.pools import SUBNETPOOLS
from quantum.core.ports import PORTS
from quantum.core.resource import Resource
from quantum.core.routing.floating import FLOATING_IPS
from quantum.core.routing.routers import ROUTERS
from quantum.core.security.resources import GROUPS, RULES
from quantum.core.subnets import SUBNETS
from quantum.core.vifs import VIFS
from quantum.core.webhooks.subscriptions import WEBHOOKS
from quantum.db import migrate
from quantum.db.database import Database
from quantum.db.feed import Feed
from quantum.db.tables import segments
from quantum.db.transaction import Crowded as Crowded  # `write` raises it, given `seats`.
from quantum.db.transaction import Tx
from quantum.errors import ConfigError, PolicyNotAuthorized

T = TypeVar("T")

RESOURCES: tuple[Resource[Any], ...] = (
    NETWORKS,
    SEGMENTS,
    SUBNETS,
    PORTS,
    SUBNETPOOLS,
    ROUTERS,
    FLOATING_IPS,
    GROUPS,
    RULES,
    WEBHOOKS,
    AGENTS,
    VIFS,
    tokens.TOKENS,
    listeners.LISTENERS,
)


class Service:
    def __init__(self, database: Database, setup: Setup) -> None:
        self.database = database
        self.setup = setup
        self.feed = Feed(database)

    def read(
        self,
        work: Callable[[Context], T],
        token: str | Caller | None = None,
        request_id: str = "",
        *,
        monitoring: bool = False,
    ) -> T:
        """With no token, the work is the server's own. A `Caller` has been checked already.

        Only work that is `monitoring` is open to the monitor role.
        """
        return self.database.read(lambda tx: work(self._context(tx, token, request_id, monitoring)))

    def write(
        self,
        work: Callable[[Context], T],
        token: str | Caller | None = None,
        request_id: str = "",
        *,
        seats: Semaphore | None = None,
    ) -> T:
        def and_what_follows(tx: Tx) -> T:
            tx.seats = seats
            ctx = self._context(tx, token, request_id)
            result = work(ctx)
            followers.run(ctx)
            quotas.settle(ctx)
            return result

        return self.database.write(and_what_follows)

    def prepare(self, enabled_listeners: Collection[str]) -> None:
        """Make the store ready for this server's config, or change nothing and say why not."""
        folders = {name: p.migrations for name, p in self.setup.plugins.items() if p.migrations}

        def work(ctx: Context) -> dict[str, str]:
            schema = migrate.upgrade(ctx.tx, folders)
            _check_owners(ctx)
            listeners.keep_only(ctx, enabled_listeners)
            for name in self.setup.plugins:
                plugin, handle = ctx.plugin(name)
                with ctx.tally.excused():
                    plugin.prepare(handle)
            outages.beat(ctx.tx, self.setup.agent_down_seconds)
            return schema

        self.database.keep_to(self.write(work))

    def _context(
        self, tx: Tx, token: str | Caller | None, request_id: str, monitoring: bool = False
    ) -> Context:
        caller = tokens.authenticate(tx, token) if isinstance(token, str) else token or SERVER
        if caller.role == MONITOR and not monitoring:
            raise PolicyNotAuthorized(
                "A token with the monitor role can only read /metrics. Use one with another role."
            )
        tx.request_id = request_id or None
        caller = replace(caller, chooses_modes=self.setup.members_choose_router_mode)
        return Context(tx, caller, request_id, self.setup)


def _check_owners(ctx: Context) -> None:
    owners = select(segments.c.plugin, func.count(segments.c.network_id.distinct()))
    for name, count in ctx.tx.all(owners.group_by(segments.c.plugin)):
        if name not in ctx.setup.plugins:
            raise ConfigError(
                f"The plugin '{name}' owns {count} network(s), so it cannot be disabled. Put it "
                "back in [server] plugins. To drop it, first delete its networks and let their "
                "hosts confirm that."
            )
