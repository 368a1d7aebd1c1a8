"""A leak is not charged to the cases that come after it."""

import math
from collections import Counter

import pytest

from evalfleet_workers.runner_process.resources import Amounts, is_running_out

LEAKY = """
    import os, resource, threading, time
    import probe
    from evalfleet import Eval

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    kept = []

    def leak_a_file(n):
        try:
            kept.append(open(os.devnull))
        except OSError:
            return "a wrong answer"
        time.sleep(0.01)
        return n

    def leak_all_files(n):
        try:
            while n == 0:
                kept.append(open(os.devnull))
        except OSError as error:
            time.sleep(0.5)
            raise ConnectionRefusedError("Cannot connect.") from error
        time.sleep(0.2)
        open(os.devnull).close()
        return n

    def leak_memory(n):
        probe.log(n)
        kept.append(b"x" * 5_000_000)
        time.sleep(0.03)
        return n

    def cases(count):
        return [dict(id=n, input=n, expected=n) for n in range(count)]

    slow = Eval("slow", data=cases(400), task=leak_a_file)
    sudden = Eval("sudden", data=cases(8), task=leak_all_files, transient_retries=0)
    memory = Eval("memory", data=cases(50), task=leak_memory)
"""


def test_a_runner_is_replaced_before_its_descriptors_run_out(project):
    project.write("leaky.py", LEAKY)
    summary = project.json("run", "leaky.py:slow", "--concurrency", 8)["summary"]
    assert (summary["outcomes"], summary["stats"]["exact_match"]["value"]) == ({"ok": 400}, 1)


def test_only_the_trial_that_runs_out_in_a_new_runner_is_charged(project):
    project.write("leaky.py", LEAKY)
    project.run("run", "leaky.py:sudden", code=1)
    results = project.export()
    assert [(row["case_id"], row["error"]) for row in results if row["error"]] == [
        ("0", "ConnectionRefusedError: Cannot connect.")
    ]
    assert {row["attempts"] for row in results} == {1}


@pytest.mark.drill
def test_a_runner_is_replaced_before_it_reaches_its_memory_cap(project, fleet):
    project.write("leaky.py", LEAKY)
    fleet.add_worker("--runner-memory-mb", 200, concurrency=2)
    project.run("run", "leaky.py:memory")
    assert Counter(project.calls()) == dict.fromkeys(range(50), 1)


@pytest.mark.parametrize(
    ("used", "running_out"),
    [
        (Amounts(800, 20, 1e8, 1e12), False),
        (Amounts(900, 20, 1e8, 1e9), True),
        (Amounts(700, 2100, 1e8, 1e9), True),
        (Amounts(700, 20, 6e8, 1e9), True),
    ],
)
def test_only_growth_since_the_first_trial_counts(used, running_out):
    assert is_running_out(Amounts(700, 20, 1e8, 1e9), used, Amounts(1024, 4096, 1e9, math.inf)) is running_out
