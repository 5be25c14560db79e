"""Decides who is asking, and whether its host may ask for it."""

import hmac
from typing import NamedTuple
from urllib.parse import unquote

from sqlalchemy import bindparam, select

from quantum.core import status
from quantum.core.access import AGENT
from quantum.core.context import Context
from quantum.core.metadata import documents
from quantum.core.metadata.settings import MetadataSettings
from quantum.db import records
from quantum.db.tables import agents, bindings, ports, subnets
from quantum.db.tables.routing import routers
from quantum.errors import PortNotFound
from quantum.hints import shown
from quantum.model import Port
from quantum.model.metadata import GuestAnswer, GuestRequest

_MAX_PATH = 2048

_PLACES = (
    select(bindings.c.host, agents.c.runs_services)
    .join_from(bindings, agents, agents.c.host == bindings.c.host)
    .where(bindings.c.port_id == bindparam("port_id"))
)
_CENTRAL = (
    select(bindings.c.role, routers.c.distributed)
    .join_from(bindings, ports)
    .outerjoin(routers, routers.c.id == ports.c.device_id)
    .where(
        bindings.c.host == bindparam("host"),
        bindings.c.central,
        bindings.c.role.in_(["dhcp", "router"]),
        ports.c.network_id == bindparam("network_id"),
    )
)
_SERVED_CENTRALLY = select(subnets.c.id).where(
    subnets.c.network_id == bindparam("network_id"), subnets.c.enable_dhcp, ~subnets.c.distributed
)


class Referral(NamedTuple):
    """The configured service must be asked, with these headers."""

    settings: MetadataSettings
    headers: dict[str, str]


def answer(ctx: Context, host: str, request: GuestRequest) -> GuestAnswer | Referral:
    ctx.caller.require_host(host, AGENT)
    port, settings = _asker(ctx, host, request), ctx.setup.metadata
    if not settings.address:
        return GuestAnswer.saying(404, "The metadata service is off.")
    path = request.path
    steps = unquote(path.partition("?")[0]).split("/")
    if not (_is_plain(path) and path[0] == "/") or " " in path or len(path) > _MAX_PATH:
        return GuestAnswer.saying(400, f"Give a path of at most {_MAX_PATH} ASCII characters.")
    if ".." in steps:
        return GuestAnswer.saying(400, "The path must not hold '..'.")
    if not (settings.url and settings.shared_secret):
        if request.method != "GET":
            return GuestAnswer.saying(405, "Metadata can only be read.")
        return documents.read(ctx, port, request.ip_address, [step for step in steps if step])
    if not (port.vouched and _is_plain(port.device_id) and _is_plain(port.project_id)):
        return GuestAnswer.saying(
            404, "No compute service or admin has set this port's device_id to an instance's id."
        )
    signature = hmac.new(settings.shared_secret.encode(), port.device_id.encode(), "sha256")
    headers = {
        "X-Forwarded-For": request.ip_address,
        "X-Instance-ID": port.device_id,
        "X-Instance-ID-Signature": signature.hexdigest(),
        "X-Tenant-ID": port.project_id,
    }
    return Referral(settings, headers)


def _is_plain(text: str) -> bool:
    """Whether it arrives in a header as it is."""
    return bool(text) and text.isascii() and text.isprintable() and text == text.strip()


def _asker(ctx: Context, host: str, request: GuestRequest) -> Port:
    port = records.ports_by_id(ctx.tx, [status.plain(request.port_id)]).get(request.port_id)
    if (
        port
        and port.admin_state_up
        and not port.device_owner.startswith("network:")
        and port.mac_address == request.mac_address
        and any(fixed.ip_address == request.ip_address for fixed in port.fixed_ips)
        and _serves(ctx, host, port)
    ):
        return port
    raise PortNotFound(
        f"Host {shown(host)} serves no port {shown(request.port_id)} with that MAC and address."
    )


def _serves(ctx: Context, host: str, port: Port) -> bool:
    places = ctx.tx.all(_PLACES, port_id=port.id)
    if any(place.host == host for place in places):
        return True
    services = ctx.tx.all(_CENTRAL, host=host, network_id=port.network_id)
    if not any(place.runs_services for place in places):
        return bool(services)
    # Its own host serves it, but for what is not distributed.
    return any(
        ctx.tx.first(_SERVED_CENTRALLY, network_id=port.network_id)
        if service.role == "dhcp"
        else not service.distributed
        for service in services
    )
