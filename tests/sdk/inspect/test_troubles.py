"""What one sample does wrong costs no other, and an Inspect task is run as any eval is."""

import json

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support.inspect_ai import furnish

pytestmark = pytest.mark.framework


def test_a_sample_that_exits_costs_only_itself_and_its_containers_are_taken_down(project, tmp_path):
    with ScriptedServer("ok") as server:
        furnish(project, server.url)
        project.write("compose.yaml", "services:\n  default:\n    image: busybox\n    x-local: true\n")
        (tools := tmp_path / "bin").mkdir()
        (project.root / "docker").rename(tools / "docker")
        project.env |= {"PATH": f"{tools}:/usr/bin:/bin", "DOCKER_DIARY": (diary := tmp_path / "diary")}
        kinds = '["fine1", "exits", "fine2", "posts", "fine3"]'
        project.run(
            "run", "troubles.py", "--set", f"kinds={kinds}", "--set", "box=docker", code=1, timeout_s=220
        )

    results = project.results()
    assert (results.pop("exits")["outcome"], len(results)) == ("crashed", 4)
    assert [(own["scores"], own["usage"]["llm_calls"]) for own in results.values()] == [
        ({"answered": 1}, 1)
    ] * 4
    commands = [line.replace("=", " ").split() for line in diary.read_text().splitlines()]
    up, down = (
        {words[words.index("--project-name") + 1] for words in commands if verb in words}
        for verb in ("up", "down")
    )
    assert len(up) >= 2
    assert up <= down
    assert any("curl" in words for words in commands)
    assert not any(words[0] == "held" for words in commands)


def test_in_one_process_each_trouble_is_its_own_trials_and_runs_can_follow_each_other(project):
    project.write(
        "runs.py",
        """
        import json

        from inspect_ai import Task
        from inspect_ai.agent import react
        from inspect_ai.dataset import Sample
        from inspect_ai.scorer import includes
        from tasks import add
        from troubles import evaluation, troubles

        from evalfleet import InputError, from_inspect

        def told(ev, **options):
            report = ev.run(**options)
            return {own["case_id"]: own for own in report.results} | {"summary": report.summary}

        def desk(case):
            yield case.id

        def had_a_desk(env, case):
            return env == case.id

        def refusal(task, **config):
            try:
                from_inspect(task).run(config=config)
            except InputError as error:
                return str(error)

        model = evaluation.config
        hasty = from_inspect(troubles, config=model, timeout_s=3, environment=desk, scores=[had_a_desk])
        adding = Task([Sample("add", target="9", id="sum")], solver=react(tools=[add()]), scorer=includes())
        print(json.dumps({
            "troubles": told(evaluation, config={"kinds": ["raises", "spends", "posts", "unscorable", "refused"]}),
            "dead": told(evaluation, config={"kinds": ["fatal", "fine"]}, concurrency=1),
            "hasty": told(hasty, config={"kinds": ["hangs", "fine"]}),
            "held": told(evaluation, config={"kinds": ["held"], "seconds": 4}),
            "stubbed": told(from_inspect(adding, config=model, stubs={"add": 9})),
            "refusals": [
                refusal(troubles),
                refusal(troubles, model="nobody/x"),
                refusal(troubles, **model, kinds=["posts"], box="moon"),
                refusal(troubles, **model, kinds=["fine", "fine"]),
                refusal(Task([Sample("x")], early_stopping=object()), **model),
                refusal(Task([Sample("x")], approval="human"), **model),
                refusal(troubles, **model, batch=True),
            ],
        }))
        """,
    )
    refused = []

    def script(messages):
        asked, last = str([own for own in messages if own["role"] == "user"]), messages[-1]
        if "refused" in asked and not refused:
            refused.append(asked)
            return Reply(status=429, retry_after_s=0.1)
        if "held" in asked and asked not in refused:
            refused.append(asked)
            return Reply(status=429, retry_after_s=2.6)
        if "add" in asked:
            name, args = (
                ("submit", {"answer": str(last)}) if last["role"] == "tool" else ("add", {"a": 1, "b": 1})
            )
            return Reply(tool_calls=[{"name": name, "args": args}])
        return "ok"

    with ScriptedServer(script) as server:
        furnish(project, server.url)
        runs = json.loads(project.python("runs.py").stdout.splitlines()[-1])

    troubles = runs["troubles"]
    assert (troubles["raises"]["outcome"], troubles["raises"]["error"]) == (
        "error",
        "KeyError: 'its own fault'",
    )
    assert (troubles["spends"]["outcome"], troubles["spends"]["usage"]["llm_calls"]) == ("over_budget", 3)
    assert troubles["posts"]["outcome"] == "blocked"
    assert troubles["unscorable"]["scorer_errors"] == {"answered": "ValueError: no grade"}
    assert (troubles["refused"]["scores"], troubles["summary"]["provider"]["refused"]) == ({"answered": 1}, 1)
    assert (runs["dead"]["fatal"]["outcome"], runs["dead"]["fine"]["scores"]) == ("lost", {"answered": 1})
    assert (runs["hasty"]["hangs"]["outcome"], project.calls()) == ("timeout", ["cancelled"])
    assert runs["hasty"]["fine"]["scores"] == {"answered": 1, "had_a_desk": 1}
    held = runs["held"]["held"]  # The wait left too little of Inspect's own time limit.
    assert (held["scores"], held["retries"]) == ({"answered": 1}, 1)
    added = runs["stubbed"]["sum"]["tool_calls"][0]
    assert (added["result"], added["stubbed"]) == (9, True)
    causes = (
        "--set model=",
        "nobody",
        "'moon'",
        "two samples",
        "early_stopping",
        "human approver",
        "batch API",
    )
    for cause, refusal in zip(causes, runs["refusals"], strict=True):
        assert cause in refusal
