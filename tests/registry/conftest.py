"""A test of the registry runs on SQLite and on PostgreSQL, unless it parametrizes `database_url` itself."""

import pytest

from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """An empty database."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
def registry(database_url, tmp_path):
    """A client of a registry that is served from this process."""
    with connect(Settings(home=tmp_path, database_url=database_url)) as registry:
        yield registry
