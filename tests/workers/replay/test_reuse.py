"""`run --reuse` pays only for the requests that have changed."""

from evalfleet.testing import ScriptedServer
from tests.workers.replay.test_replay import edited

CASES = ("turns", "repeats", "child", "races")
CALLS = 2 * (3 + 2 + 3 + 4)


def run(project, *flags, cases=CASES, code=0):
    made = project.json("run", "talk.py", *(f"--case={case_id}" for case_id in cases), *flags, code=code)
    return made, [row["output"] for row in project.export(made["experiment_id"])]


def test_an_unchanged_eval_makes_no_request_and_is_never_a_baseline(project, model):
    first, outputs = run(project)
    paid, first_id = len(model.requests), first["experiment_id"]
    assert (paid, first["summary"]["usage"]["reused_calls"]) == (CALLS + 8, 0)
    assert len(set(map(str, outputs))) == 8

    again, same = run(project, "--reuse", "latest", "--max-total-cost", 0, "--max-cost", 0.1)
    assert (same, len(model.requests)) == (outputs, paid)
    usage, judges = again["summary"]["usage"], again["summary"]["scorer_usage"]
    assert (usage["llm_calls"], usage["reused_calls"], judges["reused_calls"]) == (CALLS, CALLS, 8)
    assert usage["cost_usd"] == usage["reused_cost_usd"] == CALLS * 0.25

    again_id = again["experiment_id"]
    assert "not a fresh draw" in project.read("accept", again_id, code=2).stderr
    assert "not a fresh draw" in project.run("run", "talk.py", "--baseline", again_id, code=2).stderr
    fresh, others = run(project, "--baseline", "previous", cases=["turns"])
    assert fresh["verdict"]["baseline"] == first_id
    assert others != outputs[:2]

    assert f"evalfleet replay {first_id} " in project.read("show", first_id).stdout
    project.read("prune", "--older-than", 0, "--yes")
    pruned = f"{first_id} has no recordings, because its traces were pruned"
    assert pruned in project.run("run", "talk.py", "--reuse", first_id, code=2).stderr
    assert pruned in project.read("replay", first_id, "turns", code=2).stderr
    live = project.json("replay", first_id, "turns", "--live")
    assert (live["outcome"], live["usage"]["llm_calls"], "difference" in live) == ("ok", 3, False)


def test_a_run_that_kept_its_messages_out_is_neither_reused_nor_replayed(project, model):
    project.env["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "NO_CONTENT"
    run(project, "--trials", 1, cases=["turns"])
    assert "no recordings" in project.run("run", "talk.py", "--reuse", "latest", code=2).stderr
    stopped = project.json("replay", "latest", "turns", code=3)
    assert "messages were not kept" in stopped["difference"]["reason"]
    assert len(model.requests) == 4


def test_only_the_same_server_is_reused_and_its_run_is_kept_meanwhile(project, model):
    project.write(
        "servers.py",
        """
        import os, httpx, probe
        from evalfleet import Eval
        from evalfleet.testing import ScriptedServer

        own = ScriptedServer(f"drawn by {os.getpid()}")

        def agent(input):
            if "HOLD" in os.environ:
                probe.log(input)
                probe.wait_at()
            url = own.url if input == "own" else os.environ["MODEL_URL"]
            asked = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}
            return httpx.post(f"{url}/chat/completions", json=asked).json()["choices"][0]["message"]["content"]

        e = Eval("e", data=[{"id": one, "input": one} for one in ("outside", "own")], task=agent, scores=[])
        """,
    )
    first = project.json("run", "servers.py")["experiment_id"]
    with ScriptedServer("another model of that name") as other:
        flags, env = ("--reuse", first, "--concurrency", 1), {"MODEL_URL": other.url, "HOLD": "1"}
        again = project.start("run", "servers.py", *flags, env=env)
        again.wait_until(project.calls, "a trial to start")
        assert f"needs {first}" in project.read("delete", first, "--yes", code=2).stderr
        assert "Nothing to drop" in project.read("prune", "--older-than", 0, "--yes").stdout
        project.open_gate()
        again.wait(60).expect(0)
    before, after = project.results(first), project.results()
    assert after["outside"]["output"] == "another model of that name"
    assert after["own"]["output"] == before["own"]["output"]


def test_an_edit_to_the_last_turn_costs_one_request_a_trial(project, model):
    with edited(project, 'scorers.judge("kind", "Is it kind?", model="m")', ""):
        first, outputs = run(project, cases=["turns"])
        with edited(project, "Sum it up.", "Sum it up kindly."):
            _, changed = run(project, "--reuse", first["experiment_id"], "--trials", 3, cases=["turns"])
    assert len(model.requests) == 6 + 2 + 3  # The third trial is new.
    assert [one[:2] for one in changed[:2]] == [one[:2] for one in outputs]
    assert len({one[2] for one in (*outputs, *changed)}) == 5
    report = " ".join(project.read("show", "latest").stdout.split())
    assert "This run reused 4 of its 9 model calls" in project.read("show", "latest", "--markdown").stdout
    assert "Reused 4 model calls, $1.0000 Paid 5 model calls, $1.2500" in report


def test_a_retry_is_a_fresh_draw(project, model):
    first, _ = run(project, cases=["raises"], code=1)
    run(project, "--reuse", first["experiment_id"], cases=["raises"], code=1)
    assert len(model.requests) == 2
    project.run("retry", "latest", code=1)
    assert len(model.requests) == 4


def test_each_arm_of_a_suite_reuses_its_own_run_and_gets_the_cases_that_failed_in_any(project, model):
    project.write(
        "arms.py",
        """
        from talk import ask
        from evalfleet import Eval

        def answer(input, case):
            return input if ask(input) and input != case.config["weak_at"] else "?"

        data = [{"id": one, "input": one, "expected": one} for one in "abc"]
        arms = Eval("arms", data=data, task=answer, config={"weak_at": ""})
        sound = Eval("sound", data=data, task=str)
        """,
    )
    first = project.json("run", "arms.py", "--sweep", "weak_at=a,b")
    model.requests.clear()
    flags = "--sweep", "weak_at=b,c", "--reuse", "latest", "--failing", first["suite_id"]
    again = project.run("run", "arms.py", *flags, "--json")
    kept, new = again.json["experiments"]
    assert kept["plan"]["reuse"] == first["experiments"][1]["experiment_id"]
    assert "reuse" not in new["plan"]
    assert [list(project.results(one["experiment_id"])) for one in (kept, new)] == [["a", "b"]] * 2
    assert len(model.requests) == 2
    assert "Nothing is reused" in again.stderr
    assert "Left out" in again.stderr
