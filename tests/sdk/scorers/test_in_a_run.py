"""The built-in scorers through the real command, where values are stored, and cross to a runner."""

import json

import pytest

from evalfleet.testing import Reply, ScriptedServer

ANSWERS = [
    ("answer_contains", "I would say D.", "A", 0),
    ("answer_contains", "Who knows?", "no", 0),
    ("answer_contains", "It is invalid.", "valid", 0),
    ("answer_contains", "340, or -34.", "34", 0),
    ("answer_contains", "<think>Lima?</think>Cusco", "Lima", 0),
    ("answer_contains", "It is 3,400.", 3400.0, 1),
    ("answer_contains", "Cafe\u0301s don\u2019t sell 2\u00a0kg", ["café", "don't ", "2 kg"], 1),
    ("required_facts", "-4 and कमला", {"facts": ["4", "कमल"]}, 0),
    ("required_facts", "It is 3,400.", {"facts": [3400]}, 1),
    ("exact_match", "C", ["B", "C"], 1),
    ("exact_match", "cafe\u0301", "café", 1),
    ("numeric", r"\boxed{3{,}400}", 400, 0),
    ("numeric", "1,5", 5, 0),
    ("numeric", "是\u20134", 4, 0),
    ("numeric", r"-\$3\,400", -3400, 1),
    ("numeric", "1/8 m^3 of CO2 [4]", 0.125, 1),
    ("choice", "Sorry, I cannot decide about that", "A", 0),
    ("choice", "A tough one. I pick (C).", "C", 1),
]


def test_answers(project):
    project.write_jsonl(
        "cases.jsonl", [{"input": reply, "expected": expected} for _, reply, expected, _ in ANSWERS]
    )
    project.write(
        "answers.py",
        """
        from evalfleet import Eval, scorers

        scores = [scorers.answer_contains, scorers.exact_match]
        scores += [scorers.required_facts(), scorers.numeric(), scorers.choice()]
        answers = Eval("answers", data="cases.jsonl", task=lambda reply: reply, scores=scores)
        """,
    )
    # Each case is meant for one scorer, and is an error for some of the others.
    project.run("run", "answers.py", code=1)

    found = [result["scores"][row[0]] for row, result in zip(ANSWERS, project.export(), strict=True)]
    assert found == [row[3] for row in ANSWERS]


def test_a_cell_equals_what_it_spells_in_a_file_and_in_a_dataset(project):
    path = project.write("typed.csv", "input,expected\n6,6\n0.25,0.25\ntrue,TRUE\nfalse,false\n1,TRUE\n7,8\n")
    project.write(
        "typed.py",
        """
        import json
        from evalfleet import Eval

        def parse(text):
            return json.loads(text)

        from_file = Eval("from_file", data="typed.csv", task=parse)
        pushed = Eval("pushed", dataset="typed", task=parse)
        """,
    )
    project.read("dataset", "push", path, "--name", "typed")

    for name in ("from_file", "pushed"):
        project.run("run", f"typed.py:{name}")
        assert [result["scores"]["exact_match"] for result in project.export()] == [1, 1, 1, 1, 0, 0]


def test_tool_calls(project):
    project.write(
        "calls.py",
        """
        from evalfleet import Eval, scorers, tool

        @tool
        def search(town, page=1):
            return []

        def claims(**call):
            return lambda: {"tool_calls": [{"name": "search", **call}]}

        LIMA = {"name": "search", "args": {"town": "Lima"}}
        FIRST_PAGE = {"name": "search", "args": {"town": "Lima", "page": 1}}
        CASES = {
            "stated": (lambda: search("Lima", 1), LIMA),
            "left out": (lambda: search("Lima"), FIRST_PAGE),
            "as text": (claims(arguments='{"town": "Lima"}'), FIRST_PAGE),
            "elsewhere": (claims(input={"town": "Suva"}), {"name": "search", "input": {"town": "Lima"}}),
            "unknown key": (claims(args={}), {"name": "search", "with": {"town": "Lima"}}),
            "also claimed": (lambda: {"found": search("Lima"), "tool_calls": [{"name": "erase"}]}, LIMA),
        }
        calls = Eval(
            "calls",
            data=[{"id": name, "input": name, "expected": {"tools": [case[1]]}} for name, case in CASES.items()],
            task=lambda name: CASES[name][0](),
            scores=[scorers.tool_arguments, scorers.forbidden_tools("erase")],
        )
        """,
    )
    project.run("run", "calls.py", code=1)

    results = project.export()
    assert [result["scores"].get("tool_arguments") for result in results] == [1, 1, 1, 0, None, 1]
    assert [result["scores"]["forbidden_tools:erase"] for result in results] == [1, 1, 1, 1, 1, 0]
    assert "unknown key 'with'" in results[4]["scorer_errors"]["tool_arguments"]


def test_the_judge_gets_a_picture_and_no_scorer_gets_a_stream(project):
    project.write(
        "judged.py",
        """
        from evalfleet import Eval, scorers

        PICTURE = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlh"}}
        judged = Eval(
            "judged",
            data=[{"id": "picture", "input": [PICTURE]}, {"id": "stream", "input": "stream"}],
            task=lambda given: iter("red") if given == "stream" else "red",
            scores=[scorers.judge("right", "Right?", model="m"), scorers.does_not_match("blue"), lambda output: 1],
        )
        """,
    )
    reply = 'Hm.</think>So:\n```JSON\n{"reason": "\\(r\\) is red", "choice": "pass"}\n```'
    with ScriptedServer(reply) as server:
        project.env["OPENAI_BASE_URL"] = server.url
        project.run("run", "judged.py", code=1)

    ((text, picture),) = (request.body["messages"][1]["content"] for request in server.requests)
    assert json.loads(text["text"])["input"] == ["[image 1]"]
    assert picture["image_url"]["url"] == "data:image/gif;base64,R0lGODlh"
    results = project.results()
    assert list(results["picture"]["scores"].values()) == [1, 1, 1]
    assert ["unread stream" in error for error in results["stream"]["scorer_errors"].values()] == [True] * 3


@pytest.mark.framework
def test_the_models_requests_stand_in_for_calls_that_nothing_recorded(project):
    project.write(
        "loop.py",
        """
        from openai import OpenAI
        from evalfleet import Eval, scorers

        def agent(question):
            messages = [{"role": "user", "content": question}]
            OpenAI(api_key="unused").chat.completions.create(model="m", messages=messages)
            return "Done."

        loop = Eval(
            "loop",
            data=[{"input": "Go", "expected": {"tools": [{"name": "erase", "args": {"table": "old"}}]}}],
            task=agent,
            scores=[scorers.tool_arguments, scorers.forbidden_tools("erase"), scorers.tool_used("erase")],
        )
        """,
    )
    with ScriptedServer(Reply(tool_calls=[{"name": "erase", "args": {"table": "old"}}])) as server:
        project.env["OPENAI_BASE_URL"] = server.url
        project.run("run", "loop.py", code=1)

    (result,) = project.export()
    assert result["scores"] == {"tool_arguments": 1, "forbidden_tools:erase": 0}
    assert all("model asked for" in detail["comment"] for detail in result["score_details"].values())
    assert "whether it ran is unknown" in result["scorer_errors"]["tool_used:erase"]
