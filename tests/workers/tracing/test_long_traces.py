"""A long conversation is stored small, and every reader sees it whole."""

import json
import sys
import zlib
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from sqlalchemy import func, select

from evalfleet_core.client.registry import Registry
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.schema import results, traces
from evalfleet_registry.store.traces import codec
from evalfleet_workers.forwarding import Forwarder
from evalfleet_workers.tracing.pooling import PoolWriter
from tests.support import Fleet, Project, Serve, wait_until
from tests.support.collector import Collector

PAGES = """
    import json, random

    def page(name):
        words = random.Random(name)
        return f"Page {name}.\\n" + " ".join(f"{words.getrandbits(32):x}" for _ in range(330))

    def prompts(case, turns):
        messages = [{"role": "user", "content": case}]
        for turn in range(turns):
            yield json.dumps(messages)
            messages.append({"role": "tool", "content": page(f"{case}-{turn}")})
"""
EVAL = """
    import os
    from opentelemetry import trace
    from evalfleet import Eval, tool
    import pages, probe

    read = tool(pages.page)

    def agent(turns, case):
        for turn, prompt in enumerate(pages.prompts(case.id, turns)):
            attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": prompt}
            trace.get_tracer("their-instrumentor").start_span("chat", attributes=attributes).end()
            read(f"{case.id}-{turn}")
        if case.id == "crash":
            os._exit(1)
        return "done"

    def last_page(tool_calls):
        return len(tool_calls[-1]["result"]) > 2000

    turns = {"long": 300, "short": 30, "crash": 4}
    ev = Eval("long", data=[{"id": key, "input": n} for key, n in turns.items() if key in CASES], task=agent,
              scores=[last_page])
"""
pages = SimpleNamespace()
exec(PAGES.replace("\n    ", "\n"), vars(pages))


def prompts_of(spans):
    return [span["attributes"]["gen_ai.input.messages"] for span in spans if span["name"] == "chat"]


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, tmp_path_factory):
    """A fleet that has run the short and the crashing case."""
    folder = tmp_path_factory.mktemp("long")
    with ExitStack() as stack:
        url = f"sqlite:///{folder / 'store.db'}"
        if request.param == "postgres":
            url = stack.enter_context(request.getfixturevalue("postgres_server").database())
        fleet, project = (
            stack.enter_context(Fleet(folder / "fleet", url)),
            stack.enter_context(Project(folder)),
        )
        collector = stack.enter_context(Collector())
        fleet.add_worker(env=collector.env)
        project.env |= fleet.env
        project.write("pages.py", PAGES)
        project.write("long.py", EVAL.replace("CASES", "('short', 'crash')"))
        experiment_id = project.json("run", "long.py", "--max-errors", "1")["experiment_id"]
        registry = stack.enter_context(closing(Registry(fleet.registry.url, fleet.api_key)))
        yield SimpleNamespace(
            url=url, fleet=fleet, project=project, registry=registry, id=experiment_id, collector=collector
        )


SHORT = list(pages.prompts("short", 30))
RESULTS = [pages.page(f"short-{turn}") for turn in range(30)]


def test_the_commands_give_whole_values(site):
    spans = site.project.read_json("trace", site.id, "short")["spans"]
    assert prompts_of(spans) == SHORT
    assert [span["attributes"]["atlan.output"] for span in spans if span["name"] == "page"] == RESULTS
    assert not any("pooled" in span for span in spans)
    assert site.project.read("trace", site.id, "short").stdout.count("Page short-28.") == 2
    assert [call["result"] for call in site.project.results(site.id)["short"]["tool_calls"]] == RESULTS


def test_a_crashed_trial_keeps_its_prompts(site):
    assert site.project.results(site.id)["crash"]["outcome"] == "crashed"
    assert prompts_of(site.registry.trace(site.id, "crash")["spans"]) == list(pages.prompts("crash", 4))


