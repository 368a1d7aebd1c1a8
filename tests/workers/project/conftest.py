import pytest

from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect


@pytest.fixture
def registry(tmp_path):
    """A client of a registry that is served from this process."""
    with connect(Settings(home=tmp_path / "store")) as registry:
        yield registry
