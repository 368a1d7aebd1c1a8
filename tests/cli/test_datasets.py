"""`evalfleet dataset`, and evals that run one."""

import json

import pytest

from evalfleet import Eval
from evalfleet_core.base.errors import InputError
from tests.support.processes import strict_json

ECHO = """
    import probe
    from evalfleet import Eval

    def echo(given, case):
        probe.log(given)
        if given == "boom":
            raise ValueError(given)
        if case.metadata.get("wait"):
            probe.wait_at()
        return [given, case.expected, case.metadata, case.tags]

    from_file = Eval("from_file", data="cases.jsonl", task=echo, scores=[])
    from_dataset = Eval("from_dataset", dataset="suite/one", task=echo, scores=[])
"""
ODD = [
    {"id": "text", "input": "é \0 \ud800", "expected": "007", "tags": ["a", "b"], "level": 1},
    {"id": "object", "input": {"question": "q", "n": 1.0}, "expected": {"value": 3}},
    {"id": "a/b ?", "input": [None, True], "expected": {"value": 1, "unit": "m"}, "tags": ["b"]},
    {"id": 7, "input": 0, "expected": {}, "metadata": {"deep": {"x": []}}},
    {"input": "no id", "expected": False},
    {"id": "failing", "input": "boom"},
]
PUSH = ("dataset", "push", "cases.jsonl", "--name", "suite/one")


def exported(project, *args):
    return project.read("dataset", "export", *args).stdout


def test_a_pushed_file_runs_as_the_file_does_and_is_exported_back(project):
    project.write("echo.py", ECHO)
    project.write_jsonl("cases.jsonl", ODD)
    assert "revision 1: 6 added, 0 changed, 0 left alone" in project.read(*PUSH).stdout

    project.run("run", "echo.py:from_file", code=1)
    plain = project.export()
    report = project.run("run", "echo.py:from_dataset", code=1).stdout
    results = project.export()

    for key in ("input", "expected", "metadata", "tags", "output", "outcome"):
        assert json.dumps([row[key] for row in results]) == json.dumps([row[key] for row in plain])
    assert [row["case_alias"] for row in results] == [row["case_id"] for row in plain]
    assert all(row["case_id"] == row["dataset_record_id"] for row in results)
    assert all(row["case_id"].startswith("dataset_record_") for row in results)
    assert "dataset suite/one at revision 1" in report
    assert "failing" in report
    assert "dataset_record_" not in report
    assert project.read_json("trace", "latest", "a/b ?")["trace_id"] == results[2]["trace_id"]

    first = exported(project, "suite/one")
    (project.root / "cases.jsonl").write_text(first, encoding="utf-8")
    again = project.read_json(*PUSH)
    assert (again["revision"], again["unchanged"], again["missing"]) == (1, 6, 0)

    project.write("edits.csv", "key,Ask,answer\ntext,Changed?,yes\nnew,New?,no\n")
    edit = (
        "dataset",
        "push",
        "edits.csv",
        "--name",
        "suite/one",
        "--field",
        "id=key",
        "--field",
        "input=Ask",
    )
    told = project.read(*edit).stdout
    assert "revision 2: 1 added, 1 changed, 0 left alone" in told
    assert "Kept 5 records that the file does not have: object, a/b ?, 7," in told
    assert project.read_json(*edit, "--archive-missing")["archived"] == 5

    [listed] = project.read_json("dataset", "list")
    assert (listed["record_count"], listed["revision"]) == (2, 3)
    assert exported(project, listed["dataset_id"], "--revision", 1) == first
    assert project.export() == results
    history = project.read("dataset", "show", "suite/one", "text").stdout
    assert history.index('"Changed?"') < history.index("in revision 1") < history.index('"007"')
    shown = project.read("dataset", "show", "suite/one").stdout
    assert all(part in shown for part in ("2 records at revision 3", '"New?"', "from_dataset"))


def test_refusals_exit_2_and_store_nothing(project):
    project.write("echo.py", ECHO)
    project.write_jsonl("cases.jsonl", [{"id": "a", "input": 1}, {"id": "a", "input": 2}])
    refused = project.read(*PUSH, code=2).stderr
    assert "cases.jsonl, line 2" in refused
    assert "use --field id=." in refused
    assert project.read_json(*PUSH[:-1], "other", "--field", "id=")["added"] == 2
    assert "KEY=COLUMN" in project.read(*PUSH, "--field", "question", code=2).stderr
    assert "no dataset 'suite/one'" in project.run("run", "echo.py:from_dataset", code=2).stderr

    project.write("echo.py", ECHO.replace("suite/one", "other"))
    assert (
        "No case has the tag 'x'" in project.run("run", "echo.py:from_dataset", "--tag", "x", code=2).stderr
    )
    assert "needs --sample" in project.read("run", "echo.py:from_dataset", "--seed", 1, code=2).stderr
    assert (project.read_json("list"), project.calls()) == ([], [])


