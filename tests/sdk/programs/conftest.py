import pytest

from tests.support.outside_world import OutsideWorld


@pytest.fixture
def world(project, tmp_path):
    """Loopback stand-ins, and a home folder of the test's own with a file planted in it."""
    (home := tmp_path / "home").mkdir()
    (home / "planted.txt").write_text("planted")
    with OutsideWorld(tmp_path) as world:
        project.env |= world.env | {"HOME": home, "OPENAI_API_KEY": None, "ANTHROPIC_API_KEY": None}
        project.env |= {"OPENAI_BASE_URL": None, "ANTHROPIC_BASE_URL": None}
        yield world
