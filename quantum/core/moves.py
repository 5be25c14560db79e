"""Neutron's port bindings API: wire the target host, activate it, then drop the source."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from quantum.core import bindings, locality, status
from quantum.core.access import COMPUTE, PLUGGERS, Who
from quantum.core.context import Context
from quantum.core.fields import Field, Shape
from quantum.core.kinds import Boolean, Choice, Dictionary, Nullable, Text
from quantum.core.ports import PORTS
from quantum.errors import (
    BindingFailed,
    HTTPBadRequest,
    PortBindingAlreadyActive,
    PortBindingAlreadyExists,
    PortBindingError,
    PortBindingNotFound,
)
from quantum.hints import shown
from quantum.model import Port, Vif


class PortBinding(Struct, frozen=True, kw_only=True):
    host: str
    status: str
    vif_type: str
    vif_details: dict[str, Any]
    vnic_type: str
    profile: dict[str, Any]
    host_ready: bool
    wired: bool
    status_reason: str


class Bindings(Shape[PortBinding]):
    name = "binding"
    fields = (
        Field("host", Text(empty=False), required=True, create=Who.ANYONE, update=Who.ANYONE),
        Field("status", Choice(("ACTIVE", "INACTIVE"))),
        Field("vif_type", Text()),
        Field("vif_details", Dictionary()),
        Field("vnic_type", Choice(("normal",)), create=Who.ANYONE, update=Who.ANYONE),
        Field("profile", Nullable(Dictionary(), {}), create=Who.ANYONE, update=Who.ANYONE),
        Field("host_ready", Boolean()),
        Field("wired", Boolean()),
        Field("status_reason", Text(status.MAX_REASON)),
    )


BINDINGS = Bindings()


def index(ctx: Context, port_id: str) -> list[PortBinding]:
    """A compute service sees those on its own hosts."""
    found = _bindings(ctx, _port(ctx, port_id))
    return [found[host] for host in sorted(found) if ctx.caller.has_host(host)]


def show(ctx: Context, port_id: str, host: str) -> PortBinding:
    ctx.caller.require_host(host, COMPUTE)
    return _on(ctx, _port(ctx, port_id), host)


def vif(ctx: Context, port_id: str, host: str | None) -> Vif:
    """By the binding on `host`, or by the active one, or unbound."""
    port = _port(ctx, port_id)
    host = host or port.host
    if host and show(ctx, port.id, host).vif_type == bindings.FAILED:
        raise PortBindingError(f"Port {port.id} has no VIF. {port.status_reason}")
    return bindings.vif(ctx, port, bindings.of_port(ctx, port.id).get(host))


def create(ctx: Context, port_id: str, body: Any) -> PortBinding:
    """It is active only if the port names no host yet."""
    ctx.caller.require(PLUGGERS, "bind ports")
    values = BINDINGS.check_new(ctx.caller, body)
    host = values["host"]
    port = _take(ctx, port_id, host)
    if host in _bindings(ctx, port):
        raise PortBindingAlreadyExists(
            f"Binding for port {port.id} on host {host} already exists. Use it, or delete it."
        )
    return _bind(ctx, port, host, values.get("profile", {}), active=not port.host)


def update(ctx: Context, port_id: str, host: str, body: Any) -> PortBinding:
    port = _take(ctx, port_id, host)
    values, old = BINDINGS.check_changes(body), _on(ctx, port, host)
    if values.get("host", host) != host:
        raise HTTPBadRequest("A binding's host cannot change. Create another binding.")
    return _bind(ctx, port, host, values.get("profile", old.profile), active=host == port.host)


def activate(ctx: Context, port_id: str, host: str) -> PortBinding:
    """The binding that was active becomes inactive, and stays wired until it is deleted."""
    port = _take(ctx, port_id, host)
    if host == port.host:
        raise PortBindingAlreadyActive(
            f"Binding for port {port.id} on host {host} is already active."
        )
    ctx.caller.require_host(port.host or host, COMPUTE)
    return _bind(ctx, port, host, _on(ctx, port, host).profile, active=True)


def delete(ctx: Context, port_id: str, host: str) -> None:
    port = _take(ctx, port_id, host)
    _on(ctx, port, host)
    if host == port.host:
        bindings.store(ctx, port, replace(port, host=""))
    else:
        bindings.leave(ctx, port, bindings.of_port(ctx, port.id)[host])


def _port(ctx: Context, port_id: str) -> Port:
    ctx.caller.require(PLUGGERS, "see where a port is bound")
    return PORTS.find(ctx, port_id)


def _take(ctx: Context, port_id: str, host: str) -> Port:
    ctx.caller.require_host(host, COMPUTE)
    PORTS.lock(ctx, port_id, [{"host": host}])
    port = PORTS.find(ctx, port_id)
    PORTS.authorize(ctx, port)
    return port


def _bind(
    ctx: Context, port: Port, host: str, profile: dict[str, Any], active: bool
) -> PortBinding:
    try:
        if active:
            moved = replace(port, host=host, profile=profile)
            port = bindings.store(ctx, port, moved, keep_last=True)
            if port.vif_type == bindings.FAILED:
                raise BindingFailed(port.status_reason)
        else:
            bindings.store_inactive(ctx, port, host, profile)
    except locality.Misplaced as error:
        raise error.refusal from None
    except BindingFailed as error:
        raise PortBindingError(f"Port {port.id} cannot be bound there. {error}") from None
    return _on(ctx, port, host)


def _on(ctx: Context, port: Port, host: str) -> PortBinding:
    if found := _bindings(ctx, port).get(host):
        return found
    raise PortBindingNotFound(
        f"Binding for port {port.id} for host {shown(host)} could not be found. "
        "List the port's bindings to see its hosts."
    )


def _bindings(ctx: Context, port: Port) -> Mapping[str, PortBinding]:
    """An active binding that failed has no row: the port alone tells of it."""
    rows = [row for row in bindings.of_port(ctx, port.id).values() if not row.active]
    ports = [(port, "ACTIVE")] if port.host else []
    for row, standing in zip(rows, status.standings(ctx, rows), strict=True):
        decision = bindings.decision(row)
        plugging = {"vif_type": decision.vif_type, "vif_details": bindings.vif_details(decision)}
        there = replace(port, host=row.host, profile=row.profile, **plugging, **standing._asdict())
        ports.append((there, "INACTIVE"))
    return {
        there.host: PortBinding(
            host=there.host,
            status=role,
            vif_type=there.vif_type,
            vif_details=there.vif_details,
            vnic_type=there.vnic_type,
            profile=there.profile,
            host_ready=there.host_ready,
            wired=there.status == "ACTIVE",
            status_reason=there.status_reason,
        )
        for there, role in ports
    }
