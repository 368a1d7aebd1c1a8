import pytest


@pytest.fixture
def project(project, monkeypatch):
    """A project that is also this process's folder, so that `project.read` finds its files."""
    monkeypatch.chdir(project.root)
    return project
