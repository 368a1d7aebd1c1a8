"""A served registry on each database, which tests share by each working in a workspace of its own."""

from contextlib import ExitStack

import pytest

from tests.support import Serve
from tests.support.outside import Client, atlanai_python

API_KEY = "protocol-test-key"


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def served(request, tmp_path_factory):
    with ExitStack() as stack:
        env = {"EVALFLEET_API_KEY": API_KEY}
        if request.param == "postgres":
            postgres = request.getfixturevalue("postgres_server")
            env["EVALFLEET_DATABASE_URL"] = stack.enter_context(postgres.database())
        yield stack.enter_context(Serve(tmp_path_factory.mktemp("served") / "registry", env=env))


@pytest.fixture
def client(served):
    with Client(served.url, API_KEY) as client:
        yield client


@pytest.fixture(scope="session")
def atlanai():
    return atlanai_python()
