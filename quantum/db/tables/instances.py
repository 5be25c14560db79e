"""What Quantum does for instances."""

from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, Table

from quantum.db.tables.columns import String, metadata, required

# NICs that Quantum plugs itself. quantum.core.orders explains `state`.
vifs = Table(
    "vifs",
    metadata,
    required("id", primary_key=True),
    Column("port_id", String, ForeignKey("ports.id"), unique=True),
    required("network_id"),
    required("project_id"),
    required("host"),
    required("instance", index=True),
    required("hypervisor"),
    required("state"),
    required("order_id", unique=True),
    required("request_id"),
    required("queued_at", Double),
    required("position", Integer),
    required("vif", JSON),
    # What a port that was there before gets back. With none, the port goes with the VIF.
    required("restore", JSON),
    required("live", Boolean),
    required("nic_description"),
    required("device"),
    required("error"),
    required("created_at"),
    Index(None, "host", "state"),
)

# What an instance is told by the built-in metadata service. See quantum.core.metadata.seeds.
seeds = Table(
    "seeds",
    metadata,
    required("vif_id", String, ForeignKey("vifs.id", ondelete="CASCADE"), primary_key=True),
    required("serial", Integer),
    required("ssh_keys", JSON),
    required("user_data", LargeBinary),
)

# The ids that v1 has plugged, in lower case. quantum.core.attachments says why they are kept.
interfaces = Table(
    "interfaces",
    metadata,
    required("id", primary_key=True),
    required("given"),
    Column("device", String, index=True),
    required("project_id"),
    required("vouched", Boolean),
    Column("port_id", String, ForeignKey("ports.id", ondelete="SET NULL"), unique=True),
    required("plugged_at", Double),
    Index(None, "project_id", "plugged_at"),
)
