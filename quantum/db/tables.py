"""The schema as it is today. A change here needs a migration; a test compares the two."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# Compared bytewise on both databases, so that they sort and page alike whatever the locale.
String = Text().with_variant(Text(collation="C"), "postgresql")


def _required(name: str, kind: Any = String, *constraints: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False, **options)


def _owned() -> list[Column[Any]]:
    return [
        _required("id", primary_key=True),
        _required("project_id", index=True),
        _required("name"),
        _required("description"),
        _required("tags", JSON),
        _required("created_at"),
        _required("updated_at"),
        _required("revision_number", BigInteger),
    ]


networks = Table(
    "networks",
    metadata,
    *_owned(),
    _required("plugin"),
    _required("mtu", Integer),
    _required("admin_state_up", Boolean),
    _required("shared", Boolean),
    _required("external", Boolean),
    _required("adoptable", Boolean),
)

# A segment outlives its network, retired, for as long as a host may still carry it.
segments = Table(
    "segments",
    metadata,
    _required("id", primary_key=True),
    _required("network_id", index=True),
    _required("position", Integer),
    _required("plugin"),
    _required("retired", Boolean),
    _required("network_type"),
    Column("physical_network", String),
    Column("segmentation_id", Integer),
    # The three columns above as one text, because a unique index would let their NULLs repeat.
    Column("claim", String, unique=True),
    Index(None, "network_type", "physical_network", "segmentation_id"),
)

subnets = Table(
    "subnets",
    metadata,
    *_owned(),
    _required("network_id", String, ForeignKey("networks.id")),
    _required("position", Integer),
    _required("ip_version", Integer),
    _required("cidr"),
    Column("gateway_ip", String),
    _required("allocation_pools", JSON),
    _required("host_routes", JSON),
    _required("dns_nameservers", JSON),
    _required("enable_dhcp", Boolean),
    Column("ipv6_ra_mode", String),
    Column("ipv6_address_mode", String),
    UniqueConstraint("network_id", "position"),
)

# The unused parts of each subnet's pools. quantum.core.ipam explains `turn`.
free_ranges = Table(
    "free_ranges",
    metadata,
    _required("subnet_id", String, ForeignKey("subnets.id", ondelete="CASCADE"), primary_key=True),
    _required("low", LargeBinary, primary_key=True),
    _required("high", LargeBinary),
    _required("turn", BigInteger),
    Index(None, "subnet_id", "turn", "low"),
)

# From `host` down, the columns repeat the port's active binding, so that a read needs no join.
ports = Table(
    "ports",
    metadata,
    *_owned(),
    _required("network_id", String, ForeignKey("networks.id"), index=True),
    _required("mac_address"),
    _required("ip_allocation"),
    _required("admin_state_up", Boolean),
    _required("device_id", index=True),
    _required("device_owner"),
    _required("host", index=True),
    _required("host_ready", Boolean),
    _required("vnic_type"),
    _required("profile", JSON),
    _required("vif_type"),
    _required("vif_details", JSON),
    _required("status"),
    _required("status_reason"),
    UniqueConstraint("mac_address", "network_id"),
)

addresses = Table(
    "addresses",
    metadata,
    _required("subnet_id", String, ForeignKey("subnets.id"), primary_key=True),
    _required("ip_address", primary_key=True, index=True),
    _required("port_id", String, ForeignKey("ports.id", ondelete="CASCADE"), index=True),
    _required("position", Integer),
)

agents = Table(
    "agents",
    metadata,
    _required("id", primary_key=True),
    _required("host", unique=True),
    _required("registration", JSON),
    _required("description"),
    _required("admin_state_up", Boolean),
    _required("strays", JSON),
    _required("problems", JSON),
    _required("created_at"),
    _required("started_at"),
    _required("heard_at", Double),
)

bindings = Table(
    "bindings",
    metadata,
    _required("id", primary_key=True),
    _required("port_id", String, ForeignKey("ports.id")),
    _required("host", index=True),
    # NULL for an inactive binding, so that the constraint below allows one active and many not.
    Column("active", Boolean),
    _required("profile", JSON),
    _required("segment_id", String, ForeignKey("segments.id"), index=True),
    _required("decision", JSON),
    _required("ready", Boolean),
    _required("wired", Boolean),
    _required("reason"),
    UniqueConstraint("port_id", "host"),
    UniqueConstraint("port_id", "active"),
)

# NICs that Quantum plugs itself. quantum.core.orders explains `state`.
vifs = Table(
    "vifs",
    metadata,
    _required("id", primary_key=True),
    Column("port_id", String, ForeignKey("ports.id"), unique=True),
    _required("network_id"),
    _required("project_id"),
    _required("host"),
    _required("instance", index=True),
    _required("hypervisor"),
    _required("state"),
    _required("order_id", unique=True),
    _required("queued_at", Double),
    _required("position", Integer),
    _required("vif", JSON),
    # What a port that was there before gets back. With none, the port goes with the VIF.
    _required("restore", JSON),
    _required("live", Boolean),
    _required("nic_description"),
    _required("device"),
    _required("error"),
    _required("created_at"),
    Index(None, "host", "state"),
)

# Which hosts may be carrying a segment. With no ports left, the row waits for the host to
# confirm `release_id`.
carriers = Table(
    "carriers",
    metadata,
    _required("segment_id", String, ForeignKey("segments.id"), primary_key=True),
    _required("host", primary_key=True, index=True),
    _required("ports", Integer),
    Column("release_id", String),
)

tokens = Table(
    "tokens",
    metadata,
    _required("id", primary_key=True),
    _required("digest", unique=True),
    _required("role"),
    _required("project_id"),
    _required("hosts", JSON),
    _required("description"),
    _required("created_at"),
    Column("expires_at", String),
    Column("state_folder", String),
)

change_head = Table(
    "change_head",
    metadata,
    _required("id", Integer, primary_key=True, autoincrement=False),
    _required("seq", BigInteger),
)

changes = Table(
    "changes",
    metadata,
    _required("seq", BigInteger, primary_key=True, autoincrement=False),
    _required("at"),
    Column("topic", String),
    Column("network_id", String),
    Column("port_id", String),
    Column("binding_id", String),
    Column("event", Text),
    Index(None, "topic", "seq"),
)

listeners = Table(
    "listeners",
    metadata,
    _required("id", primary_key=True),
    _required("seq", BigInteger),
    _required("runner"),
    _required("resyncs_asked", Integer),
    _required("resyncs_done", Integer),
    _required("error"),
)

holds = Table(
    "holds",
    metadata,
    _required(
        "binding_id", String, ForeignKey("bindings.id", ondelete="CASCADE"), primary_key=True
    ),
    _required("listener", primary_key=True),
    # True: the core's, until the listener has heard of the binding. False: the listener's own.
    _required("until_heard", Boolean, primary_key=True),
    _required("reason"),
)
