"""VIFs: NICs that Quantum plugs into guests itself, through their hosts' agents."""

import uuid
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, false, insert, or_, select, true

from quantum.core import bindings, crud, journal, orders, status, teardown
from quantum.core.access import COMPUTE, PLUGGERS, SERVER, Who
from quantum.core.allocation import retrieval
from quantum.core.context import Context
from quantum.core.fields import Clause, Field, Shape, Values
from quantum.core.kinds import Boolean, Choice, ListOf, Mac, Text, Time, Uuid
from quantum.core.metadata import seeds
from quantum.core.networks import NETWORKS
from quantum.core.orders import FAILED, PLUGGED, PLUGGING, UNPLUGGING, WIRING
from quantum.core.ports import MAX_ADDRESSES, OWN_DEVICES, PORTS
from quantum.core.resource import Resource
from quantum.core.security.port_fields import GROUP_IDS
from quantum.db import records, tables
from quantum.db.transaction import AnyRow, Rows
from quantum.errors import (
    BindingFailed,
    HostNotFound,
    HostUnavailable,
    InvalidInput,
    PortBindingError,
    PortInUse,
    VifExists,
    VifNotFound,
    VifPlugFailed,
)
from quantum.hints import shown
from quantum.model import FixedIp, Host, Network, Port
from quantum.model.hoststate import Outcome

_MAX_DESCRIPTION = 16384
_FAILED_KEPT_SECONDS = 3600  # Longer than any request waits.
_STATUS = {PLUGGING: "PLUGGING", WIRING: "PLUGGING", PLUGGED: "PLUGGED", UNPLUGGING: "UNPLUGGING"}

_table = tables.vifs
_BY_ID = select(_table).where(_table.c.id.in_(bindparam("ids")))
_ON_HOST = select(_table).where(_table.c.host == bindparam("host"), _table.c.state != FAILED)
_INSERT = insert(_table)
_DELETE = delete(_table).where(_table.c.id == bindparam("id"))
_SWEEP = delete(_table).where(
    _table.c.host == bindparam("host"),
    _table.c.state == FAILED,
    _table.c.queued_at < bindparam("before"),
)


class Plug(Struct, frozen=True, kw_only=True):
    """A VIF, with its port."""

    id: str
    instance: str
    host: str
    hypervisor: str
    state: str
    live: bool
    nic_description: str
    device: str
    error: str
    created_at: str
    port_id: str
    network_id: str
    project_id: str
    port: Port

    @property
    def status_reason(self) -> str:
        if self.state == PLUGGED:
            return ""
        agent = f"Waiting for the agent of host {self.host}."
        return self.error or (self.port.status_reason if self.state == WIRING else agent)


def _by_status(ctx: Context, texts: Sequence[str]) -> Clause:
    return or_(false(), *(_table.c.state == state for state, s in _STATUS.items() if s in texts))


class Vifs(Resource[Plug]):
    name = "vif"
    table = _table
    not_found = VifNotFound
    verbs = ()  # Making and deleting one wait for a host, so they have handlers of their own.
    readers = writers = PLUGGERS
    fields = (
        Field("id", Uuid(), create=Who.ANYONE),
        Field("instance", Text(empty=False), required=True, create=Who.ANYONE),
        Field("host", Text(empty=False), required=True, create=Who.ANYONE),
        Field("hypervisor", Text(empty=False), create=Who.ANYONE),
        Field("network_id", Uuid(), create=Who.ANYONE),
        Field("port_id", Uuid(), create=Who.ANYONE),
        Field("project_id", Text(empty=False), create=Who.ANYONE),
        Field("mac_address", Mac(), get=lambda plug: plug.port.mac_address),
        Field(
            "fixed_ips",
            ListOf(Text(), MAX_ADDRESSES),
            get=lambda plug: plug.port.fixed_ips,
            shows=[FixedIp],
        ),
        Field(
            "security_groups", GROUP_IDS, create=Who.ANYONE, get=lambda p: p.port.security_groups
        ),
        Field("device", Text()),
        Field("nic_description", Text(_MAX_DESCRIPTION)),
        Field("live", Boolean()),
        Field(
            "status", Choice({*_STATUS.values()}), get=lambda p: _STATUS[p.state], where=_by_status
        ),
        Field("status_reason", Text(status.MAX_REASON)),
        Field("created_at", Time()),
        *seeds.FIELDS,
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Plug]:
        ports = records.ports_by_id(ctx.tx, (row.port_id for row in rows))
        return records.convert(rows, Plug, port={row.id: ports[row.port_id] for row in rows})

    def seen_by(self, role: str) -> Clause:
        own = _table.c.host.in_(bindparam("hosts", expanding=True)) if role == COMPUTE else true()
        return own & (_table.c.state != FAILED)


