"""An unfinished experiment goes on after an upgrade has changed a built-in scorer that it pinned."""

import shutil
from collections import Counter

import pytest

import evalfleet
from tests.support import wait_until

EVAL = """
    import os, sys
    import probe
    from evalfleet import Eval, scorers

    def agent(text):
        probe.log(text)
        if text == "last" and "INTERRUPT" in os.environ:
            raise KeyboardInterrupt
        if text == "last" and "WAIT" in os.environ:
            probe.wait_at()
        if text == "raises":
            raise ValueError(text)
        return range(2) if text == "converted" else text

    def own(input):
        probe.log(input, "own")
        return 1

    data = [{"id": text, "input": text, "expected": text} for text in ("fine", "raises", "converted", "last")]
    ev = Eval("nightly", data=data, task=agent, scores=[scorers.exact_match, own])

    if __name__ == "__main__":
        print(ev.run(concurrency=1, resume=(sys.argv[1:] or [None])[0]).experiment_id)
"""
GATES = ("--max-errors", "1", "--baseline", "previous")


@pytest.fixture
def older(project, tmp_path):
    """The variables under which a command runs an SDK whose `exact_match` fails everything."""
    project.write("nightly.py", EVAL)
    sdk = shutil.copytree(evalfleet.__path__[0], tmp_path / "older" / "evalfleet")
    with (sdk / "scorers" / "__init__.py").open("a") as file:
        file.write("\nfrom evalfleet.scorers._older import exact_match\n")
    (sdk / "scorers" / "_older.py").write_text("def exact_match(output, expected):\n    return 0\n")
    return {"PYTHONPATH": sdk.parent}


def check_continued(project, continued, source_id):
    assert continued["plan"]["source"]["experiment_id"] == source_id
    assert {name: (own["outcome"], own["scores"]) for name, own in project.results().items()} == {
        "fine": ("ok", {"exact_match": 1, "own": 1}),
        "raises": ("error", {}),
        "converted": ("ok", {"exact_match": 0, "own": 1}),
        "last": ("ok", {"exact_match": 1, "own": 1}),
    }


def test_a_continuation_keeps_its_gates_and_is_the_next_baseline(project, older):
    first = project.json("run", "nightly.py", "--case", "fine", "--case", "last", *GATES, env=older)
    killed = project.start("run", "nightly.py", "--concurrency", "1", *GATES, env=older | {"WAIT": "1"})
    wait_until(lambda: project.calls().count("last") == 2)
    killed.kill()
    source_id = project.read_json("list")[0]["experiment_id"]
    calls, scorings = Counter(project.calls()), Counter(project.calls("own"))

    continued = project.json("resume", source_id)

    check_continued(project, continued, source_id)
    assert Counter(project.calls()) - calls == {"converted": 1, "last": 1}
    # Both of the baseline's cases, and the two trials that ran.
    assert Counter(project.calls("own")) - scorings == {"fine": 1, "last": 2, "converted": 1}
    baseline = project.read_json("show", continued["verdict"]["baseline"])
    assert baseline["plan"]["source"]["experiment_id"] == first["experiment_id"]
    assert (continued["verdict"]["result"], baseline["scorers"]) == ("pass", continued["scorers"])
    assert project.json("run", "nightly.py", *GATES)["verdict"]["baseline"] == continued["experiment_id"]


def test_eval_run_goes_on_in_the_same_way(project, older):
    project.python("nightly.py", env=older | {"INTERRUPT": "1"}, code=None)
    source_id = project.read_json("list")[0]["experiment_id"]
    ended = project.python("nightly.py", source_id)
    assert "goes on as a new experiment" in ended.stderr
    check_continued(project, project.read_json("show", ended.stdout.strip(), code=None), source_id)
    assert Counter(project.calls()) == {"fine": 1, "raises": 1, "converted": 2, "last": 2}


@pytest.mark.drill
@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_upgraded_workers_pause_an_experiment_until_it_is_resumed(project, older, fleet):
    fleet.add_worker()
    paused = project.json("run", "nightly.py", "--max-errors", "1", env=older, code=3)
    assert "another evalfleet release: exact_match" in paused["paused"]
    check_continued(project, project.json("resume", "latest"), paused["experiment_id"])
