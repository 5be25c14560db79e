"""Subscriptions to events."""

from sqlalchemy import JSON, BigInteger, Column, Double, Integer, Table

from quantum.db.tables.columns import metadata, owned, required

webhooks = Table(
    "webhooks",
    metadata,
    *owned(),
    required("url"),
    required("events", JSON),
    required("signing_key"),
    # Its place in the change log, up to which all has been delivered.
    required("position", BigInteger),
    required("status"),
    required("status_reason"),
    required("failures", Integer),
    Column("failing_since", Double),
    Column("retry_at", Double),
    Column("events_dropped_at", Double),
)
