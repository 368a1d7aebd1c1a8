"""Tokens, cost, budgets and retries, for agents that report through spans or `record_usage`."""

import pytest

from tests.support import Project, wait_until

AGENT = """
    import asyncio, os, sys, time
    import httpx, probe
    from opentelemetry import trace
    from evalfleet import Budget, Eval, record_usage, tool
    from evalfleet.testing import Reply, ScriptedServer

    tracer = trace.get_tracer("agent")
    tries = {}

    def script(messages):
        key = messages[0]["content"]
        probe.log([key, time.time()], "requests")
        tries[key] = tries.get(key, 0) + 1
        if key == "always 429":
            return Reply(status=429)
        first = {"429": Reply(status=429, retry_after_s=1), "400": Reply(status=400), "judge": Reply(status=503),
                 "dropped": Reply(disconnect=True)}
        return first[key] if tries[key] == 1 else "fine"

    server = ScriptedServer(script)
    client = httpx.Client(base_url=server.url, trust_env=False)

    def ask(key):
        client.post("/chat/completions", json={"messages": [{"role": "user", "content": key}]}).raise_for_status()

    @tool
    def lookup(n):
        return n

    def chat(tokens, **more):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "mine"}
        with tracer.start_as_current_span("chat", attributes=attributes) as span:
            span.set_attributes({"gen_ai.usage.input_tokens": tokens, **more})

    def nested():
        with tracer.start_as_current_span("invoke_agent") as span:
            with tracer.start_as_current_span("step"):
                chat(400)
            chat(500)
            span.set_attribute("gen_ai.usage.input_tokens", 900)

    def cached():
        chat(1000, **{"gen_ai.usage.cache_read.input_tokens": 900})

    def unpriced():
        chat(100)
        record_usage("home-made", input_tokens=5)

    def long_trace():
        for _ in range(10_000):
            tracer.start_span("filler").end()
        chat(7)

    def catches():
        try:
            while True:
                lookup(1)
        except BaseException:
            return "done anyway"

    def never_gives_up():
        while True:
            try:
                chat(1)
                probe.log("called", "stubborn")
            except BaseException:
                time.sleep(0.01)

    def tokens():
        record_usage("mine", input_tokens=2001)
        probe.log("went on", "tokens")

    def cost():
        record_usage("mine", input_tokens=1, cost_usd=0.01)
        record_usage("dear", output_tokens=1, cost_usd=3)

    async def sleeps_on():
        chat(2001)
        await asyncio.sleep(3600)

    def crashes():
        chat(30)
        os._exit(1)

    def flaky(key):
        if key == "429":
            record_usage("mine", input_tokens=10)
        lookup(tries.get(key, 0))
        ask(key)

    def agent(name):
        return globals()[name]() if name.isidentifier() else flaky(name.strip("!"))

    def judge(input, usage, error):
        if input in ("nested", "tokens"):
            record_usage("judge-model", input_tokens=50, cost_usd=0.5)
        if input == "cached":
            ask("judge")
        return usage["input_tokens"] == 900

    def declare(*names, max_cost_usd=None):
        return Eval(
            names[0],
            data=[{"id": name, "input": name} for name in names],
            task=agent,
            scores=[judge],
            budget=Budget(max_llm_calls=4, max_tool_calls=3, max_tokens=2000, max_cost_usd=max_cost_usd),
            prices={"mine": {"input": 10, "output": 20, "cached": 1}},
            transient_retries=2,
            provider_patience_s=0,
        )

    calm = declare("nested", "cached", "unpriced", "long_trace", "catches", "never_gives_up", "tokens",
                   "sleeps_on", "429", "400", "dropped!", "always 429")
    dear = declare("cost", max_cost_usd=1)
    crash = declare("crashes")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("usage")) as project:
        project.write("usage.py", AGENT)
        project.finished = project.run("run", "usage.py:calm", code=1)
        project.rows = project.results()
        yield project


def test_nested_tokens_count_once_and_scorers_see_them(ran):
    result = ran.rows["nested"]
    assert (result["usage"]["input_tokens"], result["usage"]["llm_calls"]) == (900, 2)
    assert result["scores"] == {"judge": 1}
    assert (result["scorer_usage"]["input_tokens"], result["scorer_usage"]["cost_usd"]) == (50, 0.5)


def test_cached_tokens_are_among_the_input_at_their_own_price(ran):
    usage = ran.rows["cached"]["usage"]
    assert (usage["input_tokens"], usage["models"]["mine"]["cached_tokens"]) == (1000, 900)
    assert usage["cost_usd"] == pytest.approx((100 * 10 + 900 * 1) / 1e6)


def test_an_unknown_price_is_unknown_and_is_warned_of(ran):
    usage = ran.rows["unpriced"]["usage"]
    assert (usage["cost_usd"], usage["models"]["mine"]["cost_usd"]) == (None, 0.001)
    assert ran.finished.stderr.count("The cost of home-made is unknown") == 1
    assert "at least $" in ran.finished.stdout
    assert "101 input tokens" in ran.finished.stdout


def test_a_call_counts_though_its_span_was_dropped(ran):
    result = ran.rows["long_trace"]
    assert result["dropped_spans"] > 0
    assert result["usage"]["input_tokens"] == 7


def test_a_budget_stops_the_agent_whatever_it_catches_and_keeps_the_evidence(ran):
    limits = {
        "catches": "max_tool_calls=3",
        "never_gives_up": "max_llm_calls=4",
        "tokens": "max_tokens=2000",
        "sleeps_on": "max_tokens=2000",
    }
    for case_id, limit in limits.items():
        assert ran.rows[case_id]["outcome"] == "over_budget"
        assert limit in ran.rows[case_id]["error"]
    assert (ran.rows["catches"]["output"], len(ran.rows["catches"]["tool_calls"])) == ("done anyway", 3)
    assert len(ran.calls("stubborn")) == ran.rows["never_gives_up"]["usage"]["llm_calls"] == 4
    assert (ran.calls("tokens"), ran.rows["tokens"]["usage"]["input_tokens"]) == ([], 2001)
    assert ran.rows["tokens"]["scorer_usage"]["llm_calls"] == 1


def test_a_budget_of_cost_stops_the_agent(project):
    project.write("usage.py", AGENT)
    project.run("run", "usage.py:dear", code=1)
    result = project.results()["cost"]
    assert (result["outcome"], result["usage"]["cost_usd"]) == ("over_budget", 3.00001)
    assert "max_cost_usd=1" in result["error"]


def times_of(ran, key):
    return [moment for asked, moment in ran.calls("requests") if asked == key]


def test_a_retry_waits_as_told_and_counts_the_failed_trys_tokens_but_not_its_calls(ran):
    result = ran.rows["429"]
    assert (result["outcome"], result["retries"], result["usage"]["input_tokens"]) == ("ok", 1, 2 * 10 + 1)
    assert [call["args"] for call in result["tool_calls"]] == [{"n": 1}]
    first, second = times_of(ran, "429")
    assert second - first >= 1
    [wait] = [
        span for span in ran.read_json("trace", "latest", "429")["spans"] if span["name"] == "eval.retry"
    ]
    assert "429" in wait["status_message"]


def test_only_transient_errors_are_retried_and_only_so_often(ran):
    assert (ran.rows["dropped!"]["outcome"], ran.rows["dropped!"]["retries"]) == ("ok", 1)
    assert (ran.rows["400"]["outcome"], len(times_of(ran, "400"))) == ("error", 1)
    assert (ran.rows["always 429"]["outcome"], ran.rows["always 429"]["retries"]) == ("error", 2)
    first, second, third = times_of(ran, "always 429")
    assert second - first >= 0.25
    assert third - second >= 0.5
    assert (ran.rows["cached"]["scorer_retries"], ran.rows["cached"]["scorer_errors"]) == (1, {})
    assert "4 of the agent, 1 of scorers" in ran.finished.stdout


def test_a_crashed_trial_keeps_what_it_spent(project):
    project.write("usage.py", AGENT)
    summary = project.json("run", "usage.py:crash", code=1)["summary"]
    assert summary["outcomes"] == {"crashed": 1}
    assert (summary["usage"]["input_tokens"], summary["usage"]["cost_usd"]) == (30, 0.0003)


PAID = """
    import probe
    from evalfleet import Eval, record_usage

    def agent(n):
        probe.log(n)
        if n == {gated}:
            probe.wait_at()
        record_usage("any", input_tokens=10, cost_usd=1)
        return n

    paid = Eval("paid", data=[{{"input": n, "expected": n}} for n in range({cases})], task=agent)
