"""The unmodified `atlanai` SDK against the registry, and each side reading the other's runs."""

import pytest


@pytest.mark.framework
def test_the_conformance_script_passes(client, project, atlanai, shared):
    finished = project.run(shared / "protocol" / "sdk_conformance.py", program=atlanai, env=client.env)
    assert finished.stdout.splitlines()[-1] == "26 passed, 0 failed"


OURS = """
    from evalfleet import Eval

    def agent(question):
        if question == "boom":
            raise ValueError("no answer")
        return question.upper()

    def exact(output, expected):
        return output == expected

    Eval(
        "shout",
        data=[
            {"id": "a#1", "input": "a", "expected": "A"},
            {"id": "b", "input": "b", "expected": {"not": "B"}},
            {"id": "c", "input": "boom", "expected": "-"},
        ],
        task=agent,
        scores=[exact],
        trials=2,
        config={"model": "m"},
    ).run()
"""
READ_OURS = """
    import json, os
    from atlanai import AtlanClient, experiment_traces

    env = os.environ
    client = AtlanClient(env["ATLAN_BASE_URL"], bearer_token=env["ATLAN_API_KEY"], workspace=env["ATLAN_WORKSPACE_ID"])
    (listed,) = client.experiments.list(config="model:m").items
    results = client.experiments.results.list(listed.id).items
    (found,) = client.experiments.results.list(listed.id, case_id="a#1#1").items
    cited = found.scorer_scores[0]
    spans = client.experiments.traces.list_spans(listed.id, found.trace_id).items
    print(json.dumps({
        "experiment": client.experiments.get(listed.id).to_dict(),
        "results": [result.to_dict() for result in results],
        "found": client.experiments.results.get(listed.id, found.id).to_dict(),
        "scorers": [scorer.id for scorer in client.scorers.list(scorer_kind="code").items],
        "scorer": client.scorers.versions.get(cited.scorer_id, cited.scorer_version).to_dict(),
        "traces": [trace.trace_id for trace in experiment_traces(client, listed.id)],
        "score_spans": [[s.score_name, s.score_value, s.scorer_id] for s in spans if s.score_name],
    }))
"""


@pytest.mark.framework
def test_atlanai_reads_our_run_and_cannot_change_it(client, project, atlanai):
    project.env |= client.env
    project.write("ours.py", OURS)
    project.python("ours.py")
    read = project.run(project.write("read.py", READ_OURS), program=atlanai).json

    experiment, results, scorer = read["experiment"], read["results"], read["scorer"]
    assert (experiment["display_name"], experiment["experiment_status"]) == ("shout", "completed")
    assert experiment["config"] == {"model": "m"}
    assert experiment["summary"]["scores"] == {"exact": {"mean": 0.5, "count": 4}}
    assert [result["case_id"] for result in results] == ["a#1#0", "a#1#1", "b#0", "b#1", "c#0", "c#1"]
    assert len({result["id"] for result in results}) == len({result["name"] for result in results}) == 6
    assert read["found"] == results[1]
    assert [results[2][key] for key in ("input", "expected", "output", "scores")] == [
        {"value": "b"},
        {"not": "B"},
        {"value": "B"},
        {"exact": 0},
    ]
    assert results[4]["error"] == "ValueError: no answer"
    assert (scorer["name"], scorer["version_ordinal"], [scorer["id"]]) == ("shout/exact", 1, read["scorers"])
    assert sorted(read["traces"]) == sorted(result["trace_id"] for result in results)
    assert read["score_spans"] == [["exact", 1, scorer["id"]]]
    assert client.post(f"experiments/{experiment['id']}/results", json=client.named()).status_code == 409


def test_our_dataset_run_joins_on_records_through_the_protocol(client, project):
    dataset = client.create("datasets", name="letters")["id"]
    records = [client.create(f"datasets/{dataset}/records", input={"question": q})["id"] for q in "ab"]
    program = (
        "from evalfleet import Eval; Eval('e', dataset='letters', task=lambda q: q.upper(), scores=[]).run()"
    )
    project.python(project.write("ours.py", program), env=client.env)
    client.patch(f"datasets/{dataset}/records/{records[1]}", json={"input": {"question": "edited"}})

    (listed,) = client.items("experiments", dataset_id=dataset)
    path = f"experiments/{listed['id']}"
    (result,) = client.items(f"{path}/results", dataset_record_id=records[1])
    assert [result[key] for key in ("case_id", "input", "output")] == [
        records[1],
        {"value": "b"},
        {"value": "B"},
    ]
    snapshot = client.get(path).json()["dataset_snapshot"]
    assert [record["display_input"] for record in snapshot["records"]] == ["a", "b"]


THEIRS = """
    from atlanai import Eval

    def agent(question):
        if question == "boom":
            raise ValueError("no answer")
        return question.upper()

    def stars(*, output, expected, **_):
        return 5 if output == expected else 2

    def fussy(*, output, **_):
        if output == "B":
            raise KeyError("rubric")
        return 1

    cases = [{"id": q, "input": q, "expected": "A"} for q in ("a", "b", "boom")]
    Eval("Their run", data=cases, task=agent, scores=[stars, fussy], scorer_errors="score")
"""


@pytest.mark.framework
def test_our_commands_read_a_run_of_atlanai(client, project, atlanai):
    project.env |= client.env
    project.run(project.write("theirs.py", THEIRS), program=atlanai)

    (listed,) = project.read_json("list")
    assert (listed["name"], listed["driver"], listed["plan"]) == ("Their run", "outside", None)
    assert listed["progress"] == {"done": 3, "total": 3}
    assert {scorer["name"]: scorer["version"] for scorer in listed["scorers"]} == {"stars": 1, "fussy": 1}
    summary = listed["summary"]
    assert (summary["outcomes"], summary["errors"], summary["metrics"]["cases"]) == (
        {"ok": 2, "error": 1},
        2,
        3,
    )
    assert summary["scores"]["stars"] == {"mean": 3.5, "count": 2}
    assert summary["stats"]["stars"]["value"] == pytest.approx(7 / 3)
    assert summary["stats"]["fussy"]["scorer_errors"] == 1

    results = project.results()
    assert [results["b"][key] for key in ("input", "expected", "output")] == ["b", "A", "B"]
    assert "rubric" in results["b"]["scorer_errors"]["fussy"]
    assert (results["boom"]["outcome"], results["boom"]["error"]) == ("error", "no answer")

    shown = project.read("show", "latest").stdout
    assert "Their run: completed, 3 trials" in shown
    assert "no answer" in shown
    trace = project.read("trace", "latest", "a").stdout
    assert "eval.task" in trace
    assert "stars 5" in trace
