"""Addresses, beyond the usual verbs: how full networks are, where there is room, and onboarding."""

from collections.abc import Iterator
from functools import partial

from quantum.api.about import About, Noted
from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described, resources
from quantum.api.v2.reading import refuse_other_parameters
from quantum.api.v2.resources import JSON, collection_path, member_path
from quantum.core import availability, onboarding
from quantum.core.access import PLUGGERS, WRITERS
from quantum.core.availability import Availabilities
from quantum.core.kinds import Cidr, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.pools import SUBNETPOOLS
from quantum.plugin import Extension

EXTENSIONS = (
    Extension("default-subnetpools", "Default pools", "A subnet may come from the default pool."),
    Extension("network-ip-availability", "IP availability", "Shows how full networks are."),
    Extension("network-ip-availability-details", "Pool usage", "Counts the pools apart."),
    Extension("segment", "Segments", "A network may have several, each with its own subnets."),
    Extension("standard-attr-segment", "Segment attributes", "Segments have times and revisions."),
    Extension("subnet-segmentid-writable", "Writable segment_id", "Puts a subnet on a segment."),
    Extension("subnet_allocation", "Subnet pools", "A subnet may get its CIDR from a pool."),
    Extension("subnet_onboard", "Onboarding", "Brings a network's subnets into a pool."),
    Extension("deferred-ports", "Deferred ports", "Any port may get its address once it is bound."),
    Extension("hosts-with-room", "Hosts with room", "Lists where a port could have an address."),
)

_ALL = Availabilities()
_BY_VERSION = {frozenset({str(version)}): Availabilities([version]) for version in (4, 6)}

_HOSTS = About(
    "List the hosts where a port could have an address",
    reply={"hosts": [availability.HostRoom]},
    query={"port_id": Noted(Uuid(), "Ask for this port, not for a new one.")},
    roles=PLUGGERS,
)
_ONBOARD = About(
    "Bring a network's subnets into a pool",
    body=onboarding.NAMING,
    reply=[{"id": Uuid(), "cidr": Cidr()}],
    roles=WRITERS,
)


def endpoints() -> Iterator[Endpoint]:
    yield Endpoint("GET", collection_path(_ALL) + JSON, _availabilities, described.index(_ALL))
    yield Endpoint(
        "GET", member_path(_ALL) + JSON, partial(resources.show, _ALL), described.show(_ALL)
    )
    yield Endpoint("GET", f"{member_path(NETWORKS)}/hosts", _hosts, _HOSTS)
    onboard = f"{member_path(SUBNETPOOLS)}/onboard_network_subnets{JSON}"
    yield Endpoint("PUT", onboard, _onboard, _ONBOARD)


def _availabilities(exchange: Exchange) -> Reply:
    """`ip_version` chooses what is counted, as well as what is listed."""
    versions = frozenset(exchange.query.get("ip_version", ()))
    return resources.index(_BY_VERSION.get(versions, _ALL), exchange)


def _hosts(exchange: Exchange) -> Reply:
    refuse_other_parameters(exchange, _HOSTS.query)
    network_id, port_id = exchange.path["id"], exchange.query.get("port_id", [""])[-1]
    found = exchange.read(lambda ctx: availability.hosts_with_room(ctx, network_id, port_id))
    return Reply(200, {"hosts": found})


def _onboard(exchange: Exchange) -> Reply:
    body, pool_id = exchange.json(object), exchange.path["id"]
    return Reply(200, exchange.write(lambda ctx: onboarding.onboard(ctx, pool_id, body)))
