"""Networks and ports as v1 shows and filters them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quantum.core.attachments import Socket
from quantum.errors import HTTPBadRequest
from quantum.hints import nearest, shown
from quantum.model import Network

View = dict[str, Any]


def network(found: Network, version: str) -> View:
    return {"id": found.id, "name": found.name, **_operating(found.admin_state_up, version)}


def port(socket: Socket, version: str, *, with_attachment: bool = False) -> View:
    view = {"id": socket.port.id, "state": _state(socket), **_operating(_works(socket), version)}
    if with_attachment and socket.attachment:
        view["attachment"] = attachment(socket)
    return view


def attachment(socket: Socket) -> View:
    return {"id": socket.attachment} if socket.attachment else {}


def matching_ports(sockets: Sequence[Socket], query: Mapping[str, list[str]]) -> list[Socket]:
    wanted = _wanted(query, [*_OF_PORT, "has-attachment"])

    def value(socket: Socket, name: str) -> object:
        return bool(socket.attachment) if name == "has-attachment" else _OF_PORT[name](socket)

    return [each for each in sockets if all(value(each, name) == text for name, text in wanted)]


def matching_networks(
    networks: Sequence[Network],
    query: Mapping[str, list[str]],
    sockets_on: Callable[[Sequence[Network]], Sequence[Socket]],
) -> list[Network]:
    wanted = _wanted(query, [*_OF_NETWORK, *_OF_ANY_PORT, "has-attachment"])
    sockets = sockets_on(networks) if query.keys() - _OF_NETWORK.keys() else ()
    ids = {each.id for each in networks}
    for name, text in wanted:
        if name in _OF_NETWORK:
            ids &= {each.id for each in networks if _OF_NETWORK[name](each) == text}
        elif name in _OF_ANY_PORT:
            ids &= {each.port.network_id for each in sockets if _OF_ANY_PORT[name](each) == text}
        else:
            attached = {each.port.network_id for each in sockets if each.attachment}
            ids = ids & attached if text else ids - attached
    return [each for each in networks if each.id in ids]


def _wanted(query: Mapping[str, list[str]], valid: Sequence[str]) -> list[tuple[str, object]]:
    if unknown := [name for name in query if name not in valid]:
        raise HTTPBadRequest(f"{shown(unknown[0])} is no filter. {nearest(unknown[0], valid)}")
    return [
        (name, texts[-1].lower() == "true" if name == "has-attachment" else texts[-1])
        for name, texts in query.items()
    ]


def _state(socket: Socket) -> str:
    return "ACTIVE" if socket.port.admin_state_up else "DOWN"


def _works(socket: Socket) -> bool:
    return socket.port.status == "ACTIVE"


def _up(works: bool) -> str:
    return "UP" if works else "DOWN"


def _operating(works: bool, version: str) -> View:
    return {} if version == "v1.0" else {"op-status": _up(works)}


_OF_NETWORK: dict[str, Callable[[Network], str]] = {
    "name": lambda found: found.name,
    "op-status": lambda found: _up(found.admin_state_up),
}
_OF_PORT: dict[str, Callable[[Socket], str | None]] = {
    "state": _state,
    "op-status": lambda socket: _up(_works(socket)),
    "attachment": lambda socket: socket.attachment or None,
}
_OF_ANY_PORT: dict[str, Callable[[Socket], str | None]] = {
    "port": lambda socket: socket.port.id,
    "port-state": _OF_PORT["state"],
    "port-op-status": _OF_PORT["op-status"],
    "attachment": _OF_PORT["attachment"],
}
