"""A run that can only fail says so at its start."""

import pytest

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(number, case):
        probe.log(number)
        if number == case.config["works"]:
            return number
        if number >= 20 and case.config["held"]:
            probe.wait_at()
        raise PermissionError("the provider refused the key")

    data = [{"input": n, "expected": n} for n in range(60)]
    doomed = Eval("doomed", data=data, task=agent, config={"works": None, "held": False})
"""


def test_twenty_equal_failures_end_the_run_and_are_shown_once(project):
    project.write("doomed.py", EVAL)

    run = project.run("run", "doomed.py", "--set", "held=true", code=3)

    assert run.output.count("PermissionError: the provider refused the key") == 1
    assert "failed, 20 of 60 trials" in run.stdout
    assert "--no-early-abort" in run.stdout
    assert len(project.calls()) <= 20 + 16


@pytest.mark.parametrize(
    ("args", "outcomes"),
    [(["--no-early-abort"], {"error": 60}), (["--set", "works=19"], {"error": 59, "ok": 1})],
)
def test_the_flag_or_one_success_lets_it_go_on(project, args, outcomes):
    project.write("doomed.py", EVAL)
    report = project.json("run", "doomed.py", *args, code=1)
    assert (report["status"], report["summary"]["outcomes"]) == ("completed", outcomes)


def test_one_bad_case_with_twenty_trials_does_not_end_the_run(project):
    project.write(
        "one_bad.py",
        """
        from evalfleet import Eval

        data = [{"input": n, "expected": 1} for n in range(21)]
        one_bad = Eval("one_bad", data=data, task=lambda n: n // n, trials=20)
        """,
    )
    report = project.json("run", "one_bad.py", "--max-errors", "20%")
    assert report["summary"]["outcomes"] == {"error": 20, "ok": 400}
