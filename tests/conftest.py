"""Fixtures over `tests.support`. Each cleans up after itself, and a failed test shows its processes' logs."""

import os
import signal
from contextlib import contextmanager

import pytest

from tests.support import SHARED, Fleet, Postgres, Process, Project, Redis, ServiceMissing, clean_env, warm

_LOG_TAIL = 3000
_ONLY_WITH_ALL = {
    "drill": "rehearses a crash, an outage, a migration or a deployment, or runs a benchmark or the manual",
    "framework": "runs a third party's agent framework, SDK or fuzzer",
    "browser": "drives Chromium",
}


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Skip every test that starts a command or a server."
    )
    parser.addoption("--all", action="store_true", help="Add the drills, the frameworks and the browser.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        left_out = {item for item in items if any(map(item.get_closest_marker, _ONLY_WITH_ALL))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    for mark, meaning in _ONLY_WITH_ALL.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")
    config.addinivalue_line(
        "markers", "cold: starts each command afresh, to see its start, its name or its memory"
    )
    Process.starter = warm.Starter(clean_env())
    config.add_cleanup(Process.starter.close)
    if config.getoption("quick"):
        config.option.reportchars = "fE"
        Process.start = lambda self: pytest.skip("--quick starts no command or server")
    # A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # So that a cancelled test run still ends the servers that it started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    folder = (getattr(item, "funcargs", None) or {}).get("tmp_path")
    if report.failed and folder:
        for log in sorted([*folder.rglob("*.out"), *folder.rglob("*.err")]):
            if text := log.read_text(errors="replace"):
                report.sections.append((str(log.relative_to(folder)), text[-_LOG_TAIL:]))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    starter = Process.starter
    Process.starter = None if item.get_closest_marker("cold") else starter
    try:
        return (yield)
    finally:
        Process.starter = starter


def _unavailable(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}, and CI may not skip for that.", pytrace=False)
    pytest.skip(reason)


@contextmanager
def _installed():
    try:
        yield
    except ServiceMissing as missing:
        _unavailable(str(missing))


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not SHARED.is_dir():
        _unavailable("The reference data in ../shared is absent")
    return SHARED


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def redis_server(tmp_path):
    with _installed(), Redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with _installed(), Postgres(tmp_path_factory.mktemp("postgres") / "server") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database, as `postgresql://...`."""
    with postgres_server.database() as url:
        yield url


@pytest.fixture
def lease_s():
    """The fleet's lease time, or None for the default. A module whose tests wait for leases overrides it."""


@pytest.fixture
def fleet(request, tmp_path, project, lease_s):
    """Redis and a registry, which `project` then uses. Add workers with `fleet.add_worker()`.

    The store is SQLite, or PostgreSQL with `@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)`.
    """
    on_postgres = getattr(request, "param", "sqlite") == "postgres"
    database_url = request.getfixturevalue("postgres_url") if on_postgres else None
    with _installed(), Fleet(tmp_path / "fleet", database_url, lease_s) as fleet:
        project.env |= fleet.env
        yield fleet
