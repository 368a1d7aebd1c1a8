"""Each result names the Python and package versions that ran it."""

import json
import platform
import sys
from importlib.metadata import distributions

import pytest
from packaging.utils import canonicalize_name

from evalfleet_core.model.packages import packages_digest
from evalfleet_workers.project.packages import installed

EVAL = """
import os
from evalfleet import Eval

def agent(number):
    if number and os.environ.get("DOWN"):
        raise ConnectionError
    return number

e = Eval("e", data=[dict(id=n, input=n, expected=n) for n in range(3)], task=agent)
"""


def install(folder, name, **files):
    (folder / name).mkdir(parents=True)
    for file, text in files.items():
        (folder / name / file).write_text(text)


def test_the_list_is_what_the_metadata_says():
    versions = {canonicalize_name(own.name): own.version for own in reversed(list(distributions()))}
    assert {name: own.partition(" ")[0] for name, own in installed().items()} == versions | {
        "python": platform.python_version()
    }


def test_the_first_on_the_path_counts_and_a_commit_is_part_of_a_version(tmp_path, monkeypatch):
    origin = json.dumps(
        {"url": "https://user:secret@example.test/a.git", "vcs_info": {"commit_id": "ab" * 20}}
    )
    install(tmp_path / "first", "My_Lib.core-1.0+local.dist-info", **{"direct_url.json": origin})
    install(tmp_path / "later", "my_lib_core-2.0.dist-info")
    install(tmp_path / "later", "old-0.3-py3.11.egg-info")
    install(tmp_path / "later", "developed.egg-info", **{"PKG-INFO": "Name: developed\nVersion: 4\n"})
    monkeypatch.setattr(
        sys, "path", [*sys.path, *(str(tmp_path / name) for name in ("first", "gone", "later"))]
    )
    versions = installed()
    assert [versions[name] for name in ("my-lib-core", "old", "developed")] == [
        "1.0+local (abababababab)",
        "0.3",
        "4",
    ]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_retry_after_an_upgrade_is_mixed_and_compare_lists_the_versions(request, project, tmp_path, store):
    if store == "postgres":
        project.env["EVALFLEET_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    install(tmp_path / "old", "shop_sdk-1.0.dist-info")
    install(tmp_path / "new", "shop_sdk-2.0.dist-info")
    old, new = ({"PYTHONPATH": tmp_path / name} for name in ("old", "new"))
    project.write("e.py", EVAL)

    first = project.json("run", "e.py", code=1, env=old | {"DOWN": "1"})
    assert "mixed" not in project.read("show", "latest", code=None).stdout
    report = project.run("retry", "latest", env=new).stdout
    digests = [result["packages"] for result in project.export()]

    assert "mixed: 2 trials with shop-sdk 2.0, 1 trial with shop-sdk 1.0" in report
    assert first["summary"]["packages"] == [{"digest": digests[0], "trials": 3, "differing": {}}]
    assert digests[0] != digests[1] == digests[2]

    project.run("rescore", "latest", "e.py", env=old)
    assert [result["packages"] for result in project.export()] == digests
    differences = project.read_json("compare", first["experiment_id"], "latest", code=None)["differences"]
    assert [row for row in differences if row["kind"] == "package"] == [
        {
            "kind": "package",
            "name": "shop-sdk",
            "change": "changed",
            "baseline": "1.0",
            "candidate": "1.0 or 2.0",
        }
    ]


def test_a_run_from_python_names_its_list_which_the_registry_gives_whole(registry, tmp_path, monkeypatch):
    from evalfleet import Eval

    monkeypatch.setenv("EVALFLEET_HOME", str(tmp_path / "store"))
    report = Eval("e", data=[{"input": 1}], task=str, scores=[]).run()

    [result] = registry.results(report.experiment_id)
    assert result["packages"] == packages_digest(installed())
    assert registry.call("GET", f"experiments/{report.experiment_id}/packages") == {
        result["packages"]: installed()
    }
