"""Opening a store, and bringing it to this release's schema."""

from pathlib import Path

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from evalfleet.errors import InputError, RegistryUnavailable
from evalfleet_registry.store.database import Database

MIGRATIONS = Path(__file__).parent / "migrations"


def open_store(url: str) -> Database:
    """Connect, and create or upgrade the tables. A store from a newer release is refused, untouched."""
    database = Database(url)
    try:
        if database.file:
            database.file.parent.mkdir(parents=True, exist_ok=True)
        with database.read() as conn:
            found = _revision(conn)
        known = revisions()
        if found is not None and found not in known:
            raise InputError(
                f"The store at {database.location} was written by a newer evalfleet (format {found}; "
                f"this one reads up to {known[-1]}). Upgrade evalfleet. The store was not changed."
            )
        if found != known[-1]:
            with database.alter() as conn:
                upgrade(conn)
    except (DBAPIError, OSError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise RegistryUnavailable(f"Cannot open the store at {database.location}: {cause}") from None
    return database


def revisions() -> list[str]:
    """Oldest first. Read from the files' names, so that opening a current store need not import Alembic."""
    return sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def upgrade(conn: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def _revision(conn: Connection) -> str | None:
    if not inspect(conn).has_table("alembic_version"):
        return None
    return conn.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
