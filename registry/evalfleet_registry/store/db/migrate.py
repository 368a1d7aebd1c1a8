"""Opening a store, and bringing it to this release's schema."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, MetaData, Table, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from evalfleet_core.base.errors import InputError, RegistryUnavailable
from evalfleet_core.base.settings import DEFAULT_LEASE_S, Settings
from evalfleet_registry.store.db.database import Database, DiskFull
from evalfleet_registry.store.schema import cases, metadata, results, traces

MIGRATIONS = Path(__file__).parents[1] / "migrations"
VERSION_TABLE = "alembic_version"
_STATISTICS_TARGETS = {cases: 20, results: 5, traces: 5}
"""PostgreSQL's ANALYZE holds 300 whole rows in memory for each unit of a table's highest target, by default 100.
Cases are narrow, and a claim's plan depends on a new experiment's being in the sample. A migration that adds a column
to these tables must set its target too."""


def open_store(url: str, lease_s: float = DEFAULT_LEASE_S) -> Database:
    """Connect, and create or upgrade the tables. A store from a newer release is refused, untouched."""
    database = Database(url, lease_s)
    try:
        if database.file:
            database.file.parent.mkdir(parents=True, exist_ok=True)
        bring_up_to_date(database)
    except (DBAPIError, OSError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise RegistryUnavailable(f"Cannot open the store at {database.location}: {cause}") from None
    return database


@contextmanager
def opened_as_it_is(url: str, *, must_exist: bool) -> Iterator[Database]:
    """Open a store without creating or migrating anything, for a command that works on the database itself."""
    with closing(Database(url)) as database:
        try:
            if must_exist and not _exists(database):
                raise InputError(
                    f"There is no store at {database.location}. Set EVALFLEET_HOME or EVALFLEET_DATABASE_URL."
                )
            yield database
        except DiskFull as error:
            raise RegistryUnavailable(str(error)) from None
        except (DBAPIError, database.engine.dialect.loaded_dbapi.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise RegistryUnavailable(f"Cannot use the store at {database.location}: {cause}") from None


def hide_from_git(settings: Settings) -> None:
    """Have Git ignore the default home, which is inside the user's project and must exist."""
    if settings.database_url is None and settings.home.name == ".evalfleet":
        (settings.home / ".gitignore").write_text("*\n")


def bring_up_to_date(database: Database) -> None:
    with database.read() as conn:
        found = revision_of(database, conn)
    if found != revisions()[-1]:
        with database.alter() as conn:
            # Asked again, since another process may have held the lock first.
            if inspect(conn).has_table(VERSION_TABLE):
                upgrade(conn)
            else:
                _create(conn)


def _create(conn: Connection) -> None:
    """Create what the migrations would make of an empty store, without the cost of importing Alembic."""
    metadata.create_all(conn, checkfirst=False)
    if conn.dialect.name == "postgresql":
        for table, target in _STATISTICS_TARGETS.items():
            changes = ", ".join(f'ALTER "{column.name}" SET STATISTICS {target}' for column in table.columns)
            conn.exec_driver_sql(f"ALTER TABLE {table.name} {changes}")
    key = f"CONSTRAINT {VERSION_TABLE}_pkc PRIMARY KEY (version_num)"
    conn.exec_driver_sql(f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) NOT NULL, {key})")
    conn.exec_driver_sql(f"INSERT INTO {VERSION_TABLE} VALUES ('{revisions()[-1]}')")


def revisions() -> list[str]:
    """List the revisions, oldest first, from the files' names, so that a current store opens without Alembic."""
    return sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def revision_of(database: Database, conn: Connection) -> str | None:
    """Return the store's revision, or None if it has no tables yet. A newer release's store is refused."""
    if not inspect(conn).has_table(VERSION_TABLE):
        return None
    found: str | None = conn.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    known = revisions()
    if found is not None and found not in known:
        raise InputError(
            f"The store at {database.location} was written by a newer evalfleet (format {found}; "
            f"this one reads up to {known[-1]}). Upgrade evalfleet. The store was not changed."
        )
    return found


def upgrade(conn: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)


def tables_at(conn: Connection, revision: str) -> list[Table]:
    """Return the tables of a store at `revision`, each after those it refers to, with their values as stored.

    Their names come from replaying the migrations in memory, since the database may hold others' tables too.
    """
    scratch = create_engine("sqlite://")
    with scratch.begin() as replay:
        upgrade(replay, revision)
        names = set(inspect(replay).get_table_names()) - {VERSION_TABLE}
    scratch.dispose()
    if missing := names - set(inspect(conn).get_table_names()):
        raise InputError(f"The store is at format {revision}, but lacks its table {min(missing)}.")
    found = MetaData()
    found.reflect(conn, only=sorted(names))
    return found.sorted_tables


def _exists(database: Database) -> bool:
    if database.file and not database.file.exists():
        return False
    with database.read() as conn:
        return revision_of(database, conn) is not None
