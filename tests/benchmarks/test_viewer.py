"""The viewer's benchmark, small."""

import json

import pytest

from tests.conftest import _installed

pytestmark = pytest.mark.browser


def test_every_page_answers_and_has_its_row(tmp_path, capsys):
    from benchmarks import viewer

    with _installed():
        viewer.main(["--trials", "30", "--home", str(tmp_path)])
    table = capsys.readouterr().out
    ids = json.loads((tmp_path / "viewer-benchmark.json").read_text())
    assert all(f"| {name} | " in table for name in viewer.addresses(ids, "any"))
    assert table.count("| Trial of 3,000 spans | ") == 2


def test_a_folder_that_it_did_not_fill_is_left_alone(tmp_path, capsys):
    from benchmarks import viewer

    (tmp_path / "registry.db").touch()
    with pytest.raises(SystemExit):
        viewer.main(["--home", str(tmp_path)])
    assert "did not fill it" in capsys.readouterr().err
