"""Each of a trial's scorers has its own deadline, context, span and error."""

import pytest

from tests.support import Project

SERIES_EVAL = """
    import contextvars, threading, time
    from opentelemetry import trace
    from evalfleet import Eval, tool

    left = contextvars.ContextVar("left", default=None)
    everyone = threading.Barrier(6)

    @tool
    def broken():
        raise KeyError("gone")

    async def agent(input):
        span = trace.get_current_span()
        span.set_attributes({"plain": "text", "list": [1, 2]})
        span.add_event("thought", {"depth": 2})
        try:
            broken()
        except KeyError:
            return input

    def meets():
        left.set("behind")
        return everyone.wait(10) >= 0

    def slow():
        time.sleep(0.6)
        return left.get() is None

    def traces():
        trace.get_tracer("judge").start_span("inner").end()
        return slow()

    def raises():
        raise ValueError("no")

    def defers():
        async def later():
            return 1
        return later()

    def hangs():
        time.sleep(60)

    def last():
        return 1

    scores = [meets, slow, traces, raises, defers, hangs, last]
    data = [{"id": f"c{n}", "input": n} for n in range(6)]
    series = Eval("series", data=data, task=agent, scores=scores, scorer_timeout_s=1.1)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("series")) as project:
        project.write("series_eval.py", SERIES_EVAL)
        project.run("run", "series_eval.py", "--concurrency", 6, code=None)
        yield project.results(), {s["name"]: s for s in project.read_json("trace", "latest", "c0")["spans"]}


def test_no_scorer_answers_for_another(ran):
    assert len(ran[0]) == 6
    for result in ran[0].values():
        assert result["scores"] == dict.fromkeys(["meets", "slow", "traces", "defers", "last"], 1)
        assert result["scorer_errors"] == {
            "raises": "ValueError: no",
            "hangs": "The scorer did not finish within 1.1 s.",
        }


def test_each_scorer_has_its_own_span(ran):
    spans = ran[1]
    slow, traces, raises = (spans[f"scorer.{name}"] for name in ("slow", "traces", "raises"))
    assert slow["end_ns"] <= traces["start_ns"] < traces["end_ns"] <= raises["start_ns"]
    assert (traces["status"], raises["status"]) == ("ok", "error")
    assert spans["inner"]["parent_span_id"] == traces["span_id"]


def test_our_spans_keep_what_the_agent_adds_and_what_a_tool_raises(ran):
    task, broken = ran[1]["eval.task"], ran[1]["broken"]
    assert (task["attributes"]["plain"], task["attributes"]["list"]) == ("text", [1, 2])
    assert [(event["name"], event["attributes"]) for event in task["events"]] == [("thought", {"depth": 2})]
    assert (broken["status"], broken["status_message"]) == ("error", "KeyError: 'gone'")
    assert broken["events"][0]["attributes"]["exception.type"] == "KeyError"


READING_EVAL = """
    from evalfleet import Eval, scorers

    SHARED = [3, 1, 2]
    ANSWERS = {"sort": SHARED, "2+3": 5, "3>1": True}

    def agent(input):
        return (word for word in "ab") if input == "stream" else ANSWERS[input]

    def same_items(output, expected, case):
        case.metadata.clear()
        if isinstance(output, list):
            output.sort()
            expected.reverse()
            return output == sorted(expected)

    async def untouched(output, metadata):
        return metadata == {"level": "easy"} and output != [1, 2, 3]

    scores = [same_items, scorers.exact_match, untouched, scorers.latency_limit(60)]
    lists = Eval("lists", data="lists.jsonl", task=agent, scores=scores, trials=2)
    cells = Eval("cells", data="cells.csv", task=agent)
    pushed = Eval("pushed", dataset="cells", task=agent)
    exported = Eval("exported", data="exported.jsonl", task=agent)
"""


def test_each_scorer_has_its_own_copy_and_none_scores_a_stream(project):
    project.write("reading.py", READING_EVAL)
    rows = [{"input": input, "expected": [1, 2, 3], "level": "easy"} for input in ("sort", "stream")]
    project.write_jsonl("lists.jsonl", rows)
    project.run("run", "reading.py:lists", code=1)
    results = project.export()
    for result in results[:2]:
        assert list(result["scores"].values()) == [1, 0, 1, 1]
        assert (result["output"], result["expected"]) == ([3, 1, 2], [1, 2, 3])
    assert results[2]["scores"] == {}
    assert ["unread stream or generator" in error for error in results[2]["scorer_errors"].values()] == [
        True
    ] * 4


def test_a_cell_equals_the_value_that_it_spells_also_in_a_dataset(project):
    project.write("reading.py", READING_EVAL)
    project.write("cells.csv", "input,expected\n2+3,5\n3>1,TRUE\n")
    project.read("dataset", "push", project.root / "cells.csv", "--name", "cells")
    project.write("exported.jsonl", project.read("dataset", "export", "cells").stdout)
    again = project.read_json("dataset", "push", project.root / "exported.jsonl", "--name", "cells")
    assert again["unchanged"] == 2
    for name in ("cells", "pushed", "exported"):
        assert project.json("run", f"reading.py:{name}")["summary"]["scores"]["exact_match"]["mean"] == 1
        assert [(own["expected"], own["metadata"]) for own in project.export()] == [("5", {}), ("TRUE", {})]