class _Choice(Shape[None]):
    name = "choose_network"
    fields = tuple(field for field in Vifs.fields if field.name in ("host", "project_id"))


VIFS, CHOICE = Vifs(), _Choice()


def choose_network(ctx: Context, body: Any) -> Network:
    """The network that a plug would get, for a compute service that makes its own ports."""
    ctx.caller.require(PLUGGERS, "choose a guest's network")
    values = CHOICE.check_new(ctx.caller, body)
    ctx.caller.require_host(values["host"], COMPUTE)
    return _chosen(ctx, values, _host(ctx, values["host"]))


def rows_of(ctx: Context, ids: Sequence[str]) -> dict[str, AnyRow]:
    """Failed ones too, whoever asks."""
    return {row.id: row for row in ctx.tx.all_among(_BY_ID, ids)}


def plug(ctx: Context, bodies: Sequence[Any]) -> tuple[list[str], list[str]]:
    """Make and bind each VIF's port, and order the plug. One that exists is left to go on.

    Gives their ids, and those among them that were not plugged already.
    """
    ctx.caller.require(PLUGGERS, "plug NICs")
    items = [{"id": str(uuid.uuid4()), **VIFS.check_new(ctx.caller, body)} for body in bodies]
    ids = [values["id"] for values in items]
    ListOf(Uuid(), crud.MAX_BULK).check("id", ids)
    for values in items:
        ctx.caller.require_host(values["host"], COMPUTE)
    unnamed = (values for values in items if not values.keys() & {"network_id", "port_id"})
    retrieval.lock_if_new(ctx, {v.get("project_id", ctx.caller.project_id) for v in unnamed})
    _lock(ctx, ids, items)
    known = rows_of(ctx, ids)
    for position, values in enumerate(items):
        row, seed = known.get(values["id"]), seeds.take(ctx, values)
        if row and row.state != FAILED:
            _check_repeat(ctx, row, values)
            if not seeds.are_given(ctx, row, seed):
                raise VifExists(f"VIF {row.id} exists, with other ssh_keys or user_data.")
        else:
            ctx.tx.run(_DELETE, id=values["id"])
            _create(ctx, values, position)
            if seed:
                seeds.give(ctx, rows_of(ctx, [values["id"]])[values["id"]], seed)
    return ids, [id for id in ids if id not in known or known[id].state != PLUGGED]


def unplug(ctx: Context, ids: Sequence[str], *, undoing: bool) -> None:
    """Order each NIC's removal. Its port stays until the agent confirms that.

    `undoing` takes back a plug that failed, with the keys and user data that it brought.
    Otherwise a removal that is under way gets a new order, which the agent tries at once.
    """
    _lock(ctx, ids, [])
    for row in rows_of(ctx, ids).values():
        if row.state == FAILED or (row.state == UNPLUGGING and undoing):
            continue
        if undoing:
            seeds.withdraw(ctx, row)
        port = records.port(ctx.tx, row.port_id)
        try:
            bindings.agent_of(ctx, row.host)
        except BindingFailed:  # Its host was evicted, or has never been.
            _remove(ctx, row)
            continue
        bound = bindings.of_port(ctx, port.id)
        if not undoing and (others := sorted(bound.keys() - {row.host})):
            raise PortInUse(
                f"Port {port.id} is also bound on {others[0]}, so its guest may be on either "
                "host. Finish the move, and delete the binding that is not in use."
            )
        binding = bound.get(row.host)
        vif = (
            replace(bindings.vif(ctx, port, binding), driver=row.vif["driver"])
            if binding
            else row.vif
        )
        orders.change(ctx, row, **orders.fresh(ctx, UNPLUGGING), vif=vif, error="")


