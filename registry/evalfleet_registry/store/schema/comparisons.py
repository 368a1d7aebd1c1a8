"""What comparing two ended experiments found. Any row can be derived again."""

from sqlalchemy import Column, Integer, Table, Text

from evalfleet_registry.store.schema.base import Json, metadata

comparisons = Table(
    "comparisons",
    metadata,
    Column("baseline_key", Integer, primary_key=True, autoincrement=False),
    Column("candidate_key", Integer, primary_key=True, autoincrement=False),
    Column("form", Text, primary_key=True),  # a release reads only what it wrote
    Column("findings", Json, nullable=False),
)
