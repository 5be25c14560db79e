"""Who may call."""

from sqlalchemy import JSON, Column, Table

from quantum.db.tables.columns import String, metadata, required

tokens = Table(
    "tokens",
    metadata,
    required("id", primary_key=True),
    required("digest", unique=True),
    required("role"),
    required("project_id"),
    required("hosts", JSON),
    required("description"),
    required("created_at"),
    Column("expires_at", String),
    Column("state_folder", String),
)
