"""Chromium, and pages of it that fail their test on a script error, a blocked resource or a request elsewhere."""

from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from evalfleet_registry.viewer.comparison import reading
from evalfleet_registry.viewer.experiment import page as experiment_page
from evalfleet_registry.viewer.home import page as home_page
from evalfleet_registry.viewer.suite import page as suite_page
from tests.conftest import _installed
from tests.support.browser import chromium, viewing
from tests.support.project import Project
from tests.support.story import tell


@pytest.fixture(autouse=True)
def _whole_pages(monkeypatch):
    """A page that is late shows what it has read so far. That must not depend on how busy the machine is."""
    for module, name in [
        (experiment_page, "_TABLE_S"),
        (experiment_page, "_FIGURES_S"),
        (home_page, "_JUDGING_S"),
        (reading, "_WAIT_S"),
        (suite_page, "_WAIT_S"),
    ]:
        monkeypatch.setattr(module, name, 20)


@pytest.fixture(scope="session")
def _told(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    with Project(folder) as project:
        yield tell(project, f"sqlite:///{folder / 'store.db'}")


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def story(request, _told, tmp_path_factory):
    """The store of `tests.support.story` with its viewer, and its copy in PostgreSQL. Change nothing in either."""
    with ExitStack() as stack:
        told = _told
        if request.param == "postgres":
            store = stack.enter_context(request.getfixturevalue("postgres_server").database())
            project = stack.enter_context(Project(tmp_path_factory.mktemp("story")))
            project.env["EVALFLEET_DATABASE_URL"] = store
            told.project.read("backup", backup := str(project.root / "store.backup"))
            project.read("restore", backup)
            told = told._replace(project=project, store=store)
        yield told._replace(url=stack.enter_context(viewing(told.store)))


@pytest.fixture(scope="module")
def browser():
    # Playwright keeps an event loop running on this thread, which other modules' asyncio.run() would refuse.
    with _installed(), chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    faults = []

    def on_console(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def on_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", "localhost"):
            faults.append(f"A request for {request.url}")

    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(f"A dialog: {dialog.message}"), dialog.dismiss()))
        yield page
    assert not faults


@pytest.fixture
def expect():
    """Playwright's, which a run without the browser tests then never imports."""
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect
