"""Alembic scripts. quantum.db.migrate runs them."""