def test_a_file_and_its_dataset_give_the_same_sample(project):
    rows = [{"id": f"c{n}", "input": n, "tags": ["odd"] * (n % 2)} for n in range(1_100)]
    project.write("echo.py", ECHO)
    project.write_jsonl("cases.jsonl", rows)
    project.read(*PUSH)
    lines = project.read("dataset", "export", "suite/one").stdout.splitlines()
    assert [strict_json(line)["input"] for line in lines] == list(range(1_100))

    for name in ("from_file", "from_dataset"):
        run = project.json("run", f"echo.py:{name}", "--tag", "odd", "--sample", 20, "--seed", 3)
        assert run["plan"]["selection"] == {"tags": ["odd"], "sample": 20, "seed": 3}
    of_file, of_dataset = set(project.calls()[:20]), set(project.calls()[20:])
    assert of_file == of_dataset
    assert [n % 2 for n in of_file] == [1] * 20


def test_select_2_of_10_interrupt_add_a_row_and_resume(project, postgres_url):
    project.env["EVALFLEET_DATABASE_URL"] = postgres_url
    rows = [{"id": f"c{n}", "input": n, "tags": ["smoke"] * (n in (3, 8)), "wait": True} for n in range(10)]
    project.write("echo.py", ECHO)
    project.write_jsonl("cases.jsonl", rows)
    project.read(*PUSH)
    run = project.start("run", "echo.py:from_dataset", "--tag", "smoke", "--concurrency", 1)
    run.wait_until(project.calls, "the first trial started")
    run.interrupt()
    run.wait().expect(3)

    rows[8]["input"] = "edited"
    project.write_jsonl("cases.jsonl", [*rows, {"id": "new", "input": 10, "tags": ["smoke"]}])
    project.read(*PUSH)
    project.open_gate()

    assert project.json("resume", "latest")["progress"] == {"done": 2, "total": 2}
    assert [(row["case_alias"], row["output"][0]) for row in project.export()] == [("c3", 3), ("c8", 8)]


def test_eval_run_resumes_on_the_records_that_it_pinned(project, monkeypatch):
    monkeypatch.setenv("EVALFLEET_HOME", str(project.root / ".evalfleet"))
    project.write_jsonl("cases.jsonl", [{"id": f"c{n}", "input": n} for n in range(3)])
    dataset_id = project.read_json(*PUSH)["dataset_id"]

    def interrupted(number):
        if number == 1:
            raise KeyboardInterrupt
        return number

    with pytest.raises(KeyboardInterrupt):
        Eval("numbers", dataset="suite/one", task=interrupted, scores=[]).run(concurrency=1)
    project.write_jsonl("cases.jsonl", [{"id": "c2", "input": 20}, {"id": "c3", "input": 30}])
    project.read(*PUSH, "--archive-missing")

    with pytest.raises(InputError, match="cases changed"):
        Eval("numbers", dataset="another", task=int, scores=[]).run(resume="latest")
    resumed = Eval("numbers", dataset=dataset_id, task=int, scores=[]).run(resume="latest")
    assert [row["output"] for row in resumed.results] == [0, 1, 2]
    assert [
        row["output"] for row in Eval("numbers", dataset=dataset_id, task=int, scores=[]).run().results
    ] == [20, 30]
    with pytest.raises(InputError, match="no dataset 'another'"):
        Eval("numbers", dataset="another", task=int, scores=[]).run()


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (b"text,label\nhi,1\n", {"--field"}),
        (b"question,prompt\nhi,ho\n", {"--field"}),
        (b"input\ncaf\xe9\n", {"--encoding"}),
        (b"input,metadata\nhi,fields= and encoding=\n", {"--field"}),
    ],
)
def test_a_refusal_names_only_the_flag_that_would_mend_it(project, content, flags):
    (project.root / "odd.csv").write_bytes(content)
    refused = project.read("dataset", "push", "odd.csv", "--name", "odd", code=2).stderr
    assert {flag for flag in ("--field", "--encoding") if flag in refused} == flags
