"""How full networks are, and which hosts still have room."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from ipaddress import ip_address

import msgspec
from msgspec import Struct
from sqlalchemy import bindparam, func, select

from quantum.core import addressing, ipam, locality, room
from quantum.core.access import PLUGGERS, Caller
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Values
from quantum.core.kinds import Choice, Dictionary, Integer, ListOf, Text, Uuid
from quantum.core.networks import NETWORKS
from quantum.core.ports import PORTS
from quantum.core.resource import Resource
from quantum.db import records
from quantum.db.tables import addresses, agents, networks, subnets
from quantum.db.transaction import Rows
from quantum.errors import InvalidInput, NetworkNotFound, NotFound
from quantum.model import Host, Subnet

IP_VERSION = Choice((4, 6))

_SUBNETS = (
    select(subnets).where(subnets.c.network_id.in_(bindparam("ids"))).order_by(subnets.c.position)
)
_ON_SUBNETS = addresses.c.subnet_id.in_(bindparam("ids"))
_USED = (
    select(addresses.c.subnet_id, func.count().label("used"))
    .where(_ON_SUBNETS)
    .group_by(addresses.c.subnet_id)
)
_ADDRESSES = select(addresses.c.subnet_id, addresses.c.ip_address).where(_ON_SUBNETS)
_OPEN_HOSTS = select(agents.c.registration).where(agents.c.admin_state_up).order_by(agents.c.host)


class Usage(Struct, frozen=True, kw_only=True):
    total_ips_in_subnet: int
    total_ips_in_allocation_pool: int
    used_ips_in_subnet: int
    used_ips_in_allocation_pool: int


class SubnetAvailability(Struct, frozen=True, kw_only=True):
    subnet_id: str
    subnet_name: str
    segment_id: str | None
    cidr: str
    ip_version: int
    total_ips: int
    used_ips: int
    """It counts addresses outside the pools too, as Neutron's does, so it can pass `total_ips`."""
    free_ips: int
    ip_availability_details: Usage


class Availability(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    project_id: str
    waiting: int
    subnets: tuple[SubnetAvailability, ...]

    @property
    def details(self) -> Usage:
        each = [subnet.ip_availability_details for subnet in self.subnets]
        return Usage(**{n: sum(getattr(one, n) for one in each) for n in Usage.__struct_fields__})


class HostRoom(Struct, frozen=True):
    host: str
    room: int


def _sum(name: str) -> Field:
    return Field(name, Integer(), get=lambda found: sum(getattr(s, name) for s in found.subnets))


def _by_version(ctx: Context, texts: Sequence[str]) -> Clause:
    having = subnets.c.ip_version.in_([IP_VERSION.check("ip_version", text) for text in texts])
    return networks.c.id.in_(select(subnets.c.network_id).where(having))


class Availabilities(Resource[Availability]):
    """Networks, counting their subnets of these IP versions."""

    name = "network_ip_availability"
    collection = "network_ip_availabilities"
    table = networks
    not_found = NetworkNotFound
    readers = PLUGGERS
    filters = {"ip_version": _by_version}  # noqa: RUF012
    fields = (
        Field("id", Uuid()),
        Field("network_id", Uuid(), attr="id"),
        Field("network_name", Text(), attr="name"),
        Field("project_id", Text()),
        Field("tenant_id", Text(), attr="project_id"),
        Field(
            "subnet_ip_availability",
            ListOf(Dictionary(), most=1000),
            attr="subnets",
            shows=[SubnetAvailability],
        ),
        *map(_sum, ("total_ips", "used_ips", "free_ips")),
        Field("waiting_ports", Integer(), attr="waiting"),
        Field("ip_availability_details", Dictionary(), attr="details", shows=Usage),
    )

    def __init__(self, versions: Collection[int | str] = (4, 6)) -> None:
        self._versions = versions

    def load(self, ctx: Context, rows: Rows) -> Sequence[Availability]:
        found = ctx.tx.all_among(_SUBNETS, (row.id for row in rows))
        found = [row for row in found if row.ip_version in self._versions]
        return records.convert(rows, Availability, subnets=by_network(ctx, found))

    def view(
        self, caller: Caller, records: Sequence[Availability], only: Collection[str] = ()
    ) -> list[Values]:
        """Paging needs `id`, but Neutron shows none."""
        return super().view(caller, records, only or self.by_name.keys() - {"id"})

    def missing(self, id: str) -> NotFound:
        return NETWORKS.missing(id)


def hosts_with_room(ctx: Context, network_id: str, port_id: str | None) -> list[HostRoom]:
    """Where a new port, or this one, can be bound and have an address."""
    ctx.caller.require(PLUGGERS, "see which hosts have room")
    network = NETWORKS.find(ctx, network_id)
    port = PORTS.find(ctx, port_id) if port_id else None
    if port and port.network_id != network.id:
        raise InvalidInput.because(f"port {port.id} is on another network. Correct port_id")
    needs_address = port is None or room.is_waiting(port)
    home = port and locality.home_of(port, records.subnets_of(ctx.tx, network.id))
    rooms = room.by_segment(ctx.tx, network.id)
    others_waiting = room.waiting(ctx.tx, network.id) - bool(port and needs_address)
    unpromised = min(sum(rooms.values()) - others_waiting, room.PLENTY)

    hosts = [msgspec.convert(row.registration, Host) for row in ctx.tx.all(_OPEN_HOSTS)]
    hosts = [host for host in hosts if ctx.caller.has_host(host.name)]
    offered = locality.offered(ctx, network, [host.name for host in hosts])
    segments = {each.id: each for each in network.segments if home in (None, each.id)}
    found = []
    for host in hosts:
        allowed = (segments[id] for id in offered[host.name] if id in segments)
        reached = [each.id for each in allowed if locality.reaches(ctx, network, host, each)]
        here = min(unpromised, sum(rooms.get(id, 0) for id in (None, *reached)))
        if reached and (here or not needs_address):
            found.append(HostRoom(host.name, here))
    return found


def by_network(ctx: Context, rows: Rows) -> defaultdict[str, list[SubnetAvailability]]:
    """For these rows of `subnets`."""
    by_id = {subnet.id: subnet for subnet in records.as_subnets(ctx.tx, rows)}
    used = {row.subnet_id: row.used for row in ctx.tx.all_among(_USED, by_id)}
    uncounted = {row.id for row in rows if row.free in (None, room.PLENTY)}
    in_pools = Counter(
        id
        for id, address in ctx.tx.all_among(_ADDRESSES, uncounted)
        if ipam.in_pools(by_id[id], int(ip_address(address)))
    )
    found = defaultdict(list)
    for row in rows:
        subnet = by_id[row.id]
        pooled = in_pools[row.id] if row.id in uncounted else ipam.size(subnet) - row.free
        found[row.network_id].append(_of_subnet(subnet, used.get(row.id, 0), pooled))
    return found


def _of_subnet(subnet: Subnet, used: int, used_in_pools: int) -> SubnetAvailability:
    (first, last), size = addressing.usable_span(subnet.cidr), ipam.size(subnet)
    return SubnetAvailability(
        subnet_id=subnet.id,
        subnet_name=subnet.name,
        segment_id=subnet.segment_id,
        cidr=subnet.cidr,
        ip_version=subnet.ip_version,
        total_ips=size or last - first + 1,
        used_ips=used,
        free_ips=size - used_in_pools,
        ip_availability_details=Usage(
            total_ips_in_subnet=last - first + 1,
            total_ips_in_allocation_pool=size,
            used_ips_in_subnet=used,
            used_ips_in_allocation_pool=used_in_pools,
        ),
    )
