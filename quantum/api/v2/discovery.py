"""Versions, resources and extensions: how a client learns what this server offers."""

from collections.abc import Iterator, Sequence
from functools import partial

from quantum.api.about import About, Maybe
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described, short_lists
from quantum.api.v2.resources import collection_path
from quantum.core.service import RESOURCES
from quantum.errors import HTTPNotFound, PolicyNotAuthorized
from quantum.hints import shown
from quantum.plugin import Extension

_UPDATED = "2026-12-25T00:00:00-00:00"
_LINKS = [{"rel": str, "href": str}]
_EXTENSION = {"alias": str, "name": str, "description": str, "updated": str, "links": _LINKS}
_VERSIONS = About(
    "List the API's versions",
    reply={"versions": [{"id": str, "status": str, "links": _LINKS}]},
    public=True,
)
_RESOURCES = About(
    "List the kinds of resource",
    reply={"resources": [{"name": str, "collection": str, "links": _LINKS}]},
    public=True,
)
_EVERY = About(
    "List extensions",
    reply={"extensions": [{name: Maybe(form) for name, form in _EXTENSION.items()}]},
    query=described.FIELDS,
)
_ONE = About("Show an extension", reply={"extension": _EXTENSION})
_TENANTS = About("Refuse to list projects, for old clients", status=(), public=True, errors=[403])
_BUILT_IN = (
    Extension("agent", "Agents", "Lists, disables and evicts the hosts' agents."),
    Extension("binding", "Port binding", "Binds a port to a host, and says how to plug it."),
    Extension("binding-extended", "Port bindings", "Wires a second host before a guest moves."),
    Extension("empty-string-filtering", "Empty filters", "A filter may match the empty text."),
    Extension("external-net", "External networks", "Marks a network as router:external."),
    Extension("extra_dhcp_opt", "DHCP options", "Gives a port DHCP options of its own."),
    Extension("filter-validation", "Filter validation", "An unknown filter is an error."),
    Extension("ip-substring-filtering", "Address parts", "Finds ports by part of an address."),
    Extension("ip_allocation", "IP allocation", "Says when a port gets its addresses."),
    Extension("net-mtu", "Network MTU", "Shows a network's MTU."),
    Extension("net-mtu-writable", "Writable MTU", "Sets a network's MTU."),
    Extension("pagination", "Pagination", "Lists take limit, marker and page_reverse."),
    Extension("port-mac-address-regenerate", "New MAC", "A null mac_address asks for a new one."),
    Extension("project-id", "Project id", "Resources have project_id as well as tenant_id."),
    Extension("provider", "Provider networks", "Shows and chooses a network's segment."),
    Extension("revision-if-match", "If-Match", "Makes a change depend on a revision."),
    Extension("sorting", "Sorting", "Lists take sort_key and sort_dir."),
    Extension("standard-attr-description", "Descriptions", "Resources have a description."),
    Extension("standard-attr-revisions", "Revisions", "Resources count their changes."),
    Extension("standard-attr-tag", "Tags", "Resources have tags, and lists filter by them."),
    Extension("standard-attr-timestamp", "Timestamps", "Resources show when they changed."),
    Extension("tag-creation", "Adding tags", "A POST adds tags to those that a resource has."),
    Extension("tag-ports-during-bulk-creation", "Tags on create", "A new port may have tags."),
    Extension("adoption", "Adoption", "Binds a port where a guest with its MAC appears."),
    Extension("dhcp-leases", "Leases", "Shows when a port's guest last asked for its address."),
    Extension("distributed-dhcp", "DHCP on each host", "Chooses who serves a subnet's DHCP."),
    Extension("dns-integration", "Names", "A port's dns_name resolves within its network."),
    Extension("preferred-gateway", "Preferred NIC", "Chooses a guest's default route."),
    Extension("host-state", "Host state", "What agents watch and report."),
    Extension("listeners", "Listeners", "Shows each listener's progress, and resyncs it."),
    Extension("port-status-reason", "Status reason", "Says why a port is not ACTIVE."),
    Extension("port-vif", "Port VIF", "All that a VIF driver needs to plug a bound port."),
    Extension("port-wait", "Waiting", "A read of a port or a binding can wait for its host."),
    Extension("provider-plugin", "Provider plugin", "Shows and chooses a network's plugin."),
    Extension("tokens", "Tokens", "Makes, lists and revokes tokens."),
    Extension("vifs", "VIFs", "Gives a guest a NIC on a network, in one call."),
)


def endpoints(added: Sequence[Extension]) -> Iterator[Endpoint]:
    listed: dict[str, dict[str, object]] = {
        each.alias: {
            "alias": each.alias,
            "name": each.name,
            "description": each.description,
            "updated": _UPDATED,
            "links": [],
        }
        for each in (*_BUILT_IN, *added)
    }
    yield Endpoint("GET", "/", _versions, _VERSIONS)
    yield Endpoint("GET", "/v2.0", _resources, _RESOURCES)
    yield Endpoint("GET", "/v2.0/", _resources, _RESOURCES)
    yield Endpoint("GET", "/v2.0/extensions{.format:json}", partial(_extensions, listed), _EVERY)
    yield Endpoint(
        "GET", "/v2.0/extensions/{alias}{.format:json}", partial(_extension, listed), _ONE
    )
    for path in ("/tenants", "/tenants/{name}", "/v2.0/tenants", "/v2.0/tenants/{name}"):
        yield Endpoint("GET", path, _no_identity, _TENANTS if path.startswith("/v2.0") else None)


def _versions(exchange: Exchange) -> Reply:
    version = {"id": "v2.0", "status": "CURRENT", "links": _self(exchange, "/v2.0/")}
    return Reply(200, {"versions": [version]})


def _resources(exchange: Exchange) -> Reply:
    listed = [
        {"name": r.name, "collection": r.collection, "links": _self(exchange, collection_path(r))}
        for r in RESOURCES
    ]
    return Reply(200, {"resources": listed})


def _extensions(listed: dict[str, dict[str, object]], exchange: Exchange) -> Reply:
    return short_lists.reply(exchange, "extensions", exchange.read(lambda ctx: listed.values()))


def _extension(listed: dict[str, dict[str, object]], exchange: Exchange) -> Reply:
    alias = exchange.path["alias"]
    if found := exchange.read(lambda ctx: listed.get(alias)):
        return Reply(200, {"extension": found})
    raise HTTPNotFound(
        f"Extension with alias {shown(alias)} does not exist. GET /v2.0/extensions lists them."
    )


def _no_identity(exchange: Exchange) -> Reply:
    """`openstack --project X` asks here. On a 403, and only then, it takes X for the id."""
    raise PolicyNotAuthorized("Projects are not listed. Name a project by its id.")


def _self(exchange: Exchange, path: str) -> list[dict[str, str]]:
    return [{"rel": "self", "href": exchange.request.application_url + path}]
