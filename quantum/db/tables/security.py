"""Security groups, and who uses them."""

from sqlalchemy import Column, ForeignKey, Index, Integer, Table, UniqueConstraint

from quantum.db.tables.columns import String, metadata, owned, required

groups = Table(
    "security_groups",
    metadata,
    *owned(),
    Column("default_of", String, unique=True),
)

rules = Table(
    "security_group_rules",
    metadata,
    *owned(),
    required("security_group_id", String, ForeignKey("security_groups.id")),
    required("direction"),
    required("ethertype"),
    Column("protocol", String),
    Column("port_range_min", Integer),
    Column("port_range_max", Integer),
    Column("remote_ip_prefix", String),
    Column("remote_group_id", String, ForeignKey("security_groups.id"), index=True),
    required("meaning"),
    UniqueConstraint("security_group_id", "meaning"),
    Index("ix_security_group_rules_remotes", "security_group_id", "remote_group_id"),
)

# The rest repeat what ports' rows say, for queries. quantum.core.security.follower keeps them.
members = Table(
    "group_members",
    metadata,
    required("group_id", String, ForeignKey("security_groups.id"), primary_key=True),
    required("port_id", primary_key=True),
    # Between spaces. They are most of what a host is told, so they are kept ready.
    required("prefixes"),
)

# How many of a group's ports are bound on a host, if any are.
group_hosts = Table(
    "group_hosts",
    metadata,
    required("host", primary_key=True),
    required("group_id", primary_key=True),
    required("ports", Integer),
)

# The allowed address pairs that are single addresses.
virtual_addresses = Table(
    "virtual_addresses",
    metadata,
    required("network_id", primary_key=True),
    required("ip_address", primary_key=True),
    required("port_id", primary_key=True),
)