def test_every_route_gives_whole_values(site):
    trace_id = site.project.results(site.id)["short"]["trace_id"]
    listed = {trace["trace_id"]: trace for trace in site.registry.pages(f"experiments/{site.id}/traces")}
    assert prompts_of(listed[trace_id]["spans"]) == SHORT
    assert prompts_of(site.registry.traces(site.id, [trace_id, "0" * 32])[trace_id]) == SHORT
    assert (
        prompts_of(site.registry.call("GET", f"experiments/{site.id}/trace", case_id="short")["spans"])
        == SHORT
    )
    path = f"/eval/v1/experiments/{site.id}/traces/{trace_id}/spans"
    items = site.registry.request("GET", path, params={"limit": 100}).json()["items"]
    assert [item["input"] for item in items if item["name"] == "chat"] == list(map(json.loads, SHORT))


def test_the_collector_gets_whole_values(site):
    def heard():
        values = (pair for span in site.collector.spans for pair in span.attributes)
        return [pair.value.string_value for pair in values if pair.key == "gen_ai.input.messages"]

    wait_until(lambda: len(site.collector.roots()) >= 2, "the traces")
    assert set(SHORT) <= set(heard())


def test_the_viewer_shows_and_finds_whole_values(site):
    def get(path, **params):
        key = {"Authorization": f"Bearer {site.fleet.api_key}"}
        return site.fleet.registry.request(
            "GET", f"/experiments/{site.id}{path}", params=params, headers=key
        ).text

    assert "31 messages" in (page := get("/trial", case="short")) and RESULTS[28][-40:] in page
    assert prompts_of(json.loads(get("/trial/value", case="short", part="spans"))) == SHORT
    assert "case=short" in get("", q=RESULTS[29][-30:].upper())
    assert "case=short" not in get("", q="Page short-30.")


def test_a_result_is_stored_once_for_its_span_its_call_and_all_later_prompts(site):
    with closing(Database(site.url)) as database, database.read() as conn:
        evidence = func.length(results.c.evidence) + func.length(results.c.evidence_rest)
        own = results.c.case_id == "short", results.c.trace_id == traces.c.trace_id
        stored = conn.scalar(select(func.max(evidence + codec.STORED_BYTES)).where(*own))
    assert stored < 1.25 * len(zlib.compress("".join(RESULTS).encode()))


def test_a_rescore_a_retry_and_a_backup_keep_whole_values(site, tmp_path):
    rescored = site.project.json("rescore", site.id, "long.py", "--max-errors", "1")["experiment_id"]
    retried = site.project.json("retry", site.id, "--max-errors", "1")["experiment_id"]
    for derived in (rescored, retried):
        assert prompts_of(site.registry.trace(derived, "short")["spans"]) == SHORT
        result = site.project.results(derived)["short"]
        assert [call["result"] for call in result["tool_calls"]] == RESULTS
        assert result["scores"] == {"last_page": 1}
    with Project(tmp_path) as other:
        other.run("backup", tmp_path / "copy.gz", env={"EVALFLEET_DATABASE_URL": site.url})
        other.run("restore", tmp_path / "copy.gz")
        assert prompts_of(other.read_json("trace", site.id, "short")["spans"]) == SHORT


def test_three_hundred_turns_lose_nothing_and_are_read_in_little_memory(project):
    project.write("pages.py", PAGES)
    project.write("long.py", EVAL.replace("CASES", "('long',)"))
    summary = project.json("run", "long.py")["summary"]
    assert "cut_traces" not in summary
    assert project.database.stat().st_size < 1_000_000

    with Serve(
        project.root / "serve", env={"EVALFLEET_DATABASE_URL": f"sqlite:///{project.database}"}
    ) as serve:
        experiment_id = serve.request("GET", "/fleet/v1/experiment?ref=latest").json()["experiment_id"]
        before_mb = peak_mb(serve)
        whole = serve.request("GET", f"/fleet/v1/experiments/{experiment_id}/trace?case_id=long")
        serve.request("GET", f"/experiments/{experiment_id}/trial?case=long").raise_for_status()
        assert peak_mb(serve) - before_mb < 60 < len(whole.content) / 2e6
    assert prompts_of(whole.json()["spans"]) == list(pages.prompts("long", 300))


