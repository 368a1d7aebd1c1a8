"""`environment=`: its order, its failures, and what scorers see of it."""

import contextlib
import dataclasses
import pickle
import sys

import pytest

from evalfleet import Case, Eval, InputError
from evalfleet._declare.case import placed
from evalfleet._world.folders import TrialFolder
from evalfleet._world.world import World

EVAL = "stages"
ONCE = ["up", "agent", "scorer", "down"]
WHOLE = {"env": 1, "folder": 1, "seeded": 1, "child": 1}


@pytest.mark.parametrize("case_id", ["plain", "async", "manager", "slow", "error", "messy"])
def test_scorers_see_the_world_between_its_set_up_and_its_tear_down(ran, case_id):
    assert ran.calls(case_id) == ONCE
    assert ran.rows[case_id]["scores"] == WHOLE
    assert ran.rows[case_id]["outcome"] == ("error" if case_id == "error" else "ok")


def test_a_plain_value_is_an_environment_with_no_tear_down(ran):
    assert (ran.calls("value"), ran.rows["value"]["scores"]) == (ONCE[:3], WHOLE)


def test_the_set_up_is_not_the_agents_time(ran):
    spans = {span["name"]: span for span in ran.read_json("trace", "latest", "slow")["spans"]}
    assert spans["eval.set_up"]["end_ns"] <= spans["eval.task"]["start_ns"]
    assert spans["scorer.state"]["end_ns"] <= spans["eval.tear_down"]["start_ns"]
    assert (
        ran.rows["slow"]["duration_s"]
        < 2
        < (spans["eval.set_up"]["end_ns"] - spans["eval.set_up"]["start_ns"]) / 1e9
    )


def test_the_deadline_ends_the_agents_processes_and_not_the_environments(ran):
    assert (ran.rows["timeout"]["outcome"], ran.calls("timeout")) == ("timeout", ONCE)
    assert ran.rows["timeout"]["scores"] == WHOLE | {"child": 0}


def test_each_try_has_a_new_world(ran):
    assert ran.calls("retried") == ["up", "agent", "down", *ONCE]
    assert ran.calls("flaky") == ["up", *ONCE]
    assert [ran.rows[case_id]["scores"] for case_id in ("retried", "flaky", "stuck")] == [WHOLE] * 3


def test_a_set_up_that_keeps_failing_loses_its_trial(ran):
    broken, blocked = ran.rows["broken"], ran.rows["blocked"]
    assert (ran.calls("broken"), ran.calls("blocked")) == (["up"] * 3, ["up"])
    assert broken["error"] == "The environment's set-up failed 3 times. OSError: no database"
    assert "stages.py" in broken["traceback"]
    assert [block["destination"] for block in blocked["blocks"]] == ["POST http://127.0.0.1:9/orders"]
    assert (broken["outcome"], blocked["outcome"], broken["scorer_errors"]) == ("lost", "lost", {})
    assert (ran.summary["stats"]["env"]["lost"], broken["counted"]["env"]) == (2, None)


def test_a_failed_tear_down_is_reported_and_changes_no_score(ran):
    assert ran.rows["messy"]["teardown_error"] == "ValueError: still in use"
    assert ran.summary["failed_teardowns"] == 1
    assert "1 failed" in ran.read("show", "latest", code=None).stdout


def test_nothing_is_left(ran):
    assert ran.leftovers() == []


def test_crashes_retries_and_rescores(world):
    first = world.json("run", "stages.py:crashes", "--concurrency", 1, code=None)["experiment_id"]
    rows = world.results()
    assert world.calls("scorer-crash") == [*ONCE[:3], *ONCE]
    assert rows["scorer-crash"]["scores"] == WHOLE
    assert (rows["crash"]["outcome"], rows["crash"]["scorer_errors"]) == (
        "crashed",
        {"state": "The scorer reads env, which ended with the agent's process."},
    )
    assert (rows["set-up-crash"]["outcome"], rows["set-up-crash"]["error"]) == (
        "lost",
        "The set-up's process exited with code 5.",
    )

    refusal = world.run("rescore", first, "stages.py:crashes", code=2).stderr
    assert "cannot run the scorer 'state'" in " ".join(refusal.split())
    world.write("peek.py", PEEK)
    world.run("rescore", first, "peek.py", code=None)
    row = world.results()["scorer-crash"]
    assert row["scores"] == {"only_data": 1}
    assert [error.split(",")[0] for error in row["scorer_errors"].values()] == [
        f"The scorer reads {what}" for what in ("case.state", "case.workdir")
    ]

    world.run("retry", first, code=None)
    assert world.calls("scorer-error") == ONCE * 2
    assert world.results()["scorer-error"]["scores"] == WHOLE
    assert world.leftovers() == []


PEEK = """
    from evalfleet import Eval

    def careless(case):
        try:
            return case.state.get("seeded", False)
        except Exception:
            return False

    def only_data(case):
        return case.id == case.input

    def reads_files(case):
        return case.workdir.exists()

    import stages
    peek = Eval("stages", data=stages.crashes.data, task=str, scores=[careless, only_data, reads_files])
"""


@pytest.mark.parametrize("how", ["interrupt", "interrupt Eval.run", "cancel"])
def test_a_stopped_run_tears_down(world, how):
    if how == "interrupt Eval.run":
        running = world.start("-c", "import stages; stages.waiting.run()", program=sys.executable)
    else:
        running = world.start("run", "stages.py:waiting")
    running.wait_until(lambda: "agent" in world.calls("wait-1") and "agent" in world.calls("wait-2"))
    if how == "cancel":
        world.run("cancel", "latest")
    else:
        running.interrupt()
    running.wait()

    assert world.calls("wait-1") == world.calls("wait-2") == ["up", "agent", "down"]
    assert world.leftovers() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "shop.db"}, "must be a function of the case"),
        ({"environment": contextlib.nullcontext()}, "so that each trial gets its own"),
        ({"environment": lambda: None}, r"called as environment\(case\)"),
        ({"scores": [lambda env: 1]}, "the eval has no environment="),
        ({"environment_timeout_s": 0}, "environment_timeout_s must be"),
    ],
)
def test_a_mistake_is_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        Eval("e", data=[], task=str, **options)


def test_a_case_that_is_not_running_has_no_folder():
    with pytest.raises(InputError, match=r"Only the case that a running trial is given has case.workdir"):
        _ = Case(1).workdir


def test_a_case_takes_its_folder_and_state_to_another_process_and_leaves_its_env(tmp_path):
    case = placed(Case(1), World(TrialFolder(tmp_path), env=(line for line in ())), {"seen": 1})
    sent = pickle.loads(pickle.dumps(case))

    assert (sent, sent.workdir, sent.state) == (case, case.workdir, {"seen": 1})
    assert "_world" not in dataclasses.asdict(case)
    with pytest.raises(InputError, match="stays in the trial's own process"):
        _ = sent.env


def test_later_trials_can_share_what_a_plain_one_started_and_a_deadline_ends_only_its_own(world):
    world.python("-c", "import sharing; sharing.main.run(concurrency=1)")

    rows = world.results()
    assert (rows["hang"]["outcome"], rows["look"]["output"]) == ("timeout", {"start": None, "hang": -9})
    assert world.leftovers() == []
