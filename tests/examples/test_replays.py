"""Public benchmarks, replayed through `evalfleet run`, give their published figures."""

import json
import shutil

import pytest

from tests.support import REPLAYS


@pytest.fixture
def gsm8k(project, shared):
    """Sets the replay up in the project, and gives the recorded rows."""
    path = shared / "data/gsm8k/example_model_solutions.jsonl"
    shutil.copy(REPLAYS / "gsm8k_replay.py", project.root)
    project.env["GSM8K_FILE"] = path
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def check_gsm8k(project, report, recorded):
    assert report["status"] == "completed"
    assert report["progress"] == {"done": 1319, "total": 1319}
    summary = report["summary"]
    assert summary["outcomes"] == {"ok": 1319}
    assert summary["stats"]["exact_match"]["value"] == pytest.approx(742 / 1319)
    assert summary["usage"]["tool_calls"] == 4240

    results = project.export()
    assert [(result["input"], result["scores"]["exact_match"]) for result in results] == [
        (row["question"], row["175b_verification"]["is_correct"]) for row in recorded
    ]
    assert sum(len(result["tool_calls"]) for result in results) == 4240
    assert len({result["trace_id"] for result in results} - {None}) == 1319

    busiest = max(results, key=lambda result: len(result["tool_calls"]))
    trace = project.read_json("trace", "latest", busiest["case_id"])
    assert trace["trace_id"] == busiest["trace_id"]
    assert sum("calculator" in span["name"] for span in trace["spans"]) == len(busiest["tool_calls"])


def check_leaderboard(rows, recorded):
    scores = {row["arm"]["column"]: row["scores"]["exact_match"] for row in rows}
    assert [(column, own["rank"], round(own["value"] * 1319)) for column, own in scores.items()] == [
        ("175b_verification", 1, 742),
        ("6b_verification", 2, 515),
        ("175b_finetuning", 3, 458),
        ("6b_finetuning", 4, 286),
    ]
    for column, own in scores.items():
        assert own["value"] == pytest.approx(sum(row[column]["is_correct"] for row in recorded) / 1319)
    assert [own["tied_with_best"] for own in scores.values()] == [True, False, False, False]
    # This pair's McNemar p-value is the second smallest in a family of six.
    assert scores["175b_finetuning"]["adjusted_p_value"] == pytest.approx(5 * 2.891e-45, rel=1e-3, abs=0)


@pytest.mark.drill
def test_gsm8k_swept_over_its_four_models_and_one_against_another(project, gsm8k):
    sweep = "column=175b_finetuning,175b_verification,6b_finetuning,6b_verification"
    suite = project.json("run", "gsm8k_replay.py", "--sweep", sweep, timeout_s=300)
    check_leaderboard(suite["leaderboard"], gsm8k)

    weaker = suite["experiments"][0]["experiment_id"]
    report = project.json("run", "gsm8k_replay.py", "--baseline", weaker)
    check_gsm8k(project, report, gsm8k)

    assert (report["comparison"]["baseline"]["experiment_id"], report["passed"]) == (weaker, True)
    row = report["comparison"]["scores"]["exact_match"]
    assert (row["baseline"], row["candidate"]) == pytest.approx((458 / 1319, 742 / 1319))
    assert (row["pairs"], row["improved"], row["regressed"], row["test"]) == (1319, 360, 76, "mcnemar")
    assert (row["delta"], row["stderr"]) == pytest.approx((0.215315, 0.014684), abs=1e-6)
    assert row["p_value"] == pytest.approx(2.891e-45, rel=1e-3, abs=0)

    reverse = project.json("compare", "latest", weaker, code=1)
    assert reverse["verdict"] == "regression"
    assert (reverse["cases"]["regressed"]["count"], len(reverse["cases"]["regressed"]["items"])) == (360, 100)
    assert [(d["name"], d["candidate"]) for d in reverse["differences"]] == [("column", "175b_finetuning")]


