"""Clusters and their hosts."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table("clusters", sa.Column("name", sa.Text, primary_key=True))
    op.create_table(
        "cluster_hosts",
        sa.Column("host", sa.Text, primary_key=True),
        sa.Column("cluster", sa.Text, sa.ForeignKey("clusters.name"), nullable=False, index=True),
    )
