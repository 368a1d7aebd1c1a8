"""What the tables have in common."""

import json
from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    Dialect,
    Double,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from evalfleet_core.base.values import to_json

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


class Json(TypeDecorator[Any]):
    """A column of JSON as ASCII text. PostgreSQL's types would refuse NUL and lone surrogates, and reorder keys."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else to_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


def artifact() -> list[Any]:
    """Return the columns of every named thing in a workspace. `envelope` holds an outside harness's labels."""
    return [
        Column("key", Integer, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("workspace_id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("envelope", Json),
        Column("archived", Boolean, nullable=False, default=False),
        Column("created_at", Double, nullable=False),
        Column("updated_at", Double, nullable=False),
        UniqueConstraint("workspace_id", "name"),
    ]


def experiment_key() -> Column[int]:
    # No foreign key: checking one for each of an experiment's millions of rows costs more than writing it.
    return Column("experiment_key", Integer, primary_key=True, autoincrement=False)
