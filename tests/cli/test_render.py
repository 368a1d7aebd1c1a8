import json
import random
import subprocess
import sys

import click
import pytest

from evalfleet_cli.commands.options import parse_overrides
from evalfleet_cli.main import exit_for_error
from evalfleet_cli.output import exit_for_verdict
from evalfleet_cli.progress import Pace, ProgressWatcher, cost_warnings
from evalfleet_cli.render import text
from evalfleet_cli.render.listing import listing_lines
from evalfleet_cli.render.report import report_lines
from evalfleet_cli.render.trace import trace_lines
from evalfleet_cli.render.verdict import Table, Untrusted, markdown_lines
from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.base import figures
from evalfleet_core.base.errors import ExperimentFailed, InputError, RegistryError, RegistryUnavailable
from evalfleet_core.base.figures import UNSAFE
from evalfleet_core.exports.json_text import result_line
from evalfleet_core.gates.verdict import judge
from evalfleet_core.model.experiments import public
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.model_calls import COST_USD

ODD = "[/bold]\x1b]0;title\x07\x9b2J\r\n\u202e\ud835\x00é"
SPELLED = r"[/bold]\x1b]0;title\x07\x9b2J\r\n\u202e\ud835\x00é"


def result(case_id="eta", **fields):
    usage = {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 1, "cost_usd": None}
    return {
        "case_id": case_id,
        "trial": 0,
        "outcome": "ok",
        "input": "in",
        "expected": 1,
        "output": "1",
        "scores": {"match": 1.0},
        "scorer_errors": {},
        "error": None,
        "traceback": None,
        "printed": "",
        "usage": usage,
        "duration_s": 0.25,
        "attempts": 1,
        "truncated": [],
        "dropped_spans": 0,
        "tool_calls": [],
        "trace_id": "t",
        **fields,
    }


def experiment(results=(), max_errors="0", **fields):
    code = {"digest": "d" * 64, "eval_file": "orders.py"}
    ended = {
        "experiment_id": "experiment_1",
        "workspace_id": "w",
        "name": "orders",
        "status": "completed",
        "paused": None,
        "failure": None,
        "progress": {"done": len(results), "total": len(results)},
        "summary": summarize([(each["case_id"], each) for each in results], {"match": ScoreSpec("match")}),
        "tally": {"outcomes": {"ok": 9, "timeout": 1}, "scores": {"match": 0.8}, "scorer_errors": 2},
        "config": {},
        "plan": {"trials": 1, "code": code, "max_errors": max_errors},
        "scorers": [],
        "driver": "fleet",
        "driver_id": "d",
        "sealed": True,
        "excluded_workers": [],
        **dict.fromkeys(("subject_kind", "subject_id", "max_cost_usd")),
        "concurrency": None,
        "started_at": 1.0,
        "finished_at": 4.5,
        "explanation": None,
        "accepted_at": None,
        "suite_id": None,
        **fields,
    }
    return ended | {"verdict": judge(ended, {}, None).verdict if ended["status"] == "completed" else None}


def span(name, parent=None, start=0, **fields):
    times = {"start_ns": start, "end_ns": start + 20_000_000}
    return {"span_id": name, "parent_span_id": parent, "name": name, "status": "ok", "attributes": {}} | {
        **times,
        **fields,
    }


def exit_for_experiment(ended):
    return exit_for_verdict(ended["verdict"])


def plain(lines):
    return click.unstyle("\n".join(lines))


RAISED = result("raises", outcome="error", scores={}, error="ValueError: no such order")
TEN = [*(result(str(number)) for number in range(8)), result("wrong", scores={"match": 0.0}), RAISED]


