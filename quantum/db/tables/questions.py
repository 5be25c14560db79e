"""What hosts are being asked. A row lasts for seconds: see quantum.core.why.questions."""

from sqlalchemy import JSON, Column, Double, Table

from quantum.db.tables.columns import metadata, required

questions = Table(
    "questions",
    metadata,
    required("id", primary_key=True),
    required("host", primary_key=True),
    required("project_id"),
    required("question", JSON),
    required("asked_at", Double),
    required("expires_at", Double),
    Column("answer", JSON),
    Column("answered_at", Double),
)
