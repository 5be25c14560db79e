"""Which of Nova's events follow from a change. Nothing here does I/O."""

import re

import msgspec
from msgspec import Struct

from quantum.model import Change, Event, Port, TargetReady

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OWN = "compute:quantum"  # The owner of the ports that Quantum plugs itself.
_CACHED = ("fixed_ips", "mac_address", "admin_state_up", "host", "vif_type", "vif_details")
"""What Nova keeps a copy of."""


class Notice(Struct, frozen=True):
    name: str
    server_uuid: str
    tag: str
    status: str = "completed"


def of_event(event: Event) -> list[Notice]:
    if isinstance(event, TargetReady):
        # Nova waits for this before it moves a guest, so the target has no device yet.
        return _about(event.port, "network-vif-plugged")
    return _of_change(event) if isinstance(event, Change) else []


def _of_change(change: Change) -> list[Notice]:
    if (port := change.port) is None:
        return [each for port in change.associated for each in _about(port, "network-changed")]
    if change.action == "deleted":
        return _about(port, "network-vif-deleted")
    if change.action == "created":
        return of_port(None, port)
    return of_port(msgspec.convert(msgspec.to_builtins(port) | change.earlier, Port), port)


def of_port(old: Port | None, new: Port) -> list[Notice]:
    if old is None or _instance(old) != _instance(new):
        return _about(new, "network-vif-plugged") if new.status == "ACTIVE" else []
    names = []
    if any(getattr(old, field) != getattr(new, field) for field in _CACHED):
        names.append("network-changed")
    if old.status == "ACTIVE" != new.status:
        names.append("network-vif-unplugged")
    if old.status != "ACTIVE" == new.status:
        names.append("network-vif-plugged")
    return _about(new, *names)


def _instance(port: Port) -> str:
    """A member can write any `device_id`, and must not have events sent about another's guest."""
    is_novas = port.device_owner.startswith("compute:") and port.device_owner != _OWN
    return port.device_id if is_novas and port.vouched and _UUID.fullmatch(port.device_id) else ""


def _about(port: Port, *names: str) -> list[Notice]:
    return [Notice(name, port.device_id, port.id) for name in names] if _instance(port) else []