def test_the_report_leads_with_the_headline_and_names_the_failure():
    assert plain(report_lines(experiment(TEN), [RAISED])).strip().splitlines() == [
        "orders: completed, 10 trials in 3.5s",
        "experiment_1",
        "",
        "Score  Value  95% interval    Trials",
        "match  0.800  0.490 to 0.943  9 scored, 1 failed (counted as 0)",
        "",
        "Outcomes  9 ok, 1 error",
        "Usage     10 tool calls",
        "",
        "Per trial    p50    p90    p99",
        "Latency    250ms  250ms  250ms",
        "",
        "Failures",
        "  raises  error  ValueError: no such order",
        "",
        "Look closer",
        "  evalfleet trace experiment_1 raises",
        "  evalfleet export experiment_1",
        "",
        "Gate failed with 1 error, over --max-errors 0.",
    ]


@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({"max_errors": "10%"}, 0, "1 error, within --max-errors 10% (1 trial)"),
        ({"max_errors": "9.9%"}, 1, "Gate failed"),
        ({"plan": None}, 1, "Gate failed"),
        ({"status": "running", "paused": "Ctrl-C"}, 3, "evalfleet resume experiment_1"),
        ({"status": "running"}, 3, "Not finished"),
        (
            {"status": "failed", "failure": {"reason": "No trace.", "case_ids": ["a", "b"]}},
            3,
            "trace.\nCases: a, b",
        ),
    ],
)
def test_the_verdict_and_the_exit_code_agree(fields, code, said):
    ended = experiment(TEN, **fields)
    assert exit_for_experiment(ended) == code
    assert said in plain(report_lines(ended, [RAISED]))


def test_low_scores_pass_and_the_lowest_is_the_one_to_look_at():
    results = [result(), result("-it's", trial=2, scores={"match": 0.0})]
    assert exit_for_experiment(experiment(results)) == 0
    assert """experiment_1 --trial 2 -- '-it'"'"'s'""" in plain(report_lines(experiment(results), results))


def test_errors_map_to_exit_codes():
    bad_input = [InputError(), *(RegistryError("", status) for status in (400, 404, 409, 413, 422))]
    no_verdict = [RegistryError("", 401), RegistryUnavailable(""), ExperimentFailed("")]
    assert {exit_for_error(error) for error in bad_input} == {2}
    assert {exit_for_error(error) for error in no_verdict} == {3}


def test_overrides_are_json_or_else_text():
    pairs = ("a=1", "b=[true]", "c=x=y", "d=007", "e=NaN", "f=1e999", "g=", 'h="1"')
    assert list(parse_overrides(pairs).values()) == [1, [True], "x=y", "007", "NaN", "1e999", "", "1"]
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(("model",))


def test_users_text_is_inert_in_every_view():
    odd = result(ODD, outcome="error", input=ODD, scores={ODD: 0.5}, scorer_errors={ODD: ODD}, error=ODD)
    odd |= {"printed": ODD, "traceback": ODD}
    ended = experiment([odd], name=ODD, config={ODD: ODD}, failure={"reason": ODD, "case_ids": [ODD]})
    ended["summary"]["stats"][ODD] = ended["summary"]["stats"]["match"]
    attributes = dict.fromkeys([names.INPUT, names.OUTPUT, names.SCORE_COMMENT], ODD)
    spans = [span(ODD, attributes=attributes, status="error", status_message=ODD)]
    views = (
        report_lines(ended, [odd]),
        listing_lines([ended]),
        trace_lines({"trace_id": ODD, "spans": spans}, odd, 200),
    )

    assert figures.safe(ODD) == SPELLED
    for view in map(plain, views):
        assert SPELLED[:30] in view
        assert not UNSAFE.search(view.replace("\n", ""))


def test_a_shell_reads_printed_commands_back_exactly():
    arguments = ["a b", "$(echo x)", "it's", "é\n\x1b7'\\", "\u202e", "*"]
    script = "evalfleet() { printf '%s\\0' \"$@\"; }; " + click.unstyle(text.command(*arguments))
    assert subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1] == arguments


