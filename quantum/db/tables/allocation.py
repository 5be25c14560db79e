"""The networks that projects are given unasked, and what they are made from."""

from sqlalchemy import Column, ForeignKey, Integer, Table

from quantum.db.tables.columns import String, metadata, required

# One row, or none until an admin changes something. The ids have no foreign keys: if what one names
# is deleted, a build must say so, and not quietly use something else.
allocation_defaults = Table(
    "allocation_defaults",
    metadata,
    required("id", Integer, primary_key=True, autoincrement=False),
    required("network_name"),
    required("subnet_name"),
    required("router_name"),
    Column("cidr", String),
    Column("external_network_id", String),
    Column("ipv4_subnetpool_id", String),
    Column("ipv6_subnetpool_id", String),
)

topologies = Table(
    "topologies",
    metadata,
    required("project_id", primary_key=True),
    Column("network_id", String, ForeignKey("networks.id", ondelete="SET NULL"), index=True),
    Column("router_id", String, ForeignKey("routers.id", ondelete="SET NULL"), index=True),
)
