"""Who used to hold each address."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table

from quantum.db.tables.columns import String, metadata, required

# It outlives all that it names, so it has no foreign keys.
tenures = Table(
    "tenures",
    metadata,
    required("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    required("ip_address"),
    required("network_id"),
    required("subnet_id"),
    required("project_id"),
    Column("floatingip_id", String),
    Column("fixed_ip_address", String),
    Column("port_id", String),
    Column("port_name", String),
    Column("mac_address", String),
    Column("device_id", String),
    Column("device_owner", String),
    required("since", Double),
    required("until", Double, index=True),
    Index(None, "ip_address", "since"),
)
