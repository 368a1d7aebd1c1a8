"""A served registry on each database, which tests share by each working in a workspace of its own."""

import pytest

from tests.support import Serve
from tests.support.outside import Client, atlanai_python

API_KEY = "protocol-test-key"


@pytest.fixture(scope="session")
def served_on_sqlite(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("served") / "registry", env={"EVALFLEET_API_KEY": API_KEY}) as served:
        yield served


@pytest.fixture(scope="session")
def served_on_postgres(tmp_path_factory, postgres_server):
    with postgres_server.database() as url:
        env = {"EVALFLEET_API_KEY": API_KEY, "EVALFLEET_DATABASE_URL": url}
        with Serve(tmp_path_factory.mktemp("served") / "registry", env=env) as served:
            yield served


@pytest.fixture(params=["sqlite", "postgres"])
def served(request):
    """A test with no SQL at stake names one database: `parametrize("served", ["sqlite"], indirect=True)`."""
    return request.getfixturevalue(f"served_on_{request.param}")


@pytest.fixture
def client(served):
    with Client(served.url, API_KEY) as client:
        yield client


@pytest.fixture(scope="session")
def atlanai():
    return atlanai_python()
