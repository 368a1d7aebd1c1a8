"""The judge through the real command, and the manual's pages on scorers and the scripted server."""

import json
import re
from collections import Counter

import pytest

from evalfleet.testing import Reply, ScriptedServer
from tests.support import CHECKOUT
from tests.support.stored import decoded_texts

KEY = "made-up-judge-key-0123456789"


def test_verdicts_failures_tokens_and_the_key(project):
    project.write(
        "judged.py",
        """
        from evalfleet import Eval, rate_limit, record_usage, scorers

        def agent(word):
            record_usage("agent-model", input_tokens=7, output_tokens=1, cost_usd=None if word == "bad" else 0.01)
            return word

        kind = scorers.judge(
            "kind", "Is it kind?", model="gpt-4o-mini", api_key_env="JUDGE", rate_limit=rate_limit("judge", 50)
        )
        judged = Eval(
            "judged",
            data=[{"id": word, "input": word} for word in ("good", "bad", "busy", "garbled", "refused")],
            task=agent,
            scores=[kind, scorers.cost_limit(0.01), scorers.latency_limit(200), scorers.json_schema({})],
            transient_retries=1,
        )
        """,
    )
    asked = Counter()

    def script(messages):
        word = json.loads(messages[-1]["content"])["output"]
        asked[word] += 1
        if word == "refused":
            return Reply(f"Incorrect key: {KEY}", status=401)
        if word == "busy" and asked[word] == 1:
            return Reply(status=429, retry_after_s=0)
        choice = "fail" if word == "bad" else "pass"
        return "Hmm." if word == "garbled" else json.dumps({"reason": f"It said {word}.", "choice": choice})

    with ScriptedServer(script) as server:
        project.env |= {"OPENAI_BASE_URL": server.url, "JUDGE": KEY}
        summary = project.json("run", "judged.py", code=1)["summary"]

    stats = summary["stats"]["judge:kind"]
    assert (stats["value"], stats["scored"], stats["scorer_errors"]) == (pytest.approx(2 / 3), 3, 2)
    assert asked == {"good": 1, "bad": 1, "busy": 2, "garbled": 1, "refused": 1}
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    assert summary["usage"]["input_tokens"] == 5 * 7
    for count in ("input_tokens", "output_tokens"):
        assert summary["scorer_usage"][count] == server.usage[count]
    refusals_seen = 1 + summary.get("scorer_retries", 0)
    assert summary["scorer_usage"]["llm_calls"] == server.usage["llm_calls"] + refusals_seen
    stats = summary["stats"]["cost_limit:0.01"]
    assert (stats["value"], stats["scored"], stats["scorer_errors"]) == (1, 4, 1)
    assert summary["scores"]["latency_limit:200"] == {"mean": 1, "count": 5}

    results = project.results()
    assert "It said bad." in json.dumps(results["bad"])
    assert "Incorrect key: [redacted]" in json.dumps(results["refused"])
    assert not any(KEY.encode() in path.read_bytes() for path in project.database.parent.glob("registry.db*"))
    assert not any(KEY in text for text in decoded_texts(f"sqlite:///{project.database}"))


def test_the_manuals_example_runs(project):
    text = (CHECKOUT / "docs/reference/scorers.md").read_text(encoding="utf-8")
    ((name, code),) = re.findall(r"^`(\w+\.py)`:\n\n```python\n(.*?)^```$", text, re.M | re.S)
    project.write(name, code)

    assert {stats["value"] for stats in project.json("run", name)["summary"]["stats"].values()} == {1}
