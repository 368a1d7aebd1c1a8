import pytest

from tests.support.outside_world import OutsideWorld


@pytest.fixture
def world(project, tmp_path):
    with OutsideWorld(tmp_path) as world:
        project.env |= world.env
        yield world