@pytest.mark.drill
def test_gsm8k_on_redis_with_two_workers(project, gsm8k, fleet):
    project.write(
        "watched.py",
        """
        import os
        import gsm8k_replay, probe
        from evalfleet import Eval

        def replay(question, case):
            probe.log(os.environ["WORKER_NAME"])
            probe.wait_at()
            return gsm8k_replay.replay(question, case)

        watched = Eval("gsm8k", data=gsm8k_replay.cases, task=replay, config={"column": "175b_verification"})
        """,
    )
    for name in "ab":
        fleet.add_worker(concurrency=16, env={"WORKER_NAME": name})
    run = project.start("run", "watched.py:watched", "--json")
    run.wait_until(lambda: set(project.calls()) == {"a", "b"}, "both workers had a trial")
    project.open_gate()

    check_gsm8k(project, run.wait().expect(0).json, gsm8k)
    assert len(project.calls()) == 1319
    assert not project.database.exists()


@pytest.mark.drill
def test_tau_bench_with_its_writes_stubbed(project, shared, tmp_path):
    shutil.copy(REPLAYS / "tau_replay.py", project.root)
    side_effects = tmp_path / "side-effects"
    project.env |= {
        "TAU_FILE": shared / "data/tau-bench/gpt-4o-airline.json",
        "TAU_SIDE_EFFECTS": side_effects,
    }

    summary = project.json("run", "tau_replay.py")["summary"]

    assert not side_effects.exists()
    assert summary["outcomes"] == {"ok": 200}
    assert summary["usage"]["tool_calls"] == 1164
    reward = summary["stats"]["reward"]
    assert reward["value"] == pytest.approx(0.420)
    assert reward["stderr"] == pytest.approx(0.052216, abs=1e-6)
    assert reward["pass_hat_k"] == pytest.approx({"1": 0.42, "2": 0.273333, "3": 0.22, "4": 0.2}, abs=1e-6)
    assert reward["pass_at_k"] == pytest.approx({"1": 0.42, "2": 0.566667, "3": 0.66, "4": 0.72}, abs=1e-6)

    results = project.export()
    assert [(r["case_id"], r["trial"]) for r in results] == [(str(n), k) for n in range(50) for k in range(4)]
    calls = [call for result in results for call in result["tool_calls"]]
    assert len(calls) == 1164
    writes = ("book_", "cancel_", "update_", "send_")
    assert all(call["stubbed"] == call["name"].startswith(writes) for call in calls)
    assert sum(call["result"].startswith("Error") for call in calls) == 73
    # Where no call is expected, the scorer abstains; the reference figure counts those runs as matches.
    assert sum(result["scores"].get("tool_arguments") in (1, None) for result in results) == 76

    def matching(name):
        return [result for result in results if result["scores"].get(name) == 1]

    assert len(matching("trajectory:exact")) == 12
    assert len(matching("trajectory:in_order")) == len(matching("trajectory:subset")) == 76
    assert sum(not result["expected"]["tools"] for result in matching("trajectory:subset")) == 28
    assert len(matching("trajectory:subset:names")) == 114
    assert len(matching("argument_credit")) == 76 - 28


@pytest.mark.drill
def test_two_trials_of_one_tau_bench_agent_pass_the_gate_in_both_directions(project, shared):
    shutil.copy(REPLAYS / "tau_replay.py", project.root)
    project.env["TAU_FILE"] = shared / "data/tau-bench/gpt-4o-airline.json"
    once = ("run", "tau_replay.py", "--trials", "1")

    first = project.json(*once)["experiment_id"]
    # A stored trial would only repeat itself, so it cannot stand for a fresh one.
    second = "--set", "first_trial=1", "--baseline", "previous", "--no-confirm"
    forward = project.json(*once, *second)["comparison"]
    backward = project.json("compare", "latest", first)

    assert forward["verdict"] == backward["verdict"] == "pass"
    reward = forward["scores"]["reward"]
    assert reward["pairs"] == 50
    assert reward["regressed"] == backward["scores"]["reward"]["improved"] > 0
    assert reward["delta"] == -backward["scores"]["reward"]["delta"] != 0
