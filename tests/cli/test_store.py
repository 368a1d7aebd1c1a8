"""`backup`, `restore` and `prune`, through the real commands."""

import random
import sqlite3
from contextlib import closing

import pytest

from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from tests.orchestrator.drive.test_resume import TRIALS, start_and_reach_the_gate, trials
from tests.support import Project
from tests.support.snapshots import stored

ODD = ["a\ud835b", "a\x00b", "a\\u0000b", "é\u2028\r\n😀", 2**53 + 1, 0.1 + 0.2]

EVAL = f"""
    import os
    from opentelemetry import trace
    from evalfleet import Eval, Score, tool

    ODD = {ODD!r}

    @tool
    def echo(value):
        return value

    def agent(input):
        echo([ODD, float("nan"), b"ab", "long " * 4000])
        trace.get_current_span().set_attribute("noise", os.urandom(20_000).hex())
        if input == "raises":
            raise ValueError(ODD[0] + ODD[1])
        return ODD

    def third(output):
        return Score(1 / 3, comment=ODD[0])

    cases = [dict(id=name, input=name, expected=ODD) for name in ("text", "raises", "naïve 😀")]
    odd = Eval("odd", data=cases, task=agent, scores=[third], trials=4, config=dict(odd=ODD))
    pinned = Eval("pinned", dataset="questions", task=agent, scores=[third])
"""

OTHER = {"EVALFLEET_WORKSPACE_ID": "other"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A project with an experiment in each of two workspaces, and their backup in `store.gz`."""
    with Project(tmp_path_factory.mktemp("source")) as project:
        project.write("odd_eval.py", EVAL)
        project.write_jsonl("questions.jsonl", [{"id": "q", "input": ODD}, {"input": "?"}])
        project.run("run", "odd_eval.py:odd", code=1)
        project.env = dict(OTHER)
        project.read("dataset", "push", project.root / "questions.jsonl", "--name", "questions")
        project.run("run", "odd_eval.py:pinned")
        project.env = {}
        said = project.read("backup", project.root / "store.gz").stdout
        assert "Backed up 1 dataset, 2 experiments, 14 results, 14 traces" in said
        yield project


def evidence(project, database_url=None):
    """Every experiment, result and trace, as the registry serves them."""
    found = []
    for workspace in ("workspace_default", "other"):
        settings = Settings(project.database.parent, workspace, database_url=database_url)
        with connect(settings) as registry:
            for experiment in registry.experiments():
                key = experiment["experiment_id"]
                results = list(registry.results(key))
                found.append(
                    (experiment, results, [registry.trace(key, *trial) for trial in trials(results)])
                )
    return found


@pytest.mark.drill
def test_to_postgresql_and_back_nothing_changes(source, project, postgres_url):
    project.env = {"EVALFLEET_DATABASE_URL": postgres_url}
    project.read("restore", source.root / "store.gz")
    project.read("backup", "again.gz")
    project.env = {}
    project.read("restore", "again.gz")

    original = evidence(source)
    assert [len(results) for _, results, _ in original] == [12, 2]
    assert original[0][1][0]["output"] == original[1][1][0]["input"] == ODD
    assert all(len(trace["spans"]) > 1 for _, _, traces in original for trace in traces)
    assert evidence(project, postgres_url) == evidence(project) == original
    assert project.read("export", "latest").stdout == source.read("export", "latest").stdout
    assert (project.database.parent / ".gitignore").exists()


@pytest.mark.drill
def test_a_run_backed_up_midway_is_resumed_from_the_restored_store(project, postgres_url):
    run = start_and_reach_the_gate(project)
    project.read("backup", "midway.gz")
    project.open_gate()
    run.wait().expect(0)
    unbroken = project.export()

    project.env["EVALFLEET_DATABASE_URL"] = postgres_url
    assert "1 experiment, 12 results, 12 traces" in project.read("restore", "midway.gz").stdout
    (project.root / "doubling.py").unlink()
    assert project.json("resume", "latest")["status"] == "completed"

    resumed = project.export()
    assert trials(resumed) == TRIALS
    assert resumed[:12] == unbroken[:12]
    assert [result["output"] for result in resumed] == [result["output"] for result in unbroken]


def test_prune_frees_the_files_of_a_start_that_was_given_up(project):
    with connect(Settings(project.database.parent)) as registry:
        stored(registry, {"index.bin": random.Random(0).randbytes(2_000_000)})
    assert "no experiment uses" not in project.read("prune", "--older-than", 30).stdout
    with closing(sqlite3.connect(project.database)) as store, store:
        store.execute("UPDATE snapshots SET offered_at = offered_at - 86400")

    freed = project.read("prune", "--older-than", 30).stdout

    assert "Dropped 2.0 MB of files that no experiment uses.\nGave 2." in freed
    assert project.database.stat().st_size < 500_000


def test_prune_asks_first_and_keeps_results(source, project):
    project.read("restore", source.root / "store.gz")
    with closing(sqlite3.connect(project.database)) as store, store:
        store.execute("UPDATE experiments SET finished_at = finished_at - 31 * 86400 WHERE title = 'odd'")
    before, size = evidence(project), project.database.stat().st_size

    unanswered = project.read("prune", "--older-than", 30, code=2)
    assert before[0][0]["experiment_id"] in unanswered.stdout
    assert "This drops 12 traces" in unanswered.stdout
    assert "Nothing was dropped" in unanswered.stderr
    assert evidence(project) == before

    agreed = project.run("-c", "echo y | evalfleet prune --older-than 30", program="sh").stdout
    assert "Dropped 12 traces.\nGave " in agreed
    assert project.database.stat().st_size < size - 200_000
    assert "were pruned on" in project.read("trace", "latest", "text", code=2).stderr
    with connect(Settings(project.database.parent)) as registry:
        [experiment] = registry.experiments()
        assert (experiment, list(registry.results(experiment["experiment_id"]))) == before[0][:2]
    project.env |= OTHER
    assert project.read_json("trace", "latest", "q") == before[1][2][0]


@pytest.mark.parametrize(
    ("command", "env", "cause"),
    [
        ("backup a.gz", {"EVALFLEET_REGISTRY_URL": "http://127.0.0.1:1"}, "opens the database itself"),
        ("prune --older-than 1", {}, "There is no store"),
        ("prune --older-than nan", {}, "0 or more days"),
        ("backup -", {}, "needs a file's name"),
    ],
)
def test_a_refusal_names_its_cause_and_creates_nothing(project, command, env, cause):
    project.env |= env
    assert cause in project.read(*command.split(), code=2).stderr
    assert [path.name for path in project.root.iterdir()] == ["probe.py"]