def test_json_keeps_every_value_and_no_internals():
    odd = result(output=[ODD, "\\u0000", 9007199254740993])
    line = result_line(odd)
    assert json.loads(line) == odd
    assert line.startswith('{"case_id": "eta", "trial": 0, "outcome": "ok"')
    assert "é" in line
    assert not UNSAFE.search(line)
    assert experiment().keys() - public(experiment()).keys() == {"driver_id", "sealed", "tally"}


def test_figures():
    scores = [None, 0, 0.0001, 0.42, 0.9999, 1]
    assert list(map(figures.score, scores)) == ["n/a", "0.000", "0.001", "0.420", "0.999", "1.000"]
    durations = [0.0004, 0.25, 3.21, 42, 59.9, 3725]
    assert list(map(figures.duration, durations)) == ["0.4ms", "250ms", "3.2s", "42s", "1m 00s", "1h 02m"]
    assert list(text.table([["注文", "a"], ["x", "b"]])) == ["注文  a", "x     b"]


def test_a_trace_reads_as_a_tree():
    call = {names.INPUT: '{"id":7}', names.OUTPUT: "queued", names.STUBBED: True}
    cited = {names.SCORE_VALUE: 0.5, names.SCORER_VERSION: 2, names.SCORE_COMMENT: "half"}
    spans = [
        span("score.match", names.ROOT, 9, attributes=cited),
        span("lookup", names.AGENT, 3, status="error", status_message="KeyError: 7"),
        span("refund", names.AGENT, 2, attributes=call),
        span(names.AGENT, names.ROOT, 1),
        span(names.ROOT),
    ]
    shown = plain(trace_lines({"trace_id": "t", "spans": spans}, RAISED | {"printed": "one\ntwo\n"}, 100))
    assert shown[shown.index(names.ROOT) :].splitlines() == [
        "eval.case  20ms",
        "├─ eval.task  20ms",
        "│  ├─ refund  20ms  stubbed",
        '│  │    in    {"id":7}',
        "│  │    out   queued",
        "│  └─ lookup  20ms",
        "│       error KeyError: 7",
        "└─ score.match  0.500  scorer version 2",
        "     note  half",
        *("", "Error", "  ValueError: no such order"),
        *("", "Printed", "  one", "  two"),
    ]


def test_a_model_call_shows_its_last_message_its_reply_and_a_small_cost():
    call = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 20, COST_USD[0]: 0.000005}
    asked = [{"role": "system", "content": "Be brief. " * 50}, {"role": "user", "content": "Where is 7?"}]
    parts = [
        {"type": "reasoning", "content": "Hm. " * 50},
        {"type": "text", "content": "A moment.\x1b"},
        {"type": "tool_call", "name": "find", "arguments": {"id": 7}},
    ]
    genai = {
        "gen_ai.input.messages": json.dumps(asked),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]),
    }
    openinference = {
        "output.value": '{"id": "chatcmpl-1", "choices": []}',
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "Where is 7?",
        "llm.output_messages.0.message.content": "A moment.\x1b",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "find",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": '{"id": 7}',
    }
    for messages in (genai, openinference):
        trace = {"trace_id": "t", "spans": [span("chat", attributes=call | messages)]}
        assert plain(trace_lines(trace, None, 80)).splitlines()[2:] == [
            "chat  20ms  20 + 0 tokens  $0.000005",
            "  in    Where is 7?",
            '  out   A moment.\\x1b; calls find {"id": 7}',
        ]


def test_every_span_is_drawn_once_whatever_its_parent():
    chance = random.Random(0)
    tangled = [span(f"s{number}", f"s{chance.randrange(220)}") for number in range(200)]
    deep = [span(f"s{number}", f"s{number - 1}") for number in range(3000)]
    for spans in (tangled, deep):
        lines = plain(trace_lines({"trace_id": "t", "spans": spans}, None, 100)).splitlines()[2:]
        assert sorted(line.split()[-2] for line in lines) == sorted(each["name"] for each in spans)


