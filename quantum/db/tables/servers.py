"""What lets one server stand in for another."""

from sqlalchemy import Column, Double, Index, Integer, Table, Text

from quantum.db.tables.columns import String, metadata, required

# quantum.core.answers explains it.
answers = Table(
    "answers",
    metadata,
    required("id", primary_key=True),
    required("at", Double, index=True),
    required("sealed", Text),
    Column("refused", String),
    Index(None, "refused", "at"),
)

# quantum.core.backlog explains it.
backlog = Table(
    "backlog",
    metadata,
    required("id", primary_key=True),
    required("kind"),
    required("subject"),
)

# One row, which quantum.core.outages explains.
pulse = Table(
    "pulse",
    metadata,
    required("id", Integer, primary_key=True, autoincrement=False),
    required("seen_at", Double),
    required("away_from", Double),
    required("back_at", Double),
)
