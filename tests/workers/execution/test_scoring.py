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
