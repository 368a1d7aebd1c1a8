"""What `compare` shows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evalfleet_cli.render.gates import Table, Theirs, table_lines
from evalfleet_cli.render.text import command, count, paint, safe, score
from evalfleet_core.wording import comparison as words
from evalfleet_core.wording.comparison import signed

Document = Mapping[str, Any]

_CASES_SHOWN = 5
_ROWS_SHOWN = 20


def comparison_lines(comparison: Document, closer: Sequence[Document]) -> Iterator[str]:
    """`closer` holds the first regressed cases in detail."""
    yield from table_lines(comparison_tables(comparison, closer))
    if closer:
        name = _name(closer[0])
        pair = [comparison[side]["experiment_id"] for side in ("baseline", "candidate")]
        yield ""
        yield paint("Look closer", "quiet")
        yield f"  {command('compare', *pair, '--case', name)}"


def comparison_tables(comparison: Document, closer: Sequence[Document]) -> Iterator[Table]:
    yield _sides(comparison["baseline"], comparison["candidate"])
    if not comparison["scores"]:
        return
    cases = comparison["cases"]
    yield _scores(comparison)
    yield _rules(comparison["scores"])
    yield _moved("Regressed", cases["regressed"])
    for case in closer:
        yield Table("A regressed case", (), [["Case", _name(case)], *_brief(case)])
    yield _moved("Improved", cases["improved"])
    yield _unpaired(cases)
    yield _slices(comparison["slices"])
    yield _errors(comparison["errors"])
    yield _differences(comparison["differences"])


def case_lines(case: Document) -> Iterator[str]:
    """Values are shortened to what a screen holds. `--json` gives them whole."""
    yield paint(f"Case {safe(_name(case))}", "strong")
    rows = [
        [Theirs(name), *map(score, (means["baseline"], means["candidate"]))]
        for name, means in case["scores"].items()
    ]
    yield from table_lines([Table("Scores", ("Score", "Baseline", "Candidate"), rows)])
    before, after = case["baseline"], case["candidate"]
    for side, result in (("Baseline", before), ("Candidate", after)):
        yield ""
        if result is None:
            yield f"{paint(side, 'strong')}: no result"
            continue
        yield f"{paint(side, 'strong')}: trial {result['trial']}, {safe(result['outcome'])}"
        for key in ("input", "expected", "output", "error"):
            repeated = (
                key in ("input", "expected") and result is after and before and before[key] == after[key]
            )
            if not repeated and (key == "output" or result.get(key) is not None):
                yield f"  {paint(f'{key:<8}', 'quiet')}  {safe(_json(result.get(key)), 2000)}"
    yield from table_lines([Table("Tool calls", (), _parting(case))])


def _sides(before: Document, after: Document) -> Table:
    rows: list[list[str]] = [
        ["Eval", Theirs(before["name"]), Theirs(after["name"]), ""],
        ["Experiment", Theirs(before["experiment_id"]), Theirs(after["experiment_id"]), ""],
        ["Trials", f"{before['trials']:,}", f"{after['trials']:,}", ""],
    ]
    rows += words.costs(before, after)
    return Table("Comparison", ("", "Baseline", "Candidate", "Change"), rows)


def _scores(comparison: Document) -> Table:
    header = (
        "Score",
        "Baseline",
        "Candidate",
        "Change",
        "95% interval",
        "Adjusted p",
        "Up",
        "Down",
        "Verdict",
    )
    rows = [
        [
            Theirs(name),
            score(row["baseline"]),
            score(row["candidate"]),
            signed(row["delta"]),
            " to ".join(map(signed, row["ci95"] or ())),
            "" if row["adjusted_p_value"] is None else f"{row['adjusted_p_value']:.2g}",
            f"{row['improved']:,}",
            f"{row['regressed']:,}",
            row["verdict"],
        ]
        for name, row in comparison["scores"].items()
    ]
    title = f"Scores over {count(comparison['cases']['paired'], 'paired case')}"
    if comparison["tolerance"]:
        title += f", with a tolerance of {comparison['tolerance']:g}"
    return Table(title + (", gated per case" if comparison["per_case"] else ""), header, rows)


def _rules(scores: Mapping[str, Document]) -> Table:
    rows = [
        [
            Theirs(name),
            f"{row['pairs']:,}",
            words.rule(row),
            words.detectable_drop(row),
        ]
        for name, row in scores.items()
        if row["rule"]
    ]
    return Table(
        "How each was judged", ("Score", "Pairs", "Rule", "Smallest detectable drop (80% power)"), rows
    )


def _moved(title: str, listed: Document) -> Table:
    shown = listed["items"][:_CASES_SHOWN]
    rows = [
        [
            "" if index else _name(case),
            Theirs(name),
            *map(score, (means["baseline"], means["candidate"])),
        ]
        for case in shown
        for index, (name, means) in enumerate(case["scores"].items())
    ]
    title += f": {count(listed['count'], 'case')}"
    if listed["count"] > len(shown):
        title += f", of which these {len(shown)} moved most"
    return Table(title, ("Case", "Score", "Baseline", "Candidate"), rows)


def _brief(case: Document) -> list[list[str]]:
    rows: list[list[str]] = []
    for side in ("baseline", "candidate"):
        if result := case[side]:
            failed = result["outcome"] != "ok"
            said = Theirs(result["error"] or result["outcome"]) if failed else _json(result.get("output"))
            rows.append([f"{side.capitalize()} {'error' if failed else 'output'}", said])
    return rows + _parting(case)


def _parting(case: Document) -> list[list[str]]:
    results = case["baseline"], case["candidate"]
    if not (all(results) and any(result.get("tool_calls") for result in results)):
        return []
    cut = any("tool_calls" in result.get("truncated", ()) for result in results)
    note = [["Note", words.CALLS_CUT]] if cut else []
    if not (parting := case["divergence"]):
        return [["Trajectories", "the same calls, with the same results"], *note]
    rows = [["Trajectories", f"part at tool call {parting['index'] + 1}: {words.PARTINGS[parting['kind']]}"]]
    for side in ("baseline", "candidate"):
        rows.append([f"{side.capitalize()} call", _call(parting[side], parting["kind"] == "result")])
    if parting["kind"] != "result" and (earlier := parting["first_changed_result"]) is not None:
        rows.append(["Before that", f"tool call {earlier + 1} was answered differently"])
    return rows + note


def _call(call: object, answered: bool) -> str:
    if not isinstance(call, Mapping):
        return "none" if call is None else _json(call)
    if answered:
        return Theirs(f"{call.get('name')} gave {call.get('error') or _json(call.get('result'))}")
    return Theirs(f"{call.get('name')} {_json(call.get('args'))}")


def _unpaired(cases: Document) -> Table:
    rows = [
        [label, f"{cases[key]['count']:,}", _names(cases[key]["items"][:_CASES_SHOWN], cases[key]["count"])]
        for key, label in words.UNPAIRED.items()
        if cases[key]["count"]
    ]
    return Table("Cases that differ", ("Kind", "Cases", "Ids"), rows)


def _slices(slices: Sequence[Document]) -> Table:
    rows = [
        [
            Theirs(f"{row['key']}={row['value']}"),
            Theirs(row["score"]),
            f"{row['pairs']:,}",
            score(row["baseline"]),
            score(row["candidate"]),
            signed(row["delta"]),
        ]
        for row in slices[:_CASES_SHOWN]
    ]
    return Table(
        "Slices that moved most", ("Slice", "Score", "Pairs", "Baseline", "Candidate", "Change"), rows
    )


def _errors(errors: Document) -> Table:
    rows = []
    for old, new, group in list(words.causes(errors))[:_CASES_SHOWN]:
        cause = Theirs(f"{group['scorer'] or group['kind']}: {group['error']}")
        rows.append([f"{old:,}", f"{new:,}", cause, _names(group["examples"][:3], 0)])
    return Table("Errors by cause", ("Baseline", "Candidate", "Such as", "In"), rows)


def _differences(differences: Sequence[Document]) -> Table:
    rows = [[row["kind"], Theirs(row["name"]), _change(row)] for row in differences[:_ROWS_SHOWN]]
    if more := len(differences) - len(rows):
        rows.append(["", f"and {more:,} more", ""])
    return Table("What differs", ("Kind", "Name", "Change"), rows)


def _change(row: Document) -> str:
    if row["kind"] == "code":
        return str(row["change"])
    before, after = (safe(_json(row[side]), 70) for side in ("baseline", "candidate"))
    said = {"added": f"added: {after}", "removed": f"removed: {before}", "changed": f"{before} -> {after}"}
    return Theirs(said[row["change"]])


def _name(case: Document) -> Theirs:
    return Theirs(case.get("case_alias") or case["case_id"])


def _names(cases: Sequence[Document], total: int) -> Theirs:
    return Theirs(", ".join(map(_name, cases)) + (", …" if total > len(cases) else ""))


def _json(value: object) -> Theirs:
    return Theirs(json.dumps(value, ensure_ascii=False))
