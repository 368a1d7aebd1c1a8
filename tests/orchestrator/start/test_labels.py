"""A rescore takes the eval's present `expected`, and gives its scorers the agent's objects."""

from types import SimpleNamespace

from evalfleet_core.base.values import to_json
from evalfleet_core.model.cases import marked
from evalfleet_orchestrator.cases import spool
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.labels import relabel
from evalfleet_orchestrator.start.submission import Submission

EVAL = """
    from pydantic import BaseModel
    from evalfleet import Eval

    class Out(BaseModel):
        label: str

    def right(output, expected):
        return isinstance(output, Out) and output.label == expected

    def by_key(output, expected):
        return output["label"] == expected

    def by_attribute(output, expected):
        return output.label == expected

    def agent(text):
        return Out(label="spam")

    filed = Eval("filed", data="cases.csv", task=agent, scores=[right])
    either = Eval("either", data="absent.csv", task=agent, scores=[by_key, by_attribute])
    pushed = Eval("pushed", dataset="mail", task=agent, scores=[right])
"""
CASES = "id,input,expected\nmended,x,spma\nsame,y,spam\nedited,z,ham\ngone,w,ham\n"
CORRECTED = "id,input,expected\nnew,v,ham\nedited,other,spam\nsame,y,spam\nmended,x,spam\n"


def scored(project):
    return [(result["expected"], *result["scores"].values()) for result in project.export()]


def test_a_rescore_takes_a_corrected_label_and_the_agents_model(project):
    project.write("mail.py", EVAL)
    project.write("cases.csv", CASES)
    source = project.json("run", "mail.py:filed")["experiment_id"]
    project.write("cases.csv", CORRECTED)
    project.write("copied.py", EVAL)

    ended = project.run("rescore", source, "copied.py:filed")
    assert scored(project) == [("spam", 1), ("spam", 1), ("ham", 0), ("ham", 0)]
    assert "with 1 changed expected value" in ended.stdout
    assert "has changed in 1 of 4 cases" in ended.stderr
    assert "the id and the input of 2 of 4 cases" in ended.stderr
    assert project.results(source)["mended"]["expected"] == "spma"

    ended = project.run("rescore", source, "mail.py:either", "--as-stored")
    assert scored(project) == [("spma", 0, 0), ("spam", 1, 1), ("ham", 0, 0), ("ham", 0, 0)]
    assert "absent.csv does not exist" in ended.stderr

    project.write("cases.csv", CORRECTED + "broken\n")
    assert "cases.csv, line 6" in project.run("rescore", source, "mail.py:filed", code=2).stderr


def test_a_rescore_takes_a_corrected_record(project, postgres_url):
    project.env["EVALFLEET_DATABASE_URL"] = postgres_url
    project.write("mail.py", EVAL)
    project.read("dataset", "push", project.write("cases.csv", CASES), "--name", "mail")
    project.run("run", "mail.py:pushed")
    records = [result["dataset_record_id"] for result in project.export()]
    project.read("dataset", "push", project.write("cases.csv", CORRECTED), "--name", "mail")

    assert project.json("rescore", "latest", "mail.py:pushed")["plan"]["source"]["changed_expected"] == 1
    assert scored(project) == [("spam", 1), ("spam", 1), ("ham", 0), ("ham", 0)]
    assert [result["dataset_record_id"] for result in project.export()] == records


def test_cells_are_marked_also_where_an_id_is_now_made_another_way(tmp_path):
    stored = to_json({"input": "2+3", "expected": "5", "metadata": {}, "tags": []})
    registry = SimpleNamespace(cases=lambda _: [{"case_id": "old", "alias": "old", "body": stored}])
    spool.write(tmp_path, [("new", marked(stored))], {})
    how = {"experiment_id": "source", "command": "rescore"}
    derived = Submission("sums", {}, {"source": how}, [], folder=str(tmp_path))

    relabel(registry, derived, derived, Watcher())

    [batch] = spool.batches(tmp_path / "source")
    assert (batch["cases"], how["changed_expected"], how["own_cases"]) == ([("old", marked(stored))], 0, True)