def peak_mb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def test_a_trace_past_the_limit_keeps_its_start_and_its_end_and_the_report_says_so(project):
    project.write(
        "many.py",
        """
        from opentelemetry import trace
        from evalfleet import Eval

        def agent(count):
            for n in range(count):
                trace.get_tracer("theirs").start_span(f"step {n}").end()

        def judged():
            trace.get_tracer("theirs").start_span("judge").end()
            return 1

        ev = Eval("many", data=[{"id": "many", "input": 12_000}, {"input": 1}], task=agent, scores=[judged])
        """,
    )
    assert "1 too long to keep whole, whose middle was dropped" in project.run("run", "many.py").stdout
    assert project.read_json("show", "latest")["summary"]["cut_traces"] == 1
    names = [span["name"] for span in project.read_json("trace", "latest", "many")["spans"]]
    assert {"step 0", "step 4999", "step 8750", "step 11999", "judge"} <= set(names)
    kept = sum(name.startswith("step") for name in names)
    assert project.results()["many"]["dropped_spans"] == 12_000 - kept >= 2000


def test_a_collector_that_refuses_a_huge_span_still_gets_the_others(caplog):
    sizes, exported, writer = [600_000, 700_000, 5_000_000, 800_000], [], PoolWriter()

    class Limited(SpanExporter):
        def export(self, spans):
            if sum(len(span.attributes["text"]) for span in spans) > 4_000_000:
                return SpanExportResult.FAILURE
            exported.append([len(span.attributes["text"]) for span in spans])
            return SpanExportResult.SUCCESS

    named = {
        "span_id": "1" * 16,
        "parent_span_id": None,
        "name": "s",
        "start_ns": 1,
        "end_ns": 2,
        "status": "ok",
    }
    spans = [item for size in sizes for item in writer.encode(named | {"attributes": {"text": "x" * size}})]
    with closing(Forwarder(Limited())) as forwarder:
        forwarder.offer({"trace_id": "1" * 32, "spans": spans})
    assert exported == [[600_000], [700_000], [800_000]]
    assert "1 of 1 traces did not reach" in caplog.text


@pytest.mark.framework
def test_the_boundary_and_a_real_instrumentor_share_one_copy_of_a_conversation(project, shared):
    provider = project.start(shared / "bench" / "long_provider.py", 30, program=sys.executable)
    env = {"OPENAI_BASE_URL": wait_until(lambda: provider.stdout.strip()), "OPENAI_API_KEY": "none"}
    project.write("long_agent.py", (shared / "bench" / "long_agent.py").read_text())
    project.write(
        "instrumented.py",
        """
        from openinference.instrumentation.openai import OpenAIInstrumentor
        from evalfleet import Eval
        from long_agent import agent

        OpenAIInstrumentor().instrument()

        async def task(question):
            return await agent(question)

        ev = Eval("long", data=[{"id": "q", "input": "q", "expected": "done"}], task=task)
        """,
    )
    project.run("run", "instrumented.py", env=env)

    spans = [span["attributes"] for span in project.read_json("trace", "latest", "q")["spans"]]
    theirs, ours = ([one for one in spans if key in one] for key in ("input.value", "gen_ai.input.messages"))
    assert len(theirs) == len(ours) == 31
    sent = [message["content"] for message in json.loads(theirs[-1]["input.value"])["messages"][2::2]]
    assert len(sent) == 30 and min(map(len, sent)) > 2500
    assert [theirs[-1][f"llm.input_messages.{n}.message.content"] for n in range(2, 61, 2)] == sent
    assert [
        one["parts"][0]["response"] for one in json.loads(ours[-1]["gen_ai.input.messages"])[2::2]
    ] == sent
    with closing(Database(f"sqlite:///{project.database}")) as database, database.read() as conn:
        assert conn.scalar(select(results.c.trace_bytes)) < 4 * len("".join(sent))
        assert conn.scalar(select(codec.STORED_BYTES)) < 1.5 * len(zlib.compress("".join(sent).encode()))
