"""Follows what happens to guests, hosts and networks, as far as it concerns routers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import bindparam, select

from quantum.core import backlog
from quantum.core.context import Context
from quantum.core.facts import Edit, Fact, HostChanged, Move, Unhosted
from quantum.core.network_hosts import CHOOSING
from quantum.core.routing import claims, guards, homes, placement, translations, wiring
from quantum.db.tables import agents, bindings, subnets
from quantum.db.tables.routing import router_hosts, router_interfaces, routers
from quantum.db.transaction import Rows
from quantum.model import Network, Port, Subnet

_ATTACHED = (
    select(routers.c.id, routers.c.distributed, subnets.c.network_id)
    .select_from(subnets.join(router_interfaces).join(routers))
    .where(subnets.c.network_id.in_(bindparam("ids")))
    .distinct()
)
_WITH_GUESTS_ON = (
    placement.ROUTED_GUESTS.join(routers)
    .with_only_columns(routers.c.id)
    .where(bindings.c.host == bindparam("host"), routers.c.distributed)
    .distinct()
)
_NETWORK_HOSTS = select(agents.c.host).where(
    agents.c.host.in_(bindparam("ids")), agents.c.network_host
)
_WAITING = select(routers.c.id).where(routers.c.waiting)
_STARVED = (
    select(router_hosts)
    .where(router_hosts.c.starved_on.in_(bindparam("ids")))
    .order_by(router_hosts.c.host)
)


@dataclass
class _News:
    """A batch of facts, sorted. For a new port that is not bound, there is none."""

    hosts: set[str] = field(default_factory=set)
    altered: set[str] = field(default_factory=set)
    """Those of `hosts` that have done more than be lost or come back."""
    unhosted: set[str] = field(default_factory=set)
    own_ports: dict[str, Port] = field(default_factory=dict)
    reshaped: dict[str, list[Subnet]] = field(default_factory=dict)
    """Networks that have gained or lost subnets, with those gained."""
    roomier: set[str] = field(default_factory=set)
    """Networks where an address may have come free."""
    visited: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By network, the hosts where a guest has come or gone."""
    moved: dict[str, str] = field(default_factory=dict)
    """Guests' ports whose host has changed, and their networks."""
    shrunk: dict[str, str] = field(default_factory=dict)
    """The same for those that have lost an address, or been deleted."""

    def port_edited(self, old: Port, new: Port | None) -> None:
        lost = new is None or not set(old.fixed_ips) <= set(new.fixed_ips)
        if lost:
            self.roomier.add(old.network_id)
            self.shrunk[old.id] = old.network_id
        if old.device_owner in claims.OWNERS and (new is None or _guarded(old) != _guarded(new)):
            self.own_ports.setdefault(old.id, old)
        if new and new.host != old.host:
            self.moved[old.id] = old.network_id

    def subnet_edited(self, old: Subnet | None, new: Subnet | None) -> None:
        if old and new:
            if old.allocation_pools != new.allocation_pools:
                self.roomier.add(new.network_id)
        elif subnet := old or new:
            self.reshaped.setdefault(subnet.network_id, []).extend([new] if new else [])


