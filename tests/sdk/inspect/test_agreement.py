"""An unedited Inspect task gives on evalfleet what it gives in Inspect."""

import json
import re
import threading
from importlib.resources import files

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support.inspect_ai import GRADER, MODEL, as_inspect_has_it, furnish, start_reference

pytestmark = [pytest.mark.framework, pytest.mark.timeout(480)]

ROLES = {"grader": f"openai/{GRADER}"}
MODELS = "--set", f"model=openai/{MODEL}", "--set", f"role.grader=openai/{GRADER}"


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def call(name, **args):
    return Reply(tool_calls=[{"name": name, "args": args}])


def script(messages):
    """Get some of each task's samples right."""
    asked, last = text_of(next(m for m in messages if m["role"] == "user")), messages[-1]
    n = int(re.search(r"\d", asked)[0])
    if "GRADE" in asked:
        return f"It was checked.\nGRADE: {'I' if 'about 9' in asked else 'C'}"
    if asked.startswith("Use the tool"):
        return (
            call("submit", answer=text_of(last))
            if last["role"] == "tool" and n < 5
            else call("add", a=n, b=n)
        )
    if asked.startswith("Copy"):
        return (
            "Done." if last["role"] == "tool" else call("bash", command=f"head -{min(n, 2)} in.txt >out.txt")
        )
    return "It may be about 9" if n == 4 or (n == 5 and "epoch 2" in asked) else f"It is {2 * n}"


