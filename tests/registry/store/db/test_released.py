"""A store and a backup of the released version still read the same, and its unfinished runs resume."""

import gzip
import json
import re
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released")


def unpacked(name):
    return gzip.decompress((RELEASED / name).read_bytes())


@pytest.fixture(scope="module")
def outputs():
    return json.loads(unpacked("outputs.json.gz"))


def install(request, project, source):
    if source == "store":
        project.database.parent.mkdir()
        project.database.write_bytes(unpacked("registry.db.gz"))
        return
    if source == "backup in postgres":
        project.env["EVALFLEET_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    project.read("restore", RELEASED / "backup.gz")


def without_additions(now, released):
    """A later release may add keys to a document, and nothing else."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: without_additions(value, released[key]) for key, value in now.items() if key in released}
    if isinstance(now, list) and isinstance(released, list) and len(now) == len(released):
        return list(map(without_additions, now, released))
    return now


@pytest.mark.parametrize("source", ["store", "backup in sqlite", "backup in postgres"])
def test_the_commands_print_what_the_release_printed(request, project, outputs, source):
    install(request, project, source)
    assert len(outputs) == 6
    for experiment_id, released in outputs.items():
        now = {
            "show": project.read_json("show", experiment_id),
            "export": project.export(experiment_id),
            "trace": {case: project.read_json("trace", experiment_id, case) for case in released["trace"]},
        }
        assert without_additions(now, released) == released


@pytest.mark.parametrize("source", ["store", "backup in postgres"])
def test_a_completed_run_gets_its_verdict_from_its_pinned_gates(request, project, outputs, source):
    install(request, project, source)
    for listed in project.read_json("list"):
        released, verdict = outputs[listed["experiment_id"]]["show"], listed["verdict"]
        if released["status"] != "completed":
            assert verdict is None
            continue
        compared = released.get("comparison") or {"baseline": {"experiment_id": None}, "cases": {"paired": 0}}
        assert (verdict["result"] == "pass", verdict["gates"]) == (
            released.get("passed", True),
            released.get("gates", []),
        )
        assert verdict["baseline"] == compared["baseline"]["experiment_id"]
        assert verdict["compared_cases"] == compared["cases"]["paired"]


@pytest.mark.parametrize(
    ("source", "name", "done", "flags"),
    [
        ("store", "killed", 3, []),
        ("store", "capped", 2, ["--max-cost", 6]),
        ("backup in postgres", "killed", 3, []),
    ],
)
def test_an_unfinished_run_goes_on_with_the_present_scorers(
    request, project, outputs, tmp_path, source, name, done, flags
):
    install(request, project, source)
    [(experiment_id, released)] = [item for item in outputs.items() if item[1]["show"]["name"] == name]

    ended = project.run("resume", experiment_id, *flags, "--json", env={"CALLS": tmp_path / "calls"})

    resumed = ended.json
    assert re.search(f"{experiment_id} pinned exact_match.* goes on as a new experiment", ended.stderr)
    assert (resumed["status"], resumed["plan"]["source"]["experiment_id"]) == ("completed", experiment_id)
    assert resumed["summary"]["scores"]["exact_match"] == {"mean": 1, "count": 6}
    assert (resumed["summary"]["usage"]["cost_usd"], resumed["max_cost_usd"]) == (6, 6 if flags else None)
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(done, 6))
    results = project.export()
    assert [result["score_details"]["exact_match"]["scorer_version"] for result in results] == [2] * 6
    for key in ("output", "duration_s", "usage"):
        assert [result[key] for result in results[:done]] == [result[key] for result in released["export"]]
    assert without_additions(project.export(experiment_id), released["export"]) == released["export"]
    assert (
        project.read_json("show", experiment_id, code=None)["failure"]["continued_as"]
        == resumed["experiment_id"]
    )


def test_a_run_at_its_cap_stays_paused_and_a_continuation_is_found_by_its_source(request, project, outputs):
    install(request, project, "store")
    project.env["CALLS"] = project.root.parent / "calls"
    [capped] = [experiment_id for experiment_id, own in outputs.items() if own["show"]["name"] == "capped"]
    assert project.json("resume", capped, code=3)["experiment_id"] == capped
    continued = project.json("resume", capped, "--max-cost", 4, code=3)
    assert (continued["progress"]["done"], continued["plan"]["source"]["experiment_id"]) == (4, capped)
    assert project.json("resume", capped, "--max-cost", 6)["experiment_id"] == continued["experiment_id"]
    assert project.env["CALLS"].read_text().split() == ["2", "3", "4", "5"]


def test_a_retry_takes_the_present_scorers_and_has_its_baseline_rescored(request, project, outputs):
    install(request, project, "store")
    [source] = [own["show"] for own in outputs.values() if own["show"].get("comparison")]
    retried = project.json("retry", source["experiment_id"])
    baseline = project.read_json("show", retried["verdict"]["baseline"], code=None)
    assert baseline["plan"]["source"]["experiment_id"] == source["plan"]["gates"]["baseline"]
    assert baseline["scorers"] == retried["scorers"] != source["scorers"]
    assert (retried["verdict"]["result"], retried["summary"]["scores"]) == (
        "pass",
        source["summary"]["scores"],
    )


def test_the_files_are_small_and_name_no_machine():
    assert sum(path.stat().st_size for path in RELEASED.glob("*.gz")) < 300_000
    for path in RELEASED.glob("*.gz"):
        content = unpacked(path.name)
        assert not re.search(rb"/(tmp|home|root|usr|Users)/|site-packages", content)
        assert {host.strip(b"x") for host in re.findall(rb"([a-z]{2}):[0-9]+:[0-9a-f]{6}", content)} <= {b""}
