"""What each project has, and may have."""

from sqlalchemy import Column, Integer, Table

from quantum.db.tables.columns import metadata, required

quotas = Table(
    "quotas",
    metadata,
    required("project_id", primary_key=True),
    required("kind", primary_key=True),
    required("used", Integer),
    # NULL for the default.
    Column("most", Integer),
)
