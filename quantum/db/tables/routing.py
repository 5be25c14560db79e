"""Routers and floating IPs."""

from sqlalchemy import JSON, Boolean, Column, ForeignKey, Index, Table, UniqueConstraint

from quantum.db.tables.columns import String, metadata, owned, required


def _at_commit(column: str) -> ForeignKey:
    """What it names may be deleted first, and the deletion followed in the same transaction."""
    return ForeignKey(column, deferrable=True, initially="DEFERRED")


routers = Table(
    "routers",
    metadata,
    *owned(),
    required("admin_state_up", Boolean),
    required("distributed", Boolean),
    required("ha", Boolean),
    required("routes", JSON),
    Column("external_network_id", String, _at_commit("networks.id"), index=True),
    required("enable_snat", Boolean),
    Column("gateway_port_id", String),
    required("external_fixed_ips", JSON),
    required("status"),
    required("status_reason"),
    required("status_detail"),
    # It has fewer network hosts than it should, or worse ones.
    required("waiting", Boolean, default=False, index=True),
)

# The ports that routing has made or been given, as it left them. Anyone can write a `device_id`.
router_ports = Table(
    "router_ports",
    metadata,
    required("port_id", String, _at_commit("ports.id"), primary_key=True),
    required("network_id"),
    required("device_owner"),
    required("device_id"),
    required("fixed_ips", JSON),
    Column("edge_of", String),
    UniqueConstraint("network_id", "edge_of"),
)

router_interfaces = Table(
    "router_interfaces",
    metadata,
    required("router_id", String, ForeignKey("routers.id"), primary_key=True),
    required("subnet_id", String, ForeignKey("subnets.id"), primary_key=True, index=True),
    required("port_id"),
    required("ip_address"),
    # An admin stands behind the subnet's prefix, so a shared edge may route it.
    required("vouched", Boolean),
)

router_hosts = Table(
    "router_hosts",
    metadata,
    required("router_id", String, ForeignKey("routers.id"), primary_key=True),
    required("host", primary_key=True),
    # It was chosen as a network host, and not for its guests.
    required("central", Boolean),
    Column("gateway_id", String, index=True),
    required("gateway_segment"),
    required("fault"),
    required("fault_detail"),
    # The external network that has no address for it.
    Column("starved_on", String, index=True),
    required("serial"),
    # The host's last report.
    required("state"),
    required("reason"),
    required("working", JSON),
    Index(None, "host", "central"),
)

floating_ips = Table(
    "floating_ips",
    metadata,
    *owned(),
    required("floating_network_id", index=True),
    required("floating_ip_address"),
    required("floating_port_id", String, _at_commit("ports.id"), unique=True),
    required("subnet_id"),
    Column("port_id", String, _at_commit("ports.id")),
    Column("fixed_ip_address", String),
    Column("router_id", String, ForeignKey("routers.id")),
    required("status"),
    required("status_reason"),
    required("host"),
    required("divert_to"),
    required("masqueraded", Boolean),
    UniqueConstraint("port_id", "fixed_ip_address", "floating_network_id"),
    Index(None, "router_id", "host"),
)
