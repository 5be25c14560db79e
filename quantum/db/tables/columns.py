"""What the tables have in common."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    MetaData,
    Text,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# Compared bytewise on both databases, so that they sort and page alike whatever the locale.
String = Text().with_variant(Text(collation="C"), "postgresql")


def required(name: str, kind: Any = String, *constraints: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False, **options)


def owned() -> list[Column[Any]]:
    return [
        required("id", primary_key=True),
        required("project_id", index=True),
        required("name"),
        required("description"),
        required("tags", JSON),
        required("created_at"),
        required("updated_at"),
        required("revision_number", BigInteger),
    ]
