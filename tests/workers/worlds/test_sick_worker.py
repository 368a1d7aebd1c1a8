"""A worker that cannot set environments up must not turn its share of a run into lost trials."""

import pytest

EVAL = """
    import os, time
    from evalfleet import Eval

    def environment(case):
        yield os.environ["DATABASE"]

    def agent(number):
        time.sleep(0.4)
        return number

    main = Eval("e", data=[dict(input=n, expected=n) for n in range(16)], environment=environment, task=agent)
"""


@pytest.fixture
def lease_s():
    return 3


@pytest.mark.drill
def test_its_trials_run_elsewhere(project, fleet):
    for worker in (fleet.add_worker(env={"DATABASE": "shop"}), fleet.add_worker(concurrency=8)):
        worker.wait_until(lambda worker=worker: " is ready" in worker.stderr)

    made = project.json("run", project.write("e.py", EVAL))

    assert made["summary"]["outcomes"] == {"ok": 16}
    assert [(each["kind"], "set-up failed" in each["reason"]) for each in made["excluded_workers"]] == [
        ("sick", True)
    ]