def test_time_left_ignores_work_from_before_a_resume():
    pace = Pace()
    pace.record(100, 900)
    assert pace.time_left_s(900, 1000) is None
    pace.record(110, 920)
    assert pace.time_left_s(920, 1000) == 40


def test_without_a_terminal_progress_is_a_line_now_and_then(capsys):
    now = 0
    watcher = ProgressWatcher(resuming=True, live=False, clock=lambda: now)
    watcher.started(experiment(status="running", progress={"done": 10, "total": 100}))
    deserted = {"kind": "no_workers", "message": "No workers are running."}
    for now in range(16):
        busy = int(now <= 5)
        running = experiment(status="running", progress={"done": 10 + min(now, 5), "total": 100})
        watcher.advanced(running, running=4 * busy, stall=None if busy else deserted)

    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "Resuming orders: 10 of 100 trials done (experiment_1)",
        "Using the pinned code (orders.py, snapshot dddddddddddd). Later edits have no effect.",
        "15/100 trials (15%), 1 error, 2 scorer errors, 4 running, about 1m 25s left | match 0.800",
        "No workers are running. The run waits meanwhile.",
        *["15/100 trials (15%), 1 error, 2 scorer errors, waiting for workers | match 0.800"] * 2,
    ]


def test_the_live_bar_shows_markup_as_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    running = experiment(status="running", progress={"done": 10, "total": 100})
    running["tally"]["scores"] = {"[/bold]": 0.8}
    stderr = sys.stderr
    watcher = ProgressWatcher(resuming=False, live=True)
    watcher.started(running)
    watcher.notice("[red]away")
    watcher.close()

    shown = click.unstyle(capsys.readouterr().err)
    assert "10/100 trials (10%) · 1 error" in shown
    assert "[/bold] 0.800" in shown
    assert "[red]away" in shown
    assert sys.stderr is stderr


def test_a_cap_that_sees_no_cost_is_warned_of():
    capped = experiment(max_cost_usd=5)
    [warning] = cost_warnings(capped)
    assert "--max-cost limits nothing" in warning and "evalfleet[" not in warning
    capped["tally"]["cost_usd"] = 0.01
    assert cost_warnings(capped) == cost_warnings(experiment()) == []


def test_an_unknown_price_names_only_the_limits_that_are_set():
    free, capped, gated = experiment(), experiment(max_cost_usd=5), experiment()
    gated["plan"]["gates"] = {"max_total_cost_usd": 0}
    named = []
    for each in (free, capped, gated):
        each["tally"]["unpriced"] = ["mine"]
        (warning,) = cost_warnings(each)
        assert warning.startswith("The cost of mine is unknown")
        named.append([word for word in warning.split() if word.startswith("--")])
    assert named == [[], ["--max-cost"], ["--max-total-cost"]]


@pytest.mark.parametrize(
    "given",
    [
        "<img src=x>",
        "[a](http://b.test) @all #1",
        "`",
        "a`` *b* `",
        "a|b\\|c",
        "x\n\n# y",
        "end\\",
        "\x1b[2J",
    ],
)
def test_users_text_stays_in_one_code_span(given):
    from markdown_it import MarkdownIt

    verdict = {"result": "error", "reasons": [given], "warnings": [given], "baseline": None}
    lines = markdown_lines(given, verdict, [Table("T", ("A", "B"), [[Untrusted(given), "ours"]])], [])
    tokens = MarkdownIt("commonmark").enable("table").parse("\n".join(lines))
    parts = [child for token in tokens for child in token.children or () if child.content or child.tag]

    assert [part.type for part in parts if part.type != "text"] == ["code_inline"] * 4
    assert [part.content.strip() for part in parts if part.type == "text"] == [
        *("Gate failed:", "Warning:", "T", "A", "B", "ours")
    ]
    assert all(part.content.isprintable() for part in parts)