def test_embedded_four_kinds_of_task_give_inspects_scores_calls_tokens_and_metrics(project, tmp_path):
    with ScriptedServer(script) as server:
        furnish(project, server.url)
        (temporary := tmp_path / "tmp").mkdir()
        reference = start_reference(project, "tasks.py", model_roles=ROLES)
        suite = project.json("run", "inspect:tasks.py", *MODELS, env={"TMPDIR": temporary}, timeout_s=220)
        expected, asked = reference.wait().expect(0).json, len(server.requests)
        swept = "--sweep", f"model=openai/{MODEL},openai/{GRADER}", *MODELS[2:]
        night = project.json(
            "run", "inspect:tasks.py@plain", *swept, "--baseline", "previous", "--reuse", "latest"
        )
        asked = [request.body["model"] for request in server.requests[asked:]]
    experiments = {one["name"]: one for one in suite["experiments"]}
    ids = {name: one["experiment_id"] for name, one in experiments.items()}

    assert list(experiments) == ["plain", "with_tools", "graded", "sandboxed"]
    for name, experiment in experiments.items():
        assert as_inspect_has_it(project, experiment) == expected[name], name
        assert 0 < next(iter(experiment["summary"]["stats"].values()))["value"] < 1, name

    rows = project.export(ids["plain"])
    assert [(row["case_id"], row["trial"]) for row in rows] == [
        (str(n), k) for n in range(1, 7) for k in (0, 1)
    ]
    assert (rows[0]["input"], rows[0]["expected"], rows[0]["metadata"]) == ("What is 1+1?", "2", {"n": 1})
    assert rows[0]["scores"] == {"ends_well": 1, "shape/words": 3, "shape/is_short": 1}

    results = project.results(ids["with_tools"])
    roles = [message["role"] for message in results["t1"]["output"]["transcript"]]
    assert roles[:4] == ["system", "user", "assistant", "tool"]
    assert results["t1"]["tool_calls"][0]["result"] == 2
    assert "Three is unlucky" in results["t3"]["tool_calls"][0]["error"]
    assert (results["t5"]["outcome"], results["t5"]["output"]["limit"]) == ("ok", "message")

    summary = experiments["graded"]["summary"]
    assert (list(summary["usage"]["models"]), list(summary["scorer_usage"]["models"])) == ([MODEL], [GRADER])

    for arguments in ([ids["plain"]], [suite["suite_id"]], [ids["plain"], "--markdown"]):
        shown = project.read("show", *arguments).stdout
        assert re.search(r"own metrics.*accuracy \\?\(max\\?\)\W+0\.833", shown, re.S), shown
    assert [one for one in experiments.values() if "failed_teardowns" in one["summary"]] == []
    assert list(temporary.iterdir()) == []

    same, other = night["experiments"]
    assert (same["verdict"]["baseline"], same["verdict"]["compared_cases"]) == (ids["plain"], 6)
    assert (same["summary"]["usage"]["reused_calls"], asked) == (12, [GRADER] * 12)
    assert other["summary"]["task_metrics"] == same["summary"]["task_metrics"]

    no_provider = {"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None}
    replayed, stored = (
        project.json("replay", ids["sandboxed"], "2", env=no_provider),
        project.results(ids["sandboxed"]),
    )
    assert (replayed["scores"], replayed["output"]) == ({"file_holds": 1}, stored["2"]["output"])


@pytest.fixture
def lease_s():
    return 3


@pytest.mark.drill
def test_on_two_workers_with_one_killed_the_four_kinds_are_still_inspects(project, fleet):
    held, may_answer = set(), threading.Event()

    def holding(messages):
        """Keep a sample of each kind in flight, after a reply if it makes several requests."""
        asked = text_of(next(m for m in messages if m["role"] == "user"))
        is_its_last = messages[-1]["role"] == "tool" or "GRADE" in asked or "epoch" in asked
        if is_its_last and ("2+2" in asked or "file 2" in asked):
            held.add(asked)
            may_answer.wait(150)
        return script(messages)

    with ScriptedServer(script) as own, ScriptedServer(holding) as server:
        furnish(project, own.url)
        reference = start_reference(project, "mixed.py", model_roles=ROLES)
        env = project.env | {"OPENAI_BASE_URL": server.url}
        doomed = fleet.add_worker(concurrency=4, env=env)
        run = project.start("run", "inspect:mixed.py", *MODELS, "--json")
        run.wait_until(lambda: len(held) == 4, "a sample of each kind was in flight", timeout_s=150)
        fleet.add_worker(concurrency=8, env=env)
        doomed.kill()
        may_answer.set()
        experiment, expected = run.wait(200).expect(0).json, reference.wait().expect(0).json

    assert as_inspect_has_it(project, experiment) == expected["mixed"]
    assert {project.results()[case_id]["attempts"] for case_id in ("2", "12", "22", "32")} == {2}


def test_tau2_airline_runs_from_its_package_with_inspects_scores_and_metric(project):
    data = files("inspect_evals") / "tau2" / "data" / "domains" / "airline" / "tasks.json"
    tasks = json.loads(data.read_text(encoding="utf-8"))

    def airline(messages):
        """The user names its task, and the agent does what every other one needs."""
        if "<scenario>" in (scenario := text_of(messages[0])):
            squeezed = "".join(scenario.split())
            reasons = (
                "".join(task["user_scenario"]["instructions"]["reason_for_call"].split()) for task in tasks
            )
            number = next((n for n, reason in enumerate(reasons) if reason in squeezed), 1)
            return "###STOP###" if len(messages) > 2 else f"Task {number}"
        number = int(text_of(messages[1]).split()[1])
        wanted = tasks[number]["evaluation_criteria"]
        if number % 2 == 0 and wanted["actions"] and messages[-1]["role"] == "user":
            return Reply(
                tool_calls=[{"name": own["name"], "args": own["arguments"]} for own in wanted["actions"]]
            )
        return " ".join(["Done.", *wanted["communicate_info"]])

    with ScriptedServer(airline) as server:
        furnish(project, server.url, with_inspect_evals=True)
        name, chosen = "inspect_evals/tau2_airline", ["8", "11"]
        reference = start_reference(project, name, sample_id=chosen, task_args={"message_limit": 3})
        cases = [word for case_id in chosen for word in ("--case", case_id)]
        experiment = project.json("run", f"inspect:{name}", *MODELS[:2], "--set", "message_limit=3", *cases)
        expected = reference.wait().expect(0).json[name]

    assert as_inspect_has_it(project, experiment) == expected
    summary = experiment["summary"]
    assert 0 < summary["stats"]["airline_scorer"]["value"] == summary["task_metrics"][0]["value"] < 1
    # No model was given for the user, so Inspect plays it with the agent's.
    assert summary["role_usage"]["user"]["llm_calls"] == 2 * len(chosen)
