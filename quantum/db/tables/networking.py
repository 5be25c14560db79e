"""Networks, subnets, ports and addresses."""

import time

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
    Table,
    UniqueConstraint,
)

from quantum.db.tables.columns import String, metadata, owned, required

networks = Table(
    "networks",
    metadata,
    *owned(),
    required("plugin"),
    required("mtu", Integer),
    required("admin_state_up", Boolean),
    required("shared", Boolean),
    required("external", Boolean),
    required("adoptable", Boolean),
    required("is_default", Boolean),
    required("port_security_enabled", Boolean),
    required("dns_domain"),
    # Its deferred ports that have no address yet.
    required("waiting", Integer, default=0),
)

# A deleted segment is kept, retired, for as long as a host may still carry it.
segments = Table(
    "segments",
    metadata,
    required("id", primary_key=True),
    required("network_id", index=True),
    required("position", Integer),
    required("plugin"),
    required("retired", Boolean),
    # The project whose network it was, once that is deleted.
    Column("retired_by", String, index=True),
    required("name"),
    required("description"),
    required("created_at"),
    required("updated_at"),
    required("revision_number", BigInteger),
    required("network_type"),
    Column("physical_network", String),
    Column("segmentation_id", Integer),
    # The three columns above as one text, because a unique index would let their NULLs repeat.
    Column("claim", String, unique=True),
    Index(None, "network_type", "physical_network", "segmentation_id"),
)

subnets = Table(
    "subnets",
    metadata,
    *owned(),
    required("network_id", String, ForeignKey("networks.id")),
    required("position", Integer),
    required("ip_version", Integer),
    required("cidr"),
    Column("gateway_ip", String),
    required("allocation_pools", JSON),
    required("host_routes", JSON),
    required("dns_nameservers", JSON),
    required("enable_dhcp", Boolean),
    Column("ipv6_ra_mode", String),
    Column("ipv6_address_mode", String),
    Column("segment_id", String, ForeignKey("segments.id"), index=True),
    Column("subnetpool_id", String, ForeignKey("subnetpools.id")),
    required("distributed", Boolean),
    # The size of its `free_ranges`, up to a limit. NULL where guests configure themselves.
    Column("free", BigInteger),
    UniqueConstraint("network_id", "position"),
    Index(None, "subnetpool_id", "project_id"),
)

# The unused parts of each subnet's pools. quantum.core.ipam explains `turn`.
free_ranges = Table(
    "free_ranges",
    metadata,
    required("subnet_id", String, ForeignKey("subnets.id", ondelete="CASCADE"), primary_key=True),
    required("low", LargeBinary, primary_key=True),
    required("high", LargeBinary),
    required("turn", BigInteger),
    Index(None, "subnet_id", "turn", "low"),
)

# From `host` down, the columns repeat the port's active binding, so that a read needs no join.
ports = Table(
    "ports",
    metadata,
    *owned(),
    required("network_id", String, ForeignKey("networks.id")),
    # Orders an instance's NICs. `created_at` has whole seconds.
    required("made_at", Double, default=time.time),
    required("mac_address"),
    required("ip_allocation"),
    required("admin_state_up", Boolean),
    required("device_id", index=True),
    required("device_owner"),
    required("vouched", Boolean),
    required("interface_id"),
    required("dns_name"),
    required("extra_dhcp_opts", JSON),
    required("preferred_gateway", Boolean),
    required("port_security_enabled", Boolean),
    required("security_groups", JSON),
    required("allowed_address_pairs", JSON),
    Column("dhcp_asked_at", String),
    Column("dhcp_expires_at", String),
    required("host", index=True),
    required("host_ready", Boolean),
    required("vnic_type"),
    required("profile", JSON),
    required("vif_type"),
    required("vif_details", JSON),
    required("status"),
    required("status_reason"),
    UniqueConstraint("mac_address", "network_id"),
    Index(None, "network_id", "dns_name"),
)

addresses = Table(
    "addresses",
    metadata,
    required("subnet_id", String, ForeignKey("subnets.id"), primary_key=True),
    required("ip_address", primary_key=True, index=True),
    required("port_id", String, ForeignKey("ports.id", ondelete="CASCADE"), index=True),
    required("position", Integer),
    # When its present holder got it.
    required("since", Double),
)
