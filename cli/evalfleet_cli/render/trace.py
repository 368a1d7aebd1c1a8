"""What `evalfleet trace` prints of one trial: its case and result, its spans as a tree, and what went wrong."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from textwrap import indent

from evalfleet_cli.render.text import facts, paint
from evalfleet_core.base.figures import as_text, count, duration, preview, safe, score, usd
from evalfleet_core.model.results import Result, Span, Trace
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.messages import Part, exchange, has_messages, message
from evalfleet_core.traces.model_calls import ModelCall
from evalfleet_core.traces.pool import Pool
from evalfleet_core.traces.repeats import folded
from evalfleet_core.traces.tree import depth_first
from evalfleet_core.wording import case_name

_MAX_INDENT = 60


def trace_lines(trace: Trace, result: Result | None, width: int) -> list[str]:
    named = paint(f"trace {safe(trace['trace_id'])}", "quiet")
    tree = list(_tree(trace["spans"], Pool(trace.get("pool", {})), max(width, 80))) or [
        paint("No spans of this trace are stored.", "quiet")
    ]
    if not result:
        return [named, "", *tree]
    return [_heading(result), named, "", *_values(result, max(3 * width, 200)), "", *tree, *_notes(result)]


def _heading(result: Result) -> str:
    outcome = paint(safe(result["outcome"]), "good" if result["outcome"] == "ok" else "bad")
    attempts = f", on attempt {result['attempts']}" if result["attempts"] > 1 else ""
    case_id = paint(safe(case_name(result)), "strong")
    return f"{case_id}, trial {result['trial']}: {outcome} in {duration(result['duration_s'])}{attempts}"


def _values(result: Result, limit: int) -> list[str]:
    values = {"Input": result["input"], "Expected": result["expected"], "Output": result["output"]}
    shown = {
        label: preview(value, limit)
        for label, value in values.items()
        if value is not None or (label == "Output" and result["outcome"] == "ok")
    }
    shown["Scores"] = ", ".join(
        f"{safe(name)} {'skipped' if value is None else paint(score(value), 'strong')}"
        for name, value in result["scores"].items()
    )
    return facts(shown)


def _tree(spans: Sequence[Span], pool: Pool, width: int) -> Iterator[str]:
    trunks: list[str] = []
    once = folded(spans)
    for span, depth, is_last, has_children in depth_first(once.spans):
        branch = trunk = ""
        if depth:
            above = trunks[depth - 1][-_MAX_INDENT:]
            branch, trunk = (above + "└─ ", above + "   ") if is_last else (above + "├─ ", above + "│  ")
        trunks[depth:] = [trunk]
        yield paint(branch, "quiet") + "  ".join(filter(None, _label(span, once.calls.get(span["span_id"]))))
        margin = trunk + ("│ " if has_children else "  ")
        for mark, text in _details(pool.whole(span), max(width - len(margin) - 7, 40)):
            yield f"{paint(margin + mark.ljust(5), 'quiet')} {text}"


def _label(span: Span, call: ModelCall | None) -> list[str]:
    attributes, failed = span["attributes"], span["status"] == "error"
    name = safe(span["name"], 80)
    if isinstance(value := attributes.get(names.SCORE_VALUE), int | float):
        version = attributes.get(names.SCORER_VERSION)
        cited = "" if version is None else safe(f"scorer version {version}", 40)
        return [name, paint(score(value), "strong"), paint(cited, "quiet")]
    return [
        paint(name, "bad" if failed else "strong"),
        paint(duration((span["end_ns"] - span["start_ns"]) / 1e9), "quiet"),
        paint(_usage(span, call) if call else "", "quiet"),
        paint("stubbed", "warning") if attributes.get(names.STUBBED) else "",
        paint("blocked", "bad") if attributes.get(names.BLOCKED) else "",
        paint("unfinished", "warning") if attributes.get(names.UNFINISHED) else "",
    ]


def _usage(span: Span, call: ModelCall) -> str:
    model = "" if call.model is None or call.model in span["name"] else safe(call.model, 60)
    tokens = f"{call.input_tokens:,} + {call.output_tokens:,} tokens" if call.reported else ""
    return "  ".join(filter(None, (model, tokens, usd(call.cost_usd) if call.cost_usd else "")))


def _details(span: Span, limit: int) -> Iterator[tuple[str, str]]:
    attributes = span["attributes"]
    # These spans only repeat the values above the tree.
    repeats = _is_root(span) or span["name"] == names.AGENT or span["name"].startswith(("scorer.", "score."))
    for mark, text in () if repeats else _in_and_out(span):
        yield mark, safe(text, limit)
    if span["name"] == names.QUEUE and names.WORKER_ID in attributes:
        published = datetime.fromtimestamp(span["start_ns"] / 1e9).astimezone().isoformat(" ", "milliseconds")
        yield "sent", published
        yield "to", safe(f"worker {attributes[names.WORKER_ID]}", limit)
    if comment := attributes.get(names.SCORE_COMMENT):
        yield "note", safe(as_text(comment), 5 * limit)
    if span["status"] == "error" and not _is_root(span):
        yield "error", paint(safe(span.get("status_message", ""), limit), "bad")


def _in_and_out(span: Span) -> Iterator[tuple[str, str]]:
    """Yield a span's input and output. Of a prompt, only the last message: every call repeats the others."""
    asked, answered = exchange(span) if has_messages(span) else ([], [])
    for mark, messages, keys in (("in", asked[-1:], names.INPUTS), ("out", answered, names.OUTPUTS)):
        if parts := [part for stored in messages for part in message(stored).parts]:
            said = [part for part in parts if part.kind != "reasoning"] or parts
            yield mark, "; ".join(map(_part_text, said))
        elif key := next((key for key in keys if key in span["attributes"]), None):
            yield mark, as_text(span["attributes"][key])


def _part_text(part: Part) -> str:
    text = as_text(part.value)
    return f"calls {part.name} {text}" if part.kind == "call" else text


def _is_root(span: Span) -> bool:
    """Say whether it is a trial's root span, to whose name `atlanai` adds the case's position."""
    return span["name"] == names.ROOT or span["name"].startswith(f"{names.ROOT}.")


def _notes(result: Result) -> Iterator[str]:
    error, traceback = result["error"] or "", result["traceback"] or ""
    tracebacks = result.get("scorer_tracebacks", {})
    omitted = [f"The {field} was too large to store whole." for field in result["truncated"]]
    if result["dropped_spans"]:
        kept = ", which keeps its start and its end" if result.get("trace_cut") else ""
        omitted.append(f"{count(result['dropped_spans'], 'span')} did not fit in the trace{kept}.")
    sections = {
        "Error": traceback if error in traceback else f"{traceback.rstrip()}\n{error}",
        "Scorer errors": "\n".join(
            f"{name}: {cause}\n{indent(tracebacks.get(name, ''), '  ')}".rstrip()
            for name, cause in result["scorer_errors"].items()
        ),
        "Printed": result["printed"],
        "Not stored": "\n".join(omitted),
    }
    for title, text in sections.items():
        if text.strip():
            yield ""
            yield paint(title, "quiet")
            lines = safe(text.replace("\r\n", "\n").strip("\n"), multiline=True).split("\n")
            yield from (f"  {line}" for line in lines)
