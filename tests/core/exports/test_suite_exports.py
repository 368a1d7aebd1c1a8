"""A suite's exports, read back with a real parser."""

import csv
import io
from xml.etree import ElementTree

import pytest

from evalfleet_core.exports import FORMATS, csv_text, junit_text
from evalfleet_core.exports.members import Member
from tests.support.processes import strict_json
from tests.support.suites import Arm, board_of, right

ODD = '=é<&",\x1b'
ARMS = [
    Arm("a", right(3, of=3), 0.5),
    Arm(ODD, right(1, of=3), 1.0, gates={"min_scores": {"right": 0.8}}),
    Arm("a", right(1, of=1), name="other", status="running"),
]


def exported(name, arms=ARMS):
    members = [Member(arm.experiment, iter(arm.results)) for arm in arms]
    return "".join(FORMATS[name].write_suite({"suite_id": "suite_1"}, members))


def table(text):
    assert text.startswith("\ufeff")
    return list(csv.DictReader(io.StringIO(text[1:], newline=""), strict=True))


def test_each_result_says_whose_it_is():
    lines = [strict_json(line) for line in exported("jsonl").splitlines()]
    assert [(line["experiment_id"], line["name"], line["arm"], line["case_id"]) for line in lines] == [
        (arm.experiment["experiment_id"], arm.experiment["name"], arm.experiment["config"], one["case_id"])
        for arm in ARMS
        for one in arm.results
    ]
    assert strict_json(exported("json")) == {"suite_id": "suite_1", "results": lines}
    rows = table(exported("csv"))
    assert [(row["name"], row["arm:model"], row["score:right"]) for row in rows[2::2]] == [
        ("shop", "a", "1.0"),
        ("shop", "'=é<&\",\\x1b", "0.0"),
        ("other", "a", "1.0"),
    ]


def test_junit_has_a_testsuite_for_each_experiment_with_its_own_verdict():
    root = ElementTree.fromstring(exported("junit"))
    assert [root.get(key) for key in ("name", "tests", "failures", "errors")] == ["suite_1", "9", "3", "1"]
    assert {one.get("name"): [case.get("name") for case in one.iter("testcase")] for one in root} == {
        "shop [model=a]": ["c0", "c1", "c2"],
        'shop [model==é<&",\\x1b]': ["c0", "c1", "c2", "[the verdict]"],
        "other [model=a]": ["c0", "[the experiment completed]"],
    }
    assert all(case.get("classname") == one.get("name") for one in root for case in one.iter("testcase"))


def test_junits_room_is_for_the_whole_file_and_a_late_failure_comes_before_an_early_pass(monkeypatch):
    monkeypatch.setattr(junit_text, "MAX_BYTES", 20_000)
    text = exported("junit", [Arm("a", right(400, of=400)), Arm("b", right(400, of=410))])
    assert len(text.encode()) < 22_000
    assert [one.get("failures") for one in ElementTree.fromstring(text)] == ["0", "10"]


def test_the_leaderboard_has_a_row_for_each_experiment():
    best, worse, running = table("".join(csv_text.write_leaderboard(board_of(*ARMS))))
    wanted = {"arm:model": "a", "score:right": "1.0", "rank:right": "1", "cost_per_trial_usd": "0.5"}
    assert wanted.items() <= best.items()
    assert (best["frontier:right"], worse["frontier:right"]) == ("true", "false")
    assert (worse["verdict"], worse["arm:model"][:2]) == ("regression", "'=")
    assert (float(best["ci95_low:right"]), best["ci95_high:right"]) == (
        pytest.approx(0.4385, abs=1e-4),
        "1.0",
    )
    assert (running["status"], running["rank:right"]) == ("running", "")