def take_outcomes(ctx: Context, host: str, outcomes: Sequence[Outcome]) -> None:
    by_order = {status.plain(outcome.order_id): outcome for outcome in outcomes}
    for row in orders.by_order(ctx, host, by_order):
        outcome = by_order[row.order_id]
        error = outcome.error and (status.plain(outcome.error) or "The agent gave no reason.")
        if row.state == UNPLUGGING:
            if not error:
                _remove(ctx, row)
            elif error != row.error:
                orders.change(ctx, row, error=error)
        elif error and outcome.uncertain:
            seeds.withdraw(ctx, row)
            orders.change(ctx, row, **orders.fresh(ctx, UNPLUGGING), error=error)
        elif error:
            ctx.tx.run(_SWEEP, host=host, before=ctx.tx.seconds - _FAILED_KEPT_SECONDS)
            _remove(ctx, row, failure=error)
        else:
            orders.change(
                ctx,
                row,
                state=WIRING,
                live=outcome.live,
                nic_description=outcome.description[:_MAX_DESCRIPTION].replace("\0", ""),
                device=status.plain(outcome.device) or row.device,
            )
            orders.advance(ctx, records.port(ctx.tx, row.port_id))


def abandon(ctx: Context, host: str) -> None:
    """An evicted host will carry out no order, so end each VIF that is waiting for it."""
    for row in ctx.tx.all(_ON_HOST, host=host):
        if row.state != PLUGGED:
            _remove(ctx, row, None if row.state == UNPLUGGING else f"Host {host} was evicted.")


def _lock(ctx: Context, ids: Sequence[str], items: Sequence[Values]) -> None:
    ctx.tx.lock(*(f"vif:{id}" for id in ids))
    rows = rows_of(ctx, ids).values()
    ports = records.ports_by_id(ctx.tx, (v["port_id"] for v in items if "port_id" in v)).values()
    ctx.lock_hosts(*(values["host"] for values in items), *(row.host for row in rows))
    ctx.lock_networks(
        *(values["network_id"] for values in items if "network_id" in values),
        *(row.network_id for row in rows),
        *(port.network_id for port in ports),
    )


def _create(ctx: Context, values: Values, position: int) -> None:
    host = _host(ctx, values["host"])
    hypervisor = values.get("hypervisor", host.hypervisor)
    if hypervisor not in (host.hypervisor, *host.other_drivers):
        raise InvalidInput.because(
            f"the hypervisor of host {host.name} is '{host.hypervisor}', not {shown(hypervisor)}. "
            "Correct hypervisor or host, or leave hypervisor out"
        )
    port, restore = (
        _take_port(ctx, values) if "port_id" in values else _make_port(ctx, values, host)
    )
    if port.vif_type == bindings.FAILED:
        raise PortBindingError(f"The port cannot be bound. {port.status_reason}")
    if not (port.admin_state_up and records.network(ctx.tx, port.network_id).admin_state_up):
        raise VifPlugFailed(
            "The port, or its network, has admin_state_up false, so no host would wire it. "
            "Set that to true."
        )
    vif = bindings.vif(ctx, port, bindings.of_port(ctx, port.id)[host.name])
    if hypervisor != host.hypervisor:
        vif = replace(vif, driver=hypervisor)
    ctx.tx.run(
        _INSERT,
        **{key: values[key] for key in ("id", "instance", "host")},
        port_id=port.id,
        network_id=port.network_id,
        project_id=port.project_id,
        live=False,
        nic_description="",
        device=vif.device,
        error="",
        **orders.fresh(ctx, PLUGGING),
        hypervisor=hypervisor,
        position=position,
        vif=vif,
        restore=restore,
        created_at=ctx.tx.now,
    )
    journal.tell_host(ctx, host.name, port.network_id, port.id)