def follow(ctx: Context, facts: Sequence[Fact]) -> None:
    news = _News()
    for fact in facts:
        match fact:
            case Move(role="guest"):
                news.visited[fact.port.network_id].add(fact.host)
                news.moved[fact.port.id] = fact.port.network_id
            case Edit(old=Port() as old, new=Port() | None as new):
                news.port_edited(old, new)
            case Edit(old=Subnet() | None as before, new=Subnet() | None as after):
                news.subnet_edited(before, after)
                if before and after and before.gateway_ip != after.gateway_ip:
                    guards.gateway_ip_changed(ctx, after)
            case Edit(old=Network() as was, new=Network() | None as now):
                guards.network_changed(ctx, was, now)
                if now and len(now.segments) > len(was.segments):
                    guards.segments_changed(ctx, now.id)
            case HostChanged():
                news.hosts.add(fact.host)
                news.altered.update([] if fact.only_life else [fact.host])
            case Unhosted(kind="router"):
                news.unhosted.add(fact.id)
    for port in news.own_ports.values():
        guards.port_changed(ctx, port, news.reshaped)
    attached = ctx.tx.all_among(_ATTACHED, {*news.moved.values(), *news.shrunk.values()})
    routed = {row.network_id for row in attached}
    # Routers' locks come last, so all that takes networks' locks goes first.
    if news.hosts or news.unhosted:
        _follow_hosts(ctx, news)
    _follow_guests(ctx, [row for row in attached if row.distributed], news.visited)
    for network_id, added in news.reshaped.items():
        guards.subnets_changed(ctx, network_id, added)
    _feed(ctx, news.roomier)
    guards.guests_changed(ctx, [id for id, network in news.shrunk.items() if network in routed])
    translations.review_ports(ctx, [id for id, network in news.moved.items() if network in routed])


def _guarded(port: Port) -> tuple[object, ...]:
    return claims.as_it_is(port), port.mac_address, port.host


def _follow_guests(ctx: Context, attached: Rows, visited: Mapping[str, Collection[str]]) -> None:
    """Only the guest's own network is locked, so only its guests are sure to be staying."""
    stale = defaultdict(set)
    for row in attached:
        hosts = visited.get(row.network_id, ())
        found = homes.of_router(ctx, row.id, hosts)
        for host in hosts:
            if host in found and found[host].central:
                continue
            if (host in found) != placement.has_guest_on(ctx, row.id, host, [row.network_id]):
                stale[row.id].add(host)
    if stale:
        ctx.lock_hosts(*(host for hosts in stale.values() for host in hosts))
        for id, wired in wiring.take(ctx, stale, choosing=False).items():
            placement.on_hosts(ctx, wired, stale[id])


def _follow_hosts(ctx: Context, news: _News) -> None:
    hosts, concerned = news.hosts, defaultdict(set)
    choosing, urgent = set(), set()
    if ctx.tx.all_among(_NETWORK_HOSTS, hosts):
        ctx.tx.lock(CHOOSING)
        choosing = {row.id for row in ctx.tx.all(_WAITING)}
    for host in hosts:
        found = homes.on_host(ctx, host)
        choosing.update(id for id, home in found.items() if home.central)
        for id in {*found, *(row.id for row in ctx.tx.all(_WITH_GUESTS_ON, host=host))}:
            concerned[id].add(host)
            if host in news.altered or not (id in found and found[id].central):
                urgent.add(id)
    # The others need only a choice, which reaches each of their network hosts whenever it is made.
    soon = backlog.first_few(ctx, "router", choosing - urgent)
    if ids := sorted({*urgent, *soon, *news.unhosted}):
        choosing = (choosing | news.unhosted).intersection(ids)
        for id, wired in wiring.take(ctx, ids, choosing=bool(choosing)).items():
            placement.on_hosts(ctx, wired, concerned[id], choose=id in choosing)
            if id not in choosing:  # A distant guest's host may have begun to run services.
                distant = translations.of_router(ctx, id, ["", *homes.central(ctx, id)])
                translations.review(ctx, wired, distant)


def _feed(ctx: Context, network_ids: Collection[str]) -> None:
    """Try again for the hosts that these networks had no address for, until one finds none."""
    hopeless = set()
    for row in ctx.tx.all_among(_STARVED, network_ids):
        want = (row.starved_on, row.gateway_segment, row.gateway_id is None)
        if want not in hopeless:
            ctx.lock_hosts(row.host)
            for wired in wiring.take(ctx, [row.router_id], choosing=False).values():
                placement.on_hosts(ctx, wired, [row.host])
            after = homes.of_router(ctx, row.router_id, [row.host]).get(row.host)
            if after and after.starved_on and (after.gateway_id is None) == want[-1]:
                hopeless.add(want)