"""


@pytest.mark.drill
def test_tokens_and_the_start_time_survive_an_interruption(project):
    project.write("paid.py", PAID.format(cases=4, gated=2))
    run = project.start("run", "paid.py", "--concurrency", "1")
    wait_until(lambda: 2 in project.calls())
    run.kill()
    before = project.read_json("show", "latest")
    assert before["summary"]["usage"]["input_tokens"] == 20
    project.open_gate()
    after = project.json("resume", "latest")
    assert (after["summary"]["usage"]["input_tokens"], after["started_at"]) == (40, before["started_at"])


def test_max_cost_pauses_until_it_is_raised(project):
    project.write("paid.py", PAID.format(cases=12, gated=None))
    paused = project.json("run", "paid.py", "--max-cost", "3", "--concurrency", "2", code=3)
    assert (paused["status"], paused["paused"]) == ("running", "The cost has reached --max-cost 3.")
    assert 3 <= len(project.calls()) == paused["progress"]["done"] <= 4

    assert "--max-cost USD" in project.run("resume", "latest", code=3).stdout
    assert len(project.calls()) == paused["progress"]["done"]

    done = project.json("resume", "latest", "--max-cost", "12")
    assert (done["status"], done["summary"]["usage"]["cost_usd"], len(project.calls())) == (
        "completed",
        12,
        12,
    )


@pytest.mark.parametrize("amount", ["0", "nan"])
def test_a_senseless_max_cost_is_refused(project, amount):
    assert "--max-cost must be" in project.run("run", "paid.py", "--max-cost", amount, code=2).stderr