def _host(ctx: Context, name: str) -> Host:
    try:
        agent = bindings.agent_of(ctx, name)
    except BindingFailed as error:
        raise HostNotFound(str(error)) from None
    if agent.heard_at <= ctx.alive_since:
        raise HostUnavailable(f"The agent of host {name} is dead. Start it, and try again.")
    return msgspec.convert(agent.registration, Host)


def _make_port(ctx: Context, values: Values, host: Host) -> tuple[Port, Values]:
    """A new port. It has nothing to put back, which marks it to be deleted with the NIC."""
    named = values.get("network_id")
    network = NETWORKS.find(ctx, named) if named else _chosen(ctx, values, host)
    # A chosen network may be a shared one of another project's.
    usual_owner = network.project_id if named else ctx.caller.project_id
    body = {
        "network_id": network.id,
        "project_id": values.get("project_id", usual_owner),
        "binding:host_id": host.name,
        "device_id": values["instance"],
        "device_owner": OWN_DEVICES,
    }
    if "security_groups" in values:
        body["security_groups"] = values["security_groups"]
    return crud.create(ctx, PORTS, [body])[0], {}


def _chosen(ctx: Context, values: Values, host: Host) -> Network:
    return retrieval.choose(ctx, values.get("project_id", ctx.caller.project_id), host)


def _take_port(ctx: Context, values: Values) -> tuple[Port, Values]:
    """A port that exists, bound for this NIC, and the fields to put back when the NIC goes."""
    port, instance = PORTS.find(ctx, values["port_id"]), values["instance"]
    for key in ("network_id", "project_id"):
        if values.get(key, getattr(port, key)) != getattr(port, key):
            raise InvalidInput.because(f"{key} is not that of port {port.id}. Leave it out")
    if _differ_in_groups(port, values):
        raise InvalidInput.because(
            f"set security_groups on port {port.id}, and leave them out here"
        )
    if row := orders.of_port(ctx, port.id):
        raise PortInUse(f"Port {port.id} is a NIC of {row.instance} already, by VIF {row.id}.")
    other_hosts = {port.host, *bindings.of_port(ctx, port.id)} - {"", values["host"]}
    if other_hosts or port.device_id not in ("", instance):
        raise PortInUse(
            f"Port {port.id} is another host's or another instance's. "
            "Clear its binding:host_id and device_id, or use another port."
        )
    restore = {key: getattr(port, key) for key in ("host", "device_id", "device_owner", "vouched")}
    taken = {"device_id": instance, "device_owner": port.device_owner or OWN_DEVICES}
    return crud.update(ctx, PORTS, port.id, {"binding:host_id": values["host"], **taken}), restore


def _differ_in_groups(port: Port, values: Values) -> bool:
    return set(values.get("security_groups", port.security_groups)) != set(port.security_groups)


def _check_repeat(ctx: Context, row: AnyRow, values: Values) -> None:
    if _differ_in_groups(records.port(ctx.tx, row.port_id), values):
        raise VifExists(f"VIF {row.id} exists, with other security_groups. Choose another id.")
    stored = (key for key in values if key != "security_groups")
    if different := [key for key in stored if getattr(row, key) != values[key]]:
        raise VifExists(f"VIF {row.id} exists, with another {different[0]}. Choose another id.")
    if row.state == UNPLUGGING:
        raise VifExists(f"VIF {row.id} is being unplugged. Try again when it has gone.")


def _remove(ctx: Context, row: AnyRow, failure: str | None = None) -> None:
    """The NIC is not in the guest: delete its port, or give back one that was there before."""
    ctx = ctx.acting_as(SERVER)
    if failure:
        seeds.withdraw(ctx, row)
        orders.change(ctx, row, **orders.fresh(ctx, FAILED), port_id=None, error=failure)
    else:
        seeds.hand_on(ctx, row)
        ctx.tx.run(_DELETE, id=row.id)
        journal.tell_host(ctx, row.host, row.network_id, row.port_id)
    port = records.port(ctx.tx, row.port_id)
    if row.restore:
        before = replace(port, **row.restore | {"host": row.restore["host"] and port.host})
        bindings.store(ctx, port, before)
    else:
        teardown.remove_port(ctx, port)
