"""A provider that stays away pauses the run, with its reason, and costs no trial."""

import socket

import pytest

from tests.support.strained_provider import StrainedProvider

EVAL = """
    import json, os, urllib.request
    from evalfleet import Eval, scorers

    def ask(prompt, model="m"):
        body = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]}).encode()
        key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
        try:
            return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
        except Exception as error:
            return f"Sorry: {error}"

    async def blocks_the_loop(prompt):
        return ask(prompt)

    def judge(output):
        return ask("judge", "judge") == "ok"

    def declare(name, task=ask, cases=6, **more):
        data = [{"id": str(n), "input": f"q{n}", "expected": "ok"} for n in range(cases)]
        return Eval(name, data=data, task=task, **more)

    default = declare("default")
    brief = declare("brief", provider_patience_s=1)
    none = declare("none", provider_patience_s=0)
    judged = declare("judged", str, scores=[judge], scorer_timeout_s=2)
    judged_briefly = declare("judged_briefly", str, scores=[judge], provider_patience_s=1)
    blocking = declare("blocking", blocks_the_loop, 2, timeout_s=2)
    capped = declare("capped", cases=12, quotas={"m": {"requests_per_min": 200}})

    if __name__ == "__main__":
        brief.run()
"""


@pytest.fixture
def provider(project):
    with StrainedProvider() as provider:
        project.env |= provider.env
        project.write("asks.py", EVAL)
        yield provider


def score(experiment):
    [stats] = experiment["summary"]["stats"].values()
    return stats["value"], stats["scored"]


def test_an_outage_that_outlasts_the_patience_is_exit_3_and_resuming_loses_nothing(project, provider):
    key = provider.env["OPENAI_API_KEY"]
    provider.trouble = lambda prompt, earlier: (
        None if earlier + len(provider.accepted) < 2 else (503, {}, f"No {key}")
    )
    paused = project.run("run", "asks.py:brief", "--concurrency", "1", "--json", code=3)
    assert "The provider of m at http://127.0.0.1" in paused.json["paused"]
    assert "HTTP 503" in paused.json["paused"]
    assert key not in paused.stdout + paused.stderr
    assert (paused.json["progress"]["done"], paused.json["verdict"]) == (2, None)

    provider.trouble = lambda prompt, earlier: None
    assert score(project.json("resume", "latest")) == (1, 6)
    assert {result["attempts"] for result in project.export()} == {1}


def test_under_eval_run_it_raises_with_the_reason(project, provider):
    provider.trouble = lambda prompt, earlier: 502
    assert "is paused. The provider of m" in project.python("asks.py", code=1).stderr
    assert project.read_json("show", "latest", code=None)["progress"]["done"] == 0


def test_spent_credit_pauses_at_once(project, provider):
    provider.trouble = lambda prompt, earlier: (
        429,
        {},
        {"error": {"code": "insufficient_quota", "message": "Pay."}},
    )
    paused = project.json("run", "asks.py:default", code=3)
    assert "credit" in paused["paused"]
    assert set(provider.prompts.values()) == {1}


def test_an_address_that_has_never_answered_pauses_without_waiting_out_the_patience(project, provider):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        project.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        paused = project.json("run", "asks.py:default", code=3)
    assert "has never answered" in paused["paused"]
    assert paused["progress"]["done"] == 0


def test_no_patience_hands_the_errors_to_the_agent(project, provider):
    provider.trouble = lambda prompt, earlier: 503
    assert score(project.json("run", "asks.py:none")) == (0, 6)
    assert set(provider.prompts.values()) == {1}


def test_a_judge_is_held_past_its_deadline_and_its_outage_pauses_too(project, provider):
    provider.trouble = lambda prompt, earlier: (429, {"Retry-After": 2.5}, {}) if earlier == 0 else None
    ran = project.json("run", "asks.py:judged")
    assert (score(ran), ran["summary"]["provider"]["refused"]) == ((1, 6), 1)

    provider.trouble = lambda prompt, earlier: 529
    assert "The provider of judge" in project.json("run", "asks.py:judged_briefly", code=3)["paused"]


def test_a_wait_that_blocks_the_event_loop_counts_toward_no_trials_timeout_or_latency(project, provider):
    provider.trouble = lambda prompt, earlier: (
        (429, {"Retry-After": 4}, {}) if provider.refused == 0 else None
    )
    assert score(project.json("run", "asks.py:blocking")) == (1, 2)
    assert set(provider.prompts.values()) == {1, 2}
    assert all(result["duration_s"] < 4 for result in project.export())


def test_a_ceiling_spaces_requests_that_the_provider_would_take(project, provider):
    ran = project.json("run", "asks.py:capped")
    assert (score(ran), provider.refused) == ((1, 12), 0)
    assert provider.accepted[-1][0] - provider.accepted[0][0] > 1  # They are 0.3 s apart.


def test_a_request_whose_credentials_expire_while_it_is_held_is_made_anew(project, provider):
    provider.trouble = lambda prompt, earlier: {0: 503, 1: 403}.get(earlier)
    patch = "from evalfleet._boundary.holding import sending\n    sending._CREDENTIALS_LAST_S = 0\n"
    project.write("asks.py", f"{EVAL}\n    {patch}")
    ran = project.json("run", "asks.py:default")
    assert (score(ran), ran["summary"]["retries"]) == ((1, 6), 6)
