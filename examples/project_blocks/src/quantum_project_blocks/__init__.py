"""An example plugin, with a setting, a table and routes of its own.

An admin gives each project a block of VLAN ids, and its networks come from that block:

    PUT /v2.0/vlan-blocks/blue    {"vlan_block": {"first": 200, "last": 209}}
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from sqlalchemy import Column, Integer, MetaData, Table, Text, delete, insert, select

from quantum import model
from quantum.errors import Conflict, InvalidInput, NoNetworkAvailable, NotFound
from quantum.model import Network, Segment
from quantum.plugin import Call, Extension, Plugin, Route, SegmentRequest, Transaction

blocks = Table(
    "project_blocks",
    MetaData(),
    Column("project_id", Text, primary_key=True),
    Column("first", Integer, nullable=False),
    Column("last", Integer, nullable=False),
)


class Block(msgspec.Struct, forbid_unknown_fields=True):
    first: Annotated[int, msgspec.Meta(ge=1, le=4094)]
    last: Annotated[int, msgspec.Meta(ge=1, le=4094)]


class Body(msgspec.Struct, forbid_unknown_fields=True):
    vlan_block: Block


class VlanBlockNotFound(NotFound):
    """An error's class name is its type on the wire."""


class VlanBlocksOverlap(Conflict): ...


class ProjectBlocks(Plugin):
    """VLAN ids from a block that belongs to the network's project."""

    class Settings(model.Settings, frozen=True):
        physical_network: str = "physnet1"

    settings: Settings
    network_types = frozenset({"vlan"})
    migrations = Path(__file__).with_name("migrations")

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        block = _block_of(tx, network.project_id)
        if block is None:
            raise NoNetworkAvailable("The project has no VLAN block. Ask an admin for one.")
        physical, vlan = self.settings.physical_network, wanted.segmentation_id
        if vlan is None:
            vlan = tx.lowest_free_id("vlan", physical, block.first, block.last)
        elif not block.first <= vlan <= block.last:
            raise InvalidInput.because(
                f"provider:segmentation_id must be from {block.first} to {block.last}"
            )
        if vlan is None:
            raise NoNetworkAvailable("The project's VLAN block is full. Ask an admin to widen it.")
        return [Segment(network_type="vlan", physical_network=physical, segmentation_id=vlan)]

    def extensions(self) -> Sequence[Extension]:
        routes = [
            Route("GET", "/vlan-blocks/{project_id}", _show, role="reader", reply=Body),
            Route("PUT", "/vlan-blocks/{project_id}", _assign, body=Body, reply=Body),
        ]
        return [Extension("vlan-blocks", "VLAN blocks", "Each project's VLAN ids.", routes=routes)]


def _show(tx: Transaction, call: Call) -> Body:
    project_id = call.path["project_id"]
    visible = call.is_admin or project_id == call.project_id
    if not visible or (block := _block_of(tx, project_id)) is None:
        raise VlanBlockNotFound("That project has no VLAN block. An admin can PUT one here.")
    return Body(block)


def _assign(tx: Transaction, call: Call) -> Body:
    project_id, block = call.path["project_id"], _parse(call.body)
    tx.lock("blocks")  # Or two servers could each see no overlap.
    tx.execute(delete(blocks).where(blocks.c.project_id == project_id))
    overlapping = select(blocks).where(blocks.c.first <= block.last, blocks.c.last >= block.first)
    if other := tx.execute(overlapping).first():
        raise VlanBlocksOverlap(f"{other.project_id} has {other.first}-{other.last}. Avoid those.")
    tx.execute(insert(blocks).values(project_id=project_id, first=block.first, last=block.last))
    return Body(block)


def _parse(body: Any) -> Block:
    try:
        block = msgspec.convert(body, Body).vlan_block
    except msgspec.ValidationError as error:
        raise InvalidInput.because(str(error)) from None
    if block.first > block.last:
        raise InvalidInput.because("first is above last. Swap them")
    return block


def _block_of(tx: Transaction, project_id: str) -> Block | None:
    row = tx.execute(select(blocks).where(blocks.c.project_id == project_id)).first()
    return Block(row.first, row.last) if row else None
