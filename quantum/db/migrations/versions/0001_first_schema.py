"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

String = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "agents",
        sa.Column("id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("registration", sa.JSON(), nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("admin_state_up", sa.Boolean(), nullable=False),
        sa.Column("strays", sa.JSON(), nullable=False),
        sa.Column("problems", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("started_at", String, nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("protocol", sa.Integer(), nullable=False),
        sa.Column("last_report", sa.BigInteger(), nullable=False),
        sa.Column("lag", sa.Double(), nullable=False),
        sa.Column("runs_services", sa.Boolean(), nullable=False),
        sa.Column("network_host", sa.Boolean(), nullable=False),
        sa.Column("tunnel_address", String, nullable=False),
        sa.Column("steady_since", sa.Double(), nullable=False),
        sa.Column("lost", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_agents")),
        sa.UniqueConstraint("host", name=op.f("uq_agents_host")),
    )
    op.create_index(op.f("ix_agents_network_host"), "agents", ["network_host"], unique=False)
    op.create_table(
        "allocation_defaults",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("network_name", String, nullable=False),
        sa.Column("subnet_name", String, nullable=False),
        sa.Column("router_name", String, nullable=False),
        sa.Column("cidr", String, nullable=True),
        sa.Column("external_network_id", String, nullable=True),
        sa.Column("ipv4_subnetpool_id", String, nullable=True),
        sa.Column("ipv6_subnetpool_id", String, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_allocation_defaults")),
    )
    op.create_table(
        "answers",
        sa.Column("id", String, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("sealed", sa.Text(), nullable=False),
        sa.Column("refused", String, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_answers")),
    )
    op.create_index(op.f("ix_answers_at"), "answers", ["at"], unique=False)
    op.create_index(op.f("ix_answers_refused_at"), "answers", ["refused", "at"], unique=False)
    op.create_table(
        "backlog",
        sa.Column("id", String, nullable=False),
        sa.Column("kind", String, nullable=False),
        sa.Column("subject", String, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_backlog")),
    )
    op.create_table(
        "change_head",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_change_head")),
    )
    op.create_table(
        "changes",
        sa.Column("seq", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("at", String, nullable=False),
        sa.Column("mark", sa.BigInteger(), nullable=False),
        sa.Column("request_id", String, nullable=True),
        sa.Column("topic", String, nullable=True),
        sa.Column("network_id", String, nullable=True),
        sa.Column("port_id", String, nullable=True),
        sa.Column("binding_id", String, nullable=True),
        sa.Column("router_id", String, nullable=True),
        sa.Column("group_id", String, nullable=True),
        sa.Column("event", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_changes")),
    )
    op.create_index(op.f("ix_changes_topic_seq"), "changes", ["topic", "seq"], unique=False)
    op.create_table(
        "group_hosts",
        sa.Column("host", String, nullable=False),
        sa.Column("group_id", String, nullable=False),
        sa.Column("ports", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("host", "group_id", name=op.f("pk_group_hosts")),
    )
    op.create_table(
        "listeners",
        sa.Column("id", String, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("runner", String, nullable=False),
        sa.Column("resyncs_asked", sa.Integer(), nullable=False),
        sa.Column("resyncs_done", sa.Integer(), nullable=False),
        sa.Column("error", String, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_listeners")),
    )
    op.create_table(
        "networks",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("plugin", String, nullable=False),
        sa.Column("mtu", sa.Integer(), nullable=False),
        sa.Column("admin_state_up", sa.Boolean(), nullable=False),
        sa.Column("shared", sa.Boolean(), nullable=False),
        sa.Column("external", sa.Boolean(), nullable=False),
        sa.Column("adoptable", sa.Boolean(), nullable=False),
        sa.Column("is_default", sa.Boolean(), nullable=False),
        sa.Column("port_security_enabled", sa.Boolean(), nullable=False),
        sa.Column("dns_domain", String, nullable=False),
        sa.Column("waiting", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_networks")),
    )
    op.create_index(op.f("ix_networks_project_id"), "networks", ["project_id"], unique=False)
    op.create_table(
        "pulse",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("away_from", sa.Double(), nullable=False),
        sa.Column("back_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_pulse")),
    )
    op.create_table(
        "questions",
        sa.Column("id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("question", sa.JSON(), nullable=False),
        sa.Column("asked_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("answer", sa.JSON(), nullable=True),
        sa.Column("answered_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", "host", name=op.f("pk_questions")),
    )
    op.create_table(
        "quotas",
        sa.Column("project_id", String, nullable=False),
        sa.Column("kind", String, nullable=False),
        sa.Column("used", sa.Integer(), nullable=False),
        sa.Column("most", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("project_id", "kind", name=op.f("pk_quotas")),
    )
    op.create_table(
        "security_groups",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("default_of", String, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_security_groups")),
        sa.UniqueConstraint("default_of", name=op.f("uq_security_groups_default_of")),
    )
    op.create_index(
        op.f("ix_security_groups_project_id"), "security_groups", ["project_id"], unique=False
    )
    op.create_table(
        "segments",
        sa.Column("id", String, nullable=False),
        sa.Column("network_id", String, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("plugin", String, nullable=False),
        sa.Column("retired", sa.Boolean(), nullable=False),
        sa.Column("retired_by", String, nullable=True),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("network_type", String, nullable=False),
        sa.Column("physical_network", String, nullable=True),
        sa.Column("segmentation_id", sa.Integer(), nullable=True),
        sa.Column("claim", String, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_segments")),
        sa.UniqueConstraint("claim", name=op.f("uq_segments_claim")),
    )
    op.create_index(op.f("ix_segments_network_id"), "segments", ["network_id"], unique=False)
    op.create_index(
        op.f("ix_segments_network_type_physical_network_segmentation_id"),
        "segments",
        ["network_type", "physical_network", "segmentation_id"],
        unique=False,
    )
    op.create_index(op.f("ix_segments_retired_by"), "segments", ["retired_by"], unique=False)
    op.create_table(
        "subnetpools",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("ip_version", sa.Integer(), nullable=False),
        sa.Column("prefixes", sa.JSON(), nullable=False),
        sa.Column("min_prefixlen", sa.Integer(), nullable=False),
        sa.Column("default_prefixlen", sa.Integer(), nullable=False),
        sa.Column("max_prefixlen", sa.Integer(), nullable=False),
        sa.Column("default_quota", sa.BigInteger(), nullable=True),
        sa.Column("shared", sa.Boolean(), nullable=False),
        sa.Column("is_default", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_subnetpools")),
    )
    op.create_index(op.f("ix_subnetpools_is_default"), "subnetpools", ["is_default"], unique=False)
    op.create_index(op.f("ix_subnetpools_project_id"), "subnetpools", ["project_id"], unique=False)
    op.create_table(
        "tenures",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("ip_address", String, nullable=False),
        sa.Column("network_id", String, nullable=False),
        sa.Column("subnet_id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("floatingip_id", String, nullable=True),
        sa.Column("fixed_ip_address", String, nullable=True),
        sa.Column("port_id", String, nullable=True),
        sa.Column("port_name", String, nullable=True),
        sa.Column("mac_address", String, nullable=True),
        sa.Column("device_id", String, nullable=True),
        sa.Column("device_owner", String, nullable=True),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tenures")),
    )
    op.create_index(
        op.f("ix_tenures_ip_address_since"), "tenures", ["ip_address", "since"], unique=False
    )
    op.create_index(op.f("ix_tenures_until"), "tenures", ["until"], unique=False)
    op.create_table(
        "tokens",
        sa.Column("id", String, nullable=False),
        sa.Column("digest", String, nullable=False),
        sa.Column("role", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("hosts", sa.JSON(), nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("expires_at", String, nullable=True),
        sa.Column("state_folder", String, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tokens")),
        sa.UniqueConstraint("digest", name=op.f("uq_tokens_digest")),
    )
    op.create_table(
        "virtual_addresses",
        sa.Column("network_id", String, nullable=False),
        sa.Column("ip_address", String, nullable=False),
        sa.Column("port_id", String, nullable=False),
        sa.PrimaryKeyConstraint(
            "network_id", "ip_address", "port_id", name=op.f("pk_virtual_addresses")
        ),
    )
    op.create_table(
        "webhooks",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("url", String, nullable=False),
        sa.Column("events", sa.JSON(), nullable=False),
        sa.Column("signing_key", String, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("status", String, nullable=False),
        sa.Column("status_reason", String, nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("failing_since", sa.Double(), nullable=True),
        sa.Column("retry_at", sa.Double(), nullable=True),
        sa.Column("events_dropped_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_webhooks")),
    )
    op.create_index(op.f("ix_webhooks_project_id"), "webhooks", ["project_id"], unique=False)
    op.create_table(
        "carriers",
        sa.Column("segment_id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("ports", sa.Integer(), nullable=False),
        sa.Column("release_id", String, nullable=True),
        sa.ForeignKeyConstraint(
            ["segment_id"], ["segments.id"], name=op.f("fk_carriers_segment_id")
        ),
        sa.PrimaryKeyConstraint("segment_id", "host", name=op.f("pk_carriers")),
    )
    op.create_index(
        op.f("ix_carriers_host_release_id"), "carriers", ["host", "release_id"], unique=False
    )
    op.create_table(
        "free_prefixes",
        sa.Column("subnetpool_id", String, nullable=False),
        sa.Column("cidr", String, nullable=False),
        sa.Column("spare_bits", sa.Integer(), nullable=False),
        sa.Column("low", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["subnetpool_id"],
            ["subnetpools.id"],
            name=op.f("fk_free_prefixes_subnetpool_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("subnetpool_id", "cidr", name=op.f("pk_free_prefixes")),
    )
    op.create_index(
        op.f("ix_free_prefixes_subnetpool_id_spare_bits_low"),
        "free_prefixes",
        ["subnetpool_id", "spare_bits", "low"],
        unique=False,
    )
    op.create_table(
        "group_members",
        sa.Column("group_id", String, nullable=False),
        sa.Column("port_id", String, nullable=False),
        sa.Column("prefixes", String, nullable=False),
        sa.ForeignKeyConstraint(
            ["group_id"], ["security_groups.id"], name=op.f("fk_group_members_group_id")
        ),
        sa.PrimaryKeyConstraint("group_id", "port_id", name=op.f("pk_group_members")),
    )
    op.create_table(
        "ports",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("network_id", String, nullable=False),
        sa.Column("made_at", sa.Double(), nullable=False),
        sa.Column("mac_address", String, nullable=False),
        sa.Column("ip_allocation", String, nullable=False),
        sa.Column("admin_state_up", sa.Boolean(), nullable=False),
        sa.Column("device_id", String, nullable=False),
        sa.Column("device_owner", String, nullable=False),
        sa.Column("vouched", sa.Boolean(), nullable=False),
        sa.Column("interface_id", String, nullable=False),
        sa.Column("dns_name", String, nullable=False),
        sa.Column("extra_dhcp_opts", sa.JSON(), nullable=False),
        sa.Column("preferred_gateway", sa.Boolean(), nullable=False),
        sa.Column("port_security_enabled", sa.Boolean(), nullable=False),
        sa.Column("security_groups", sa.JSON(), nullable=False),
        sa.Column("allowed_address_pairs", sa.JSON(), nullable=False),
        sa.Column("dhcp_asked_at", String, nullable=True),
        sa.Column("dhcp_expires_at", String, nullable=True),
        sa.Column("host", String, nullable=False),
        sa.Column("host_ready", sa.Boolean(), nullable=False),
        sa.Column("vnic_type", String, nullable=False),
        sa.Column("profile", sa.JSON(), nullable=False),
        sa.Column("vif_type", String, nullable=False),
        sa.Column("vif_details", sa.JSON(), nullable=False),
        sa.Column("status", String, nullable=False),
        sa.Column("status_reason", String, nullable=False),
        sa.ForeignKeyConstraint(["network_id"], ["networks.id"], name=op.f("fk_ports_network_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_ports")),
        sa.UniqueConstraint(
            "mac_address", "network_id", name=op.f("uq_ports_mac_address_network_id")
        ),
    )
    op.create_index(op.f("ix_ports_device_id"), "ports", ["device_id"], unique=False)
    op.create_index(op.f("ix_ports_host"), "ports", ["host"], unique=False)
    op.create_index(
        op.f("ix_ports_network_id_dns_name"), "ports", ["network_id", "dns_name"], unique=False
    )
    op.create_index(op.f("ix_ports_project_id"), "ports", ["project_id"], unique=False)
    op.create_table(
        "routers",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("admin_state_up", sa.Boolean(), nullable=False),
        sa.Column("distributed", sa.Boolean(), nullable=False),
        sa.Column("ha", sa.Boolean(), nullable=False),
        sa.Column("routes", sa.JSON(), nullable=False),
        sa.Column("external_network_id", String, nullable=True),
        sa.Column("enable_snat", sa.Boolean(), nullable=False),
        sa.Column("gateway_port_id", String, nullable=True),
        sa.Column("external_fixed_ips", sa.JSON(), nullable=False),
        sa.Column("status", String, nullable=False),
        sa.Column("status_reason", String, nullable=False),
        sa.Column("status_detail", String, nullable=False),
        sa.Column("waiting", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["external_network_id"],
            ["networks.id"],
            name=op.f("fk_routers_external_network_id"),
            initially="DEFERRED",
            deferrable=True,
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_routers")),
    )
    op.create_index(
        op.f("ix_routers_external_network_id"), "routers", ["external_network_id"], unique=False
    )
    op.create_index(op.f("ix_routers_project_id"), "routers", ["project_id"], unique=False)
    op.create_index(op.f("ix_routers_waiting"), "routers", ["waiting"], unique=False)
    op.create_table(
        "security_group_rules",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("security_group_id", String, nullable=False),
        sa.Column("direction", String, nullable=False),
        sa.Column("ethertype", String, nullable=False),
        sa.Column("protocol", String, nullable=True),
        sa.Column("port_range_min", sa.Integer(), nullable=True),
        sa.Column("port_range_max", sa.Integer(), nullable=True),
        sa.Column("remote_ip_prefix", String, nullable=True),
        sa.Column("remote_group_id", String, nullable=True),
        sa.Column("meaning", String, nullable=False),
        sa.ForeignKeyConstraint(
            ["remote_group_id"],
            ["security_groups.id"],
            name=op.f("fk_security_group_rules_remote_group_id"),
        ),
        sa.ForeignKeyConstraint(
            ["security_group_id"],
            ["security_groups.id"],
            name=op.f("fk_security_group_rules_security_group_id"),
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_security_group_rules")),
        sa.UniqueConstraint(
            "security_group_id",
            "meaning",
            name=op.f("uq_security_group_rules_security_group_id_meaning"),
        ),
    )
    op.create_index(
        op.f("ix_security_group_rules_project_id"),
        "security_group_rules",
        ["project_id"],
        unique=False,
    )
    op.create_index(
        op.f("ix_security_group_rules_remote_group_id"),
        "security_group_rules",
        ["remote_group_id"],
        unique=False,
    )
    op.create_index(
        "ix_security_group_rules_remotes",
        "security_group_rules",
        ["security_group_id", "remote_group_id"],
        unique=False,
    )
    op.create_table(
        "subnets",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("network_id", String, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("ip_version", sa.Integer(), nullable=False),
        sa.Column("cidr", String, nullable=False),
        sa.Column("gateway_ip", String, nullable=True),
        sa.Column("allocation_pools", sa.JSON(), nullable=False),
        sa.Column("host_routes", sa.JSON(), nullable=False),
        sa.Column("dns_nameservers", sa.JSON(), nullable=False),
        sa.Column("enable_dhcp", sa.Boolean(), nullable=False),
        sa.Column("ipv6_ra_mode", String, nullable=True),
        sa.Column("ipv6_address_mode", String, nullable=True),
        sa.Column("segment_id", String, nullable=True),
        sa.Column("subnetpool_id", String, nullable=True),
        sa.Column("distributed", sa.Boolean(), nullable=False),
        sa.Column("free", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(
            ["network_id"], ["networks.id"], name=op.f("fk_subnets_network_id")
        ),
        sa.ForeignKeyConstraint(
            ["segment_id"], ["segments.id"], name=op.f("fk_subnets_segment_id")
        ),
        sa.ForeignKeyConstraint(
            ["subnetpool_id"], ["subnetpools.id"], name=op.f("fk_subnets_subnetpool_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_subnets")),
        sa.UniqueConstraint("network_id", "position", name=op.f("uq_subnets_network_id_position")),
    )
    op.create_index(op.f("ix_subnets_project_id"), "subnets", ["project_id"], unique=False)
    op.create_index(op.f("ix_subnets_segment_id"), "subnets", ["segment_id"], unique=False)
    op.create_index(
        op.f("ix_subnets_subnetpool_id_project_id"),
        "subnets",
        ["subnetpool_id", "project_id"],
        unique=False,
    )
    op.create_table(
        "addresses",
        sa.Column("subnet_id", String, nullable=False),
        sa.Column("ip_address", String, nullable=False),
        sa.Column("port_id", String, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["port_id"], ["ports.id"], name=op.f("fk_addresses_port_id"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["subnet_id"], ["subnets.id"], name=op.f("fk_addresses_subnet_id")),
        sa.PrimaryKeyConstraint("subnet_id", "ip_address", name=op.f("pk_addresses")),
    )
    op.create_index(op.f("ix_addresses_ip_address"), "addresses", ["ip_address"], unique=False)
    op.create_index(op.f("ix_addresses_port_id"), "addresses", ["port_id"], unique=False)
    op.create_table(
        "bindings",
        sa.Column("id", String, nullable=False),
        sa.Column("port_id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("active", sa.Boolean(), nullable=True),
        sa.Column("role", String, nullable=False),
        sa.Column("central", sa.Boolean(), nullable=False),
        sa.Column("profile", sa.JSON(), nullable=False),
        sa.Column("segment_id", String, nullable=False),
        sa.Column("decision", sa.JSON(), nullable=False),
        sa.Column("ready", sa.Boolean(), nullable=False),
        sa.Column("wired", sa.Boolean(), nullable=False),
        sa.Column("reason", String, nullable=False),
        sa.Column("request_id", String, nullable=False),
        sa.Column("unready_since", sa.Double(), nullable=True),
        sa.Column("unwired_since", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["port_id"], ["ports.id"], name=op.f("fk_bindings_port_id")),
        sa.ForeignKeyConstraint(
            ["segment_id"], ["segments.id"], name=op.f("fk_bindings_segment_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_bindings")),
        sa.UniqueConstraint("port_id", "active", name=op.f("uq_bindings_port_id_active")),
        sa.UniqueConstraint("port_id", "host", name=op.f("uq_bindings_port_id_host")),
    )
    op.create_index(op.f("ix_bindings_host_central"), "bindings", ["host", "central"], unique=False)
    op.create_index(op.f("ix_bindings_segment_id"), "bindings", ["segment_id"], unique=False)
    op.create_table(
        "floating_ips",
        sa.Column("id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("name", String, nullable=False),
        sa.Column("description", String, nullable=False),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.Column("updated_at", String, nullable=False),
        sa.Column("revision_number", sa.BigInteger(), nullable=False),
        sa.Column("floating_network_id", String, nullable=False),
        sa.Column("floating_ip_address", String, nullable=False),
        sa.Column("floating_port_id", String, nullable=False),
        sa.Column("subnet_id", String, nullable=False),
        sa.Column("port_id", String, nullable=True),
        sa.Column("fixed_ip_address", String, nullable=True),
        sa.Column("router_id", String, nullable=True),
        sa.Column("status", String, nullable=False),
        sa.Column("status_reason", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("divert_to", String, nullable=False),
        sa.Column("masqueraded", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["floating_port_id"],
            ["ports.id"],
            name=op.f("fk_floating_ips_floating_port_id"),
            initially="DEFERRED",
            deferrable=True,
        ),
        sa.ForeignKeyConstraint(
            ["port_id"],
            ["ports.id"],
            name=op.f("fk_floating_ips_port_id"),
            initially="DEFERRED",
            deferrable=True,
        ),
        sa.ForeignKeyConstraint(
            ["router_id"], ["routers.id"], name=op.f("fk_floating_ips_router_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_floating_ips")),
        sa.UniqueConstraint("floating_port_id", name=op.f("uq_floating_ips_floating_port_id")),
        sa.UniqueConstraint(
            "port_id",
            "fixed_ip_address",
            "floating_network_id",
            name=op.f("uq_floating_ips_port_id_fixed_ip_address_floating_network_id"),
        ),
    )
    op.create_index(
        op.f("ix_floating_ips_floating_network_id"),
        "floating_ips",
        ["floating_network_id"],
        unique=False,
    )
    op.create_index(
        op.f("ix_floating_ips_project_id"), "floating_ips", ["project_id"], unique=False
    )
    op.create_index(
        op.f("ix_floating_ips_router_id_host"), "floating_ips", ["router_id", "host"], unique=False
    )
    op.create_table(
        "free_ranges",
        sa.Column("subnet_id", String, nullable=False),
        sa.Column("low", sa.LargeBinary(), nullable=False),
        sa.Column("high", sa.LargeBinary(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["subnet_id"], ["subnets.id"], name=op.f("fk_free_ranges_subnet_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("subnet_id", "low", name=op.f("pk_free_ranges")),
    )
    op.create_index(
        op.f("ix_free_ranges_subnet_id_turn_low"),
        "free_ranges",
        ["subnet_id", "turn", "low"],
        unique=False,
    )
    op.create_table(
        "interfaces",
        sa.Column("id", String, nullable=False),
        sa.Column("given", String, nullable=False),
        sa.Column("device", String, nullable=True),
        sa.Column("project_id", String, nullable=False),
        sa.Column("vouched", sa.Boolean(), nullable=False),
        sa.Column("port_id", String, nullable=True),
        sa.Column("plugged_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["port_id"], ["ports.id"], name=op.f("fk_interfaces_port_id"), ondelete="SET NULL"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_interfaces")),
        sa.UniqueConstraint("port_id", name=op.f("uq_interfaces_port_id")),
    )
    op.create_index(op.f("ix_interfaces_device"), "interfaces", ["device"], unique=False)
    op.create_index(
        op.f("ix_interfaces_project_id_plugged_at"),
        "interfaces",
        ["project_id", "plugged_at"],
        unique=False,
    )
    op.create_table(
        "router_hosts",
        sa.Column("router_id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("central", sa.Boolean(), nullable=False),
        sa.Column("gateway_id", String, nullable=True),
        sa.Column("gateway_segment", String, nullable=False),
        sa.Column("fault", String, nullable=False),
        sa.Column("fault_detail", String, nullable=False),
        sa.Column("starved_on", String, nullable=True),
        sa.Column("serial", String, nullable=False),
        sa.Column("state", String, nullable=False),
        sa.Column("reason", String, nullable=False),
        sa.Column("working", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["router_id"], ["routers.id"], name=op.f("fk_router_hosts_router_id")
        ),
        sa.PrimaryKeyConstraint("router_id", "host", name=op.f("pk_router_hosts")),
    )
    op.create_index(
        op.f("ix_router_hosts_gateway_id"), "router_hosts", ["gateway_id"], unique=False
    )
    op.create_index(
        op.f("ix_router_hosts_host_central"), "router_hosts", ["host", "central"], unique=False
    )
    op.create_index(
        op.f("ix_router_hosts_starved_on"), "router_hosts", ["starved_on"], unique=False
    )
    op.create_table(
        "router_interfaces",
        sa.Column("router_id", String, nullable=False),
        sa.Column("subnet_id", String, nullable=False),
        sa.Column("port_id", String, nullable=False),
        sa.Column("ip_address", String, nullable=False),
        sa.Column("vouched", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["router_id"], ["routers.id"], name=op.f("fk_router_interfaces_router_id")
        ),
        sa.ForeignKeyConstraint(
            ["subnet_id"], ["subnets.id"], name=op.f("fk_router_interfaces_subnet_id")
        ),
        sa.PrimaryKeyConstraint("router_id", "subnet_id", name=op.f("pk_router_interfaces")),
    )
    op.create_index(
        op.f("ix_router_interfaces_subnet_id"), "router_interfaces", ["subnet_id"], unique=False
    )
    op.create_table(
        "router_ports",
        sa.Column("port_id", String, nullable=False),
        sa.Column("network_id", String, nullable=False),
        sa.Column("device_owner", String, nullable=False),
        sa.Column("device_id", String, nullable=False),
        sa.Column("fixed_ips", sa.JSON(), nullable=False),
        sa.Column("edge_of", String, nullable=True),
        sa.ForeignKeyConstraint(
            ["port_id"],
            ["ports.id"],
            name=op.f("fk_router_ports_port_id"),
            initially="DEFERRED",
            deferrable=True,
        ),
        sa.PrimaryKeyConstraint("port_id", name=op.f("pk_router_ports")),
        sa.UniqueConstraint(
            "network_id", "edge_of", name=op.f("uq_router_ports_network_id_edge_of")
        ),
    )
    op.create_table(
        "topologies",
        sa.Column("project_id", String, nullable=False),
        sa.Column("network_id", String, nullable=True),
        sa.Column("router_id", String, nullable=True),
        sa.ForeignKeyConstraint(
            ["network_id"],
            ["networks.id"],
            name=op.f("fk_topologies_network_id"),
            ondelete="SET NULL",
        ),
        sa.ForeignKeyConstraint(
            ["router_id"], ["routers.id"], name=op.f("fk_topologies_router_id"), ondelete="SET NULL"
        ),
        sa.PrimaryKeyConstraint("project_id", name=op.f("pk_topologies")),
    )
    op.create_index(op.f("ix_topologies_network_id"), "topologies", ["network_id"], unique=False)
    op.create_index(op.f("ix_topologies_router_id"), "topologies", ["router_id"], unique=False)
    op.create_table(
        "vifs",
        sa.Column("id", String, nullable=False),
        sa.Column("port_id", String, nullable=True),
        sa.Column("network_id", String, nullable=False),
        sa.Column("project_id", String, nullable=False),
        sa.Column("host", String, nullable=False),
        sa.Column("instance", String, nullable=False),
        sa.Column("hypervisor", String, nullable=False),
        sa.Column("state", String, nullable=False),
        sa.Column("order_id", String, nullable=False),
        sa.Column("request_id", String, nullable=False),
        sa.Column("queued_at", sa.Double(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("vif", sa.JSON(), nullable=False),
        sa.Column("restore", sa.JSON(), nullable=False),
        sa.Column("live", sa.Boolean(), nullable=False),
        sa.Column("nic_description", String, nullable=False),
        sa.Column("device", String, nullable=False),
        sa.Column("error", String, nullable=False),
        sa.Column("created_at", String, nullable=False),
        sa.ForeignKeyConstraint(["port_id"], ["ports.id"], name=op.f("fk_vifs_port_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_vifs")),
        sa.UniqueConstraint("order_id", name=op.f("uq_vifs_order_id")),
        sa.UniqueConstraint("port_id", name=op.f("uq_vifs_port_id")),
    )
    op.create_index(op.f("ix_vifs_host_state"), "vifs", ["host", "state"], unique=False)
    op.create_index(op.f("ix_vifs_instance"), "vifs", ["instance"], unique=False)
    op.create_table(
        "holds",
        sa.Column("binding_id", String, nullable=False),
        sa.Column("listener", String, nullable=False),
        sa.Column("until_heard", sa.Boolean(), nullable=False),
        sa.Column("reason", String, nullable=False),
        sa.ForeignKeyConstraint(
            ["binding_id"], ["bindings.id"], name=op.f("fk_holds_binding_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("binding_id", "listener", "until_heard", name=op.f("pk_holds")),
    )
    op.create_table(
        "seeds",
        sa.Column("vif_id", String, nullable=False),
        sa.Column("serial", sa.Integer(), nullable=False),
        sa.Column("ssh_keys", sa.JSON(), nullable=False),
        sa.Column("user_data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["vif_id"], ["vifs.id"], name=op.f("fk_seeds_vif_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("vif_id", name=op.f("pk_seeds")),
    )
    op.execute("INSERT INTO change_head (id, seq) VALUES (1, 0)")
