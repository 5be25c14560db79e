"""Listing security groups, which makes a project's default one. Also names their extensions."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described, resources
from quantum.api.v2.resources import JSON, collection_path
from quantum.core.access import READERS
from quantum.core.context import Context
from quantum.core.kinds import Text
from quantum.core.security import store
from quantum.core.security.resources import GROUPS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("allowed-address-pairs", "Address pairs", "What else a port may send from."),
    Extension("port-security", "Port security", "Whether a port is filtered at all."),
    Extension("port-security-groups-filtering", "Ports by group", "Lists a group's ports."),
    Extension("security-groups-normalized-cidr", "Rules' CIDRs", "Shown without host bits."),
    Extension("security-group", "Security groups", "Rules for what reaches and leaves a port."),
)


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("GET", collection_path(GROUPS) + JSON, _index, described.index(GROUPS))


def _index(exchange: Exchange) -> Reply:
    named = exchange.query.get("project_id") or exchange.query.get("tenant_id") or [""]

    def lacking(ctx: Context) -> str:
        project_id = named[0] if named[0].strip() else ctx.caller.project_id
        if ctx.caller.role not in READERS or not ctx.caller.owns(project_id):
            return ""
        return "" if store.has_default(ctx, Text().check("project_id", project_id)) else project_id

    if project_id := exchange.read(lacking):
        exchange.write(lambda ctx: store.default_of(ctx, project_id))
    return resources.index(GROUPS, exchange)
