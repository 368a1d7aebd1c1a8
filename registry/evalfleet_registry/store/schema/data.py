"""Cases, and where they come from."""

from sqlalchemy import Column, Double, ForeignKey, Index, Integer, Table, Text, UniqueConstraint

from evalfleet_registry.store.schema.base import Json, artifact, experiment_key, metadata

# A case has either a body of its own, or points at a record's version.
cases = Table(
    "cases",
    metadata,
    experiment_key(),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("body", Text),  # a CaseBody
    Column("record_version_key", Integer),
    UniqueConstraint("experiment_key", "case_id"),
)

datasets = Table(
    "datasets",
    metadata,
    *artifact(),
    Column("input_key", Json, nullable=False),
    Column("extra", Json),
    Column("version", Integer, nullable=False),  # counts changes to the two columns above
    Column("revision", Integer, nullable=False),  # counts those, and changes to its records
    Column("record_count", Integer, nullable=False),
)

dataset_versions = Table(
    "dataset_versions",
    metadata,
    Column("dataset_key", ForeignKey("datasets.key"), primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("live_from", Integer, nullable=False),
    Column("input_key", Json, nullable=False),
    Column("extra", Json),
    Column("created_at", Double, nullable=False),
)

records = Table(
    "records",
    metadata,
    *artifact(),
    Column("dataset_key", Integer, nullable=False),
    Column("alias", Text, nullable=False),  # the id it had in a pushed file, or else its own id
    Column("source_kind", Text, nullable=False),
    Column("source_ref", Json),
    UniqueConstraint("dataset_key", "alias"),
)

# A row is live at the revisions from `live_from` up to, and without, `live_until`. Nothing else in it ever
# changes. A new `input_key` makes a record another case, so it adds a row with the same `version`.
record_versions = Table(
    "record_versions",
    metadata,
    Column("key", Integer, primary_key=True),
    Column("dataset_key", Integer, nullable=False),
    Column("record_key", Integer, nullable=False),
    Column("version", Integer, nullable=False),
    Column("live_from", Integer, nullable=False),
    Column("live_until", Integer),
    Column("created_at", Double, nullable=False),
    Column("input_key", Json, nullable=False),
    Column("label", Json),
    Column("body", Text),  # a CaseBody, unless the input lacks `input_key`
    Column("content", Json),  # the protocol's form, where it does not follow from the body
    Index(None, "dataset_key", "record_key", "live_from", unique=True),
)

# A file's cases wait here until all have arrived, and then enter the dataset as one revision.
staged_records = Table(
    "staged_records",
    metadata,
    Column("push_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("alias", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("body", Text, nullable=False),
    UniqueConstraint("push_id", "alias"),
)

pushes = Table(
    "pushes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace_id", Text, nullable=False),
    Column("dataset_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("outcome", Json),  # kept, so that a repeated request gets the same answer
)
