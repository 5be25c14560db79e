"""Hosts, and what is on them."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    Table,
    UniqueConstraint,
)

from quantum.db.tables.columns import String, metadata, required

agents = Table(
    "agents",
    metadata,
    required("id", primary_key=True),
    required("host", unique=True),
    required("registration", JSON),
    required("description"),
    required("admin_state_up", Boolean),
    required("strays", JSON),
    required("problems", JSON),
    required("created_at"),
    required("started_at"),
    required("heard_at", Double),
    required("protocol", Integer),
    required("last_report", BigInteger),
    required("lag", Double, default=0),
    # These three repeat the registration, for queries.
    required("runs_services", Boolean),
    required("network_host", Boolean, index=True),
    required("tunnel_address"),
    # quantum.core.network_hosts explains these two.
    required("steady_since", Double),
    required("lost", Boolean),
)

bindings = Table(
    "bindings",
    metadata,
    required("id", primary_key=True),
    required("port_id", String, ForeignKey("ports.id")),
    required("host"),
    # NULL for an inactive binding, so that the constraint below allows one active and many not.
    Column("active", Boolean),
    # A service's port is bound on each host that runs it, and none of those bindings is active.
    required("role"),
    required("central", Boolean),
    required("profile", JSON),
    required("segment_id", String, ForeignKey("segments.id"), index=True),
    required("decision", JSON),
    required("ready", Boolean),
    required("wired", Boolean),
    required("reason"),
    # The request that made it.
    required("request_id"),
    # When it was made, until its host first reports that stage.
    Column("unready_since", Double),
    Column("unwired_since", Double),
    UniqueConstraint("port_id", "host"),
    UniqueConstraint("port_id", "active"),
    Index(None, "host", "central"),
)

# Which hosts may be carrying a segment. With no ports left, the row waits for the host to
# confirm `release_id`.
carriers = Table(
    "carriers",
    metadata,
    required("segment_id", String, ForeignKey("segments.id"), primary_key=True),
    required("host", primary_key=True),
    required("ports", Integer),
    Column("release_id", String),
    Index(None, "host", "release_id"),
)
