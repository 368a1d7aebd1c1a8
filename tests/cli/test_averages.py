"""Failures and abstentions never flatter the headline, and never hide in it."""

import pytest


def counts(stats):
    return {key: stats[key] for key in ("scored", "failed", "skipped", "scorer_errors")}


def test_an_agent_error_counts_as_zero_in_the_headline(project):
    project.write(
        "ten.py",
        """
        from evalfleet import Eval

        def agent(number):
            if number == 9:
                raise KeyError("no such order")
            return -1 if number == 8 else number

        cases = [{"id": f"case-{n}", "input": n, "expected": n} for n in range(10)]
        ten = Eval("ten", data=cases, task=agent)
        """,
    )
    report = project.run("run", "ten.py", code=1).output
    assert "0.8" in report
    assert "0.889" not in report and "88.9" not in report
    assert "1 error" in report
    assert "case-9" in report and "KeyError" in report and "no such order" in report
    assert "evalfleet trace" in report

    experiment = project.read_json("show", "latest")
    summary = experiment["summary"]
    assert experiment["status"] == "completed"
    assert summary["outcomes"] == {"ok": 9, "error": 1}
    assert summary["scores"]["exact_match"] == {"mean": pytest.approx(8 / 9), "count": 9}
    stats = summary["stats"]["exact_match"]
    assert stats["value"] == pytest.approx(0.8)
    assert stats["stderr"] == pytest.approx(0.1333, abs=1e-4)
    assert counts(stats) == {"scored": 9, "failed": 1, "skipped": 0, "scorer_errors": 0}


def test_unusable_scores_abstentions_and_failing_judges_are_counted_apart(project):
    project.write(
        "odd.py",
        """
        import asyncio, time
        from evalfleet import Eval

        def odd(input):
            return [1, 0, None, float("nan"), float("inf"), 7][input]

        def never_sure(output):
            return None

        def raising_judge(input):
            return 1 / input > 0

        def silent_judge(input):
            time.sleep(3600 if input == 1 else 0)
            return True

        async def silent_async_judge(input):
            await asyncio.sleep(3600 if input == 2 else 0)
            return True

        odd_scores = Eval(
            "odd",
            data=[{"id": str(n), "input": n} for n in range(6)],
            task=lambda n: n,
            scores=[odd, never_sure, raising_judge, silent_judge, silent_async_judge],
            scorer_timeout_s=2,
        )
        """,
    )
    floors = ("--min-score", "never_sure=0", "--min-score", "odd=0.5")
    experiment = project.json("run", "odd.py", "--max-errors", "100%", *floors, code=1)
    assert [(gate["value"], gate["passed"]) for gate in experiment["gates"]] == [(None, False), (0.5, True)]
    stats = experiment["summary"]["stats"]

    assert experiment["status"] == "completed"
    assert experiment["summary"]["outcomes"] == {"ok": 6}
    assert counts(stats["odd"]) == {"scored": 2, "failed": 0, "skipped": 1, "scorer_errors": 3}
    assert stats["odd"]["value"] == 0.5
    assert counts(stats["never_sure"]) == {"scored": 0, "failed": 0, "skipped": 6, "scorer_errors": 0}
    assert stats["never_sure"]["value"] is None
    for judge in ("raising_judge", "silent_judge", "silent_async_judge"):
        assert counts(stats[judge]) == {"scored": 5, "failed": 0, "skipped": 0, "scorer_errors": 1}, judge
        assert stats[judge]["value"] == 1

    results = project.export()
    assert [result["scores"].get("odd") for result in results] == [1, 0, None, None, None, None]
    assert "ZeroDivisionError" in results[0]["scorer_errors"]["raising_judge"]
