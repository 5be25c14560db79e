"""The schema as it is today. A change here needs a migration; a test compares the two."""

from quantum.db.tables import (
    allocation,
    history,
    pools,
    questions,
    routing,
    security,
    servers,
    webhooks,
)
from quantum.db.tables.access import tokens
from quantum.db.tables.columns import metadata
from quantum.db.tables.hosts import agents, bindings, carriers
from quantum.db.tables.instances import interfaces, vifs
from quantum.db.tables.log import change_head, changes, holds, listeners
from quantum.db.tables.networking import addresses, free_ranges, networks, ports, segments, subnets
from quantum.db.tables.quotas import quotas

__all__ = [
    "addresses",
    "agents",
    "allocation",
    "bindings",
    "carriers",
    "change_head",
    "changes",
    "free_ranges",
    "history",
    "holds",
    "interfaces",
    "listeners",
    "metadata",
    "networks",
    "pools",
    "ports",
    "questions",
    "quotas",
    "routing",
    "security",
    "segments",
    "servers",
    "subnets",
    "tokens",
    "vifs",
    "webhooks",
]
