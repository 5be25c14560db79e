"""v1's routes. Each is one transaction of the core's own verbs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v1 import faults, formats, views
from quantum.api.v1.views import View
from quantum.core import attachments, crud
from quantum.core.access import READERS, WRITERS
from quantum.core.attachments import Socket
from quantum.core.context import Context
from quantum.core.listing import Query
from quantum.core.networks import NETWORKS
from quantum.core.ports import PORTS
from quantum.errors import ApiError, HTTPBadRequest, PolicyNotAuthorized
from quantum.hints import shown
from quantum.model import Network

_CREATED = {"v1.0": 200, "v1.1": 202}
_SUFFIX = "{.format:json|xml}"


@dataclass(frozen=True)
class Call:
    ctx: Context
    version: str
    path: Mapping[str, str]
    query: Mapping[str, list[str]]
    body: Any

    @property
    def tenant(self) -> str:
        return self.path["tenant"]

    def network(self) -> Network:
        """v1 knows nothing of sharing: a tenant has its own networks, and no others."""
        found = crud.show(self.ctx, NETWORKS, self.path["network"])
        if found.project_id != self.tenant:
            raise NETWORKS.missing(found.id)
        return found

    def socket(self) -> Socket:
        return attachments.find(self.ctx, self.network(), self.path["port"])

    def field(self, root: str, name: str, default: str | None = None) -> Any:
        """The one field that a body has. Clients also repeat the ids that are in the path."""
        if self.body is None:
            raise formats.Unreadable(f"The body is missing. Send the {root}, with its {name}.")
        if not (isinstance(self.body, dict) and isinstance(self.body.get(root), dict)):
            raise HTTPBadRequest(f"Unable to find '{root}' in the body. Put {name} inside it.")
        fields = self.body[root]
        known = {"id": self.path.get(root), "network_id": self.path.get("network")}
        others = [(key, value) for key, value in self.body.items() if key != root]
        others += [(key, value) for key, value in fields.items() if key != name]
        for key, value in others:
            if value is None or known.get(key) != value:
                raise HTTPBadRequest(f"{shown(key)} cannot be set here. Give only {name}.")
        if name not in fields and default is None:
            raise HTTPBadRequest(f"The {root} has no {name}. Give one.")
        return fields.get(name, default)


Action = Callable[[Call], View | None]


def endpoints() -> Iterator[Endpoint]:
    network = "/networks/{network}"
    port = f"{network}/ports/{{port}}"
    # A path that ends in /detail comes before the one that would take that word for an id.
    actions: list[tuple[str, str, Action]] = [
        ("GET", "/networks", _list_networks),
        ("POST", "/networks", _create_network),
        ("GET", "/networks/detail", partial(_list_networks, detail=True)),
        ("GET", network, _show_network),
        ("PUT", network, _update_network),
        ("DELETE", network, lambda call: attachments.delete_network(call.ctx, call.network())),
        ("GET", f"{network}/detail", partial(_show_network, detail=True)),
        ("GET", f"{network}/ports", _list_ports),
        ("POST", f"{network}/ports", _create_port),
        ("GET", f"{network}/ports/detail", partial(_list_ports, detail=True)),
        ("GET", port, _show_port),
        ("PUT", port, _update_port),
        ("DELETE", port, lambda call: attachments.delete_port(call.ctx, call.socket())),
        ("GET", f"{port}/detail", partial(_show_port, detail=True)),
        ("GET", f"{port}/attachment", _show_attachment),
        ("PUT", f"{port}/attachment", _plug),
        ("DELETE", f"{port}/attachment", lambda call: attachments.unplug(call.ctx, call.socket())),
    ]
    actions = [(method, "/tenants/{tenant}" + path, action) for method, path, action in actions]
    actions.append(("GET", "/extensions", lambda call: {"extensions": []}))
    for version in _CREATED:
        for method, path, action in actions:
            handler = partial(_answer, version, method, action)
            yield Endpoint(method, f"/{version}{path}{_SUFFIX}", handler)


def _answer(version: str, method: str, action: Action, exchange: Exchange) -> Reply:
    media = formats.chosen(exchange)

    def work(raw: bytes, ctx: Context) -> View | None:
        if tenant := exchange.path.get("tenant"):
            _authorize(ctx, tenant, method)
        body = formats.decode(raw, media)
        call = Call(ctx, version, exchange.path, exchange.query, body)
        if method != "GET" and "network" in exchange.path:
            ctx.lock_networks(exchange.path["network"])
        return action(call)

    try:
        raw = exchange.body if method in ("POST", "PUT") else b""
        body = (exchange.read if method == "GET" else exchange.write)(partial(work, raw))
        status = _CREATED[version] if method == "POST" else 200
    except ApiError as error:
        if error.__cause__ and error.status >= 500:  # The app logs the cause.
            raise
        status, body = faults.tell(error, version)
    return Reply(204) if body is None else Reply(status, formats.encode(body, media, version))


def _authorize(ctx: Context, tenant: str, method: str) -> None:
    if method == "GET":
        ctx.caller.require(READERS, "read through v1")
    else:
        ctx.caller.require(WRITERS, "make changes through v1")
    if not ctx.caller.owns(tenant):
        raise PolicyNotAuthorized(
            f"This token is not for the tenant {shown(tenant)}. Name {ctx.caller.project_id}."
        )


def _list_networks(call: Call, detail: bool = False) -> View:
    own = crud.index(call.ctx, NETWORKS, Query(filters={"project_id": [call.tenant]}))
    found = views.matching_networks(own, call.query, partial(attachments.sockets, call.ctx))
    return {"networks": [views.network(n, call.version) if detail else {"id": n.id} for n in found]}


def _create_network(call: Call) -> View:
    # A v1 client never learns a port's MAC, so port security would drop all that its guests send.
    fields = {"project_id": call.tenant, "port_security_enabled": False}
    (made,) = crud.create(call.ctx, NETWORKS, [{"name": call.field("network", "name"), **fields}])
    return {"network": {"id": made.id}}


def _show_network(call: Call, detail: bool = False) -> View:
    network = call.network()
    view = views.network(network, call.version)
    if detail:
        sockets = attachments.sockets(call.ctx, [network])
        view["ports"] = [views.port(each, call.version, with_attachment=True) for each in sockets]
    return {"network": view}


def _update_network(call: Call) -> None:
    crud.update(call.ctx, NETWORKS, call.network().id, {"name": call.field("network", "name")})


def _list_ports(call: Call, detail: bool = False) -> View:
    found = views.matching_ports(attachments.sockets(call.ctx, [call.network()]), call.query)
    return {"ports": [views.port(s, call.version) if detail else {"id": s.port.id} for s in found]}


def _create_port(call: Call) -> View:
    fields = {"network_id": call.network().id, "project_id": call.tenant}
    is_up = call.body is not None and _is_up(call)
    (made,) = crud.create(call.ctx, PORTS, [{"admin_state_up": is_up, **fields}])
    return {"port": {"id": made.id}}


def _show_port(call: Call, detail: bool = False) -> View:
    return {"port": views.port(call.socket(), call.version, with_attachment=detail)}


def _update_port(call: Call) -> None:
    crud.update(call.ctx, PORTS, call.socket().port.id, {"admin_state_up": _is_up(call)})


def _is_up(call: Call) -> bool:
    state = call.field("port", "state", default="DOWN")
    if state not in ("ACTIVE", "DOWN"):
        raise faults.RequestedStateInvalid(f"{shown(state)} is no state. Give ACTIVE or DOWN.")
    return bool(state == "ACTIVE")


def _show_attachment(call: Call) -> View:
    return {"attachment": views.attachment(call.socket())}


def _plug(call: Call) -> None:
    attachments.plug(call.ctx, call.socket(), call.field("attachment", "id"))
