"""Subnet pools."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
)

from quantum.db.tables.columns import String, metadata, owned, required

subnetpools = Table(
    "subnetpools",
    metadata,
    *owned(),
    required("ip_version", Integer),
    required("prefixes", JSON),
    required("min_prefixlen", Integer),
    required("default_prefixlen", Integer),
    required("max_prefixlen", Integer),
    Column("default_quota", BigInteger),
    required("shared", Boolean),
    required("is_default", Boolean, index=True),
)

# The blocks of each pool that no subnet has. `spare_bits` is the length of a block's host part.
free_prefixes = Table(
    "free_prefixes",
    metadata,
    required(
        "subnetpool_id", String, ForeignKey("subnetpools.id", ondelete="CASCADE"), primary_key=True
    ),
    required("cidr", primary_key=True),
    required("spare_bits", Integer),
    required("low", LargeBinary),
    Index(None, "subnetpool_id", "spare_bits", "low"),
)
