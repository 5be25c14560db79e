"""What a plugin may do inside the core's transaction."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import CursorResult, Executable

from quantum.core import crud, segments
from quantum.core.access import SERVER
from quantum.core.allocation import retrieval, topology
from quantum.core.context import Context
from quantum.core.listing import Query
from quantum.core.networks import NETWORKS
from quantum.core.owned import OwnedResource
from quantum.core.resource import Resource
from quantum.core.routing import interfaces
from quantum.core.service import RESOURCES
from quantum.db import records
from quantum.model import Network

_OWNED = {each.name: each for each in RESOURCES if isinstance(each, OwnedResource)}


class Handle:
    """Fulfils `quantum.plugin.Transaction`."""

    def __init__(self, ctx: Context, plugin: str) -> None:
        self._ctx = ctx.acting_as(SERVER)
        self._tx = ctx.tx
        self._plugin = plugin

    def lowest_free_id(
        self, network_type: str, physical_network: str | None, low: int, high: int
    ) -> int | None:
        return segments.lowest_free_id(self._tx, network_type, physical_network, low, high)

    def networks(self, project_id: str) -> Sequence[Network]:
        return retrieval.of_project(self._ctx, project_id, shared=True)

    def auto_allocate(self, project_id: str) -> Network:
        return records.network(self._tx, topology.ensure(self._ctx, project_id))

    def find(self, kind: str, filters: Mapping[str, object]) -> Sequence[Mapping[str, Any]]:
        query = Query(filters={name: [str(value)] for name, value in filters.items()})
        return self._shown(kind, crud.index(self._ctx, _resource(kind), query))

    def create(self, kind: str, project_id: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        served = {"provider:plugin": self._plugin} if kind == NETWORKS.name else {}
        body = {**served, **fields, "project_id": project_id}
        return self._shown(kind, crud.create(self._ctx, _resource(kind), [body]))[0]

    def update(self, kind: str, id: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._shown(kind, [crud.update(self._ctx, _resource(kind), id, fields)])[0]

    def add_router_interface(self, router_id: str, subnet_id: str) -> None:
        interfaces.add(self._ctx, router_id, {"subnet_id": subnet_id})

    def execute(self, statement: Executable) -> CursorResult[*tuple[Any, ...]]:
        return self._tx.connection.execute(statement)

    def lock(self, name: str) -> None:
        self._tx.lock(f"plugin:{self._plugin}:{name}")

    def _shown(self, kind: str, found: Sequence[object]) -> list[dict[str, Any]]:
        views: list[dict[str, Any]] = msgspec.json.decode(
            msgspec.json.encode(_resource(kind).view(SERVER, found))
        )
        return views


def _resource(kind: str) -> Resource[Any]:
    if kind not in _OWNED:
        raise ValueError(f"{kind!r} is not one of: {', '.join(_OWNED)}.")
    return _OWNED[kind]
