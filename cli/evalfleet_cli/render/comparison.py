"""What `compare` shows."""

from collections.abc import Iterator, Mapping, Sequence

from evalfleet_cli.render.text import command, paint
from evalfleet_cli.render.verdict import Table, Untrusted, table_lines
from evalfleet_core import wording
from evalfleet_core.base.figures import as_json, count, safe, score
from evalfleet_core.gates.differences import same
from evalfleet_core.model.breakdown import Errors
from evalfleet_core.model.comparison import (
    ROLES,
    CaseComparison,
    CaseList,
    Comparison,
    Difference,
    GatedComparison,
    ListedCase,
    Means,
    Role,
    ScoreDecision,
    Side,
)
from evalfleet_core.model.results import CaseName
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.wording import case_name, signed

_CASES_SHOWN = 5
_ROWS_SHOWN = 20


def verdict_in(comparison: GatedComparison) -> Verdict | None:
    """Return the verdict that a comparison carries, which is none unless both sides are completed."""
    if any(comparison[side]["status"] != "completed" for side in ROLES):
        return None
    return {
        "result": comparison["verdict"],
        "reasons": comparison["reasons"],
        "baseline": comparison["baseline"]["experiment_id"],
        "compared_cases": comparison["cases"]["paired"],
        "failed": comparison["failed"],
        "warnings": comparison["warnings"],
        "gates": comparison["gates"],
    }


def comparison_lines(comparison: Comparison, closer: Sequence[CaseComparison]) -> Iterator[str]:
    """Yield a comparison for the terminal. `closer` holds the first regressed cases in detail."""
    yield from table_lines(comparison_tables(comparison, closer))
    if closer:
        pair = [comparison[side]["experiment_id"] for side in ROLES]
        look = command("compare", *pair, "--case", _name(closer[0]))
        yield from ("", paint("Look closer", "quiet"), f"  {look}")


def comparison_tables(comparison: Comparison, closer: Sequence[CaseComparison]) -> Iterator[Table]:
    yield _sides(comparison["baseline"], comparison["candidate"])
    if not comparison["scores"]:
        return
    cases = comparison["cases"]
    title = f"Scores over {count(cases['paired'], 'paired case')}"
    if comparison["tolerance"]:
        title += f", with a tolerance of {comparison['tolerance']:g}"
    yield _scores(
        title + (", gated per case" if comparison["per_case"] else ""), "Baseline", comparison["scores"]
    )
    if drift := comparison["drift"]:
        yield _scores(
            f"Against the anchor of {count(len(drift['anchor']), 'run')}", "Anchor", drift["scores"]
        )
    yield _rules(comparison)
    yield _moved("Regressed", cases["regressed"])
    for case in closer:
        yield Table("A regressed case", (), [["Case", _name(case)], *_brief(case)])
    yield _moved("Improved", cases["improved"])
    yield _unpaired(comparison)
    yield _slices(comparison)
    yield _errors(comparison["errors"])
    yield _differences(comparison["differences"])


def case_lines(case: CaseComparison) -> Iterator[str]:
    """Yield one case, with its values shortened to what a screen holds. `--json` gives them whole."""
    yield paint(f"Case {safe(_name(case))}", "strong")
    rows = [_means(*item) for item in case["scores"].items()]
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
                key in ("input", "expected") and result is after and before and same(before[key], result[key])
            )
            if not repeated and (key == "output" or result.get(key) is not None):
                yield f"  {paint(f'{key:<8}', 'quiet')}  {safe(_json(result.get(key)), 2000)}"
    yield from table_lines([Table("Tool calls", (), _divergence(case))])


def _sides(before: Side, after: Side) -> Table:
    rows: list[list[str]] = [
        ["Eval", Untrusted(before["name"]), Untrusted(after["name"]), ""],
        ["Experiment", Untrusted(before["experiment_id"]), Untrusted(after["experiment_id"]), ""],
        ["Trials", f"{before['trials']:,}", f"{after['trials']:,}", ""],
    ]
    rows += wording.costs(before, after)
    return Table("Comparison", ("", "Baseline", "Candidate", "Change"), rows)


def _scores(title: str, before: str, scores: Mapping[str, ScoreDecision]) -> Table:
    header = (
        "Score",
        before,
        "Candidate",
        "Change",
        "95% interval",
        "Adjusted p",
        "Better",
        "Worse",
        "Verdict",
    )
    rows = [
        [
            Untrusted(name + wording.direction(row)),
            score(row["baseline"]),
            score(row["candidate"]),
            signed(row["delta"]),
            " to ".join(map(signed, row["ci95"] or ())),
            "" if row["adjusted_p_value"] is None else f"{row['adjusted_p_value']:.2g}",
            f"{row['improved']:,}",
            f"{row['regressed']:,}",
            row["verdict"],
        ]
        for name, row in scores.items()
    ]
    return Table(title, header, rows)


def _rules(comparison: Comparison) -> Table:
    rows = [
        [Untrusted(name), f"{row['pairs']:,}", wording.rule(row), wording.detectable_drop(row)]
        for name, row in comparison["scores"].items()
        if row["rule"]
    ]
    return Table(
        "How each was judged", ("Score", "Pairs", "Rule", "Smallest detectable drop (80% power)"), rows
    )


def _moved(title: str, listed: CaseList) -> Table:
    shown = listed["items"][:_CASES_SHOWN]
    is_marked = any("history" in case for case in listed["items"])
    rows = [
        [
            "" if index else _name(case),
            *_means(*item),
            *(["" if index else _history(case)] if is_marked else []),
        ]
        for case in shown
        for index, item in enumerate(case["scores"].items())
    ]
    title += f": {count(listed['count'], 'case')}"
    if listed["count"] > len(shown):
        newly_broken = shown[0].get("history") == "newly_broken" if shown else False
        title += f", of which these {len(shown)} moved most" + (
            ", the newly broken first" if newly_broken else ""
        )
    return Table(title, ("Case", "Score", "Baseline", "Candidate", *(["History"] if is_marked else [])), rows)


def _history(case: ListedCase) -> str:
    return wording.HISTORIES[case["history"]] if "history" in case else ""


def _means(name: str, means: Means) -> list[str]:
    return [Untrusted(name), score(means["baseline"]), score(means["candidate"])]


def _brief(case: CaseComparison) -> list[list[str]]:
    rows: list[list[str]] = []
    for side in ROLES:
        if result := case[side]:
            failed = result["outcome"] != "ok"
            said = Untrusted(result["error"] or result["outcome"]) if failed else _json(result.get("output"))
            rows.append([f"{side.capitalize()} {'error' if failed else 'output'}", said])
    return rows + _divergence(case)


def _divergence(case: CaseComparison) -> list[list[str]]:
    results = [result for side in ROLES if (result := case[side])]
    if not (len(results) == 2 and any(result.get("tool_calls") for result in results)):
        return []
    cut = any("tool_calls" in result.get("truncated", ()) for result in results)
    note = [["Note", wording.CALLS_CUT]] if cut else []
    if not (parting := case["divergence"]):
        return [["Trajectories", "the same calls, with the same results"], *note]
    rows = [
        ["Trajectories", f"part at tool call {parting['index'] + 1}: {wording.PARTINGS[parting['kind']]}"]
    ]
    for side in ROLES:
        rows.append([f"{side.capitalize()} call", _call(parting[side], parting["kind"] == "result")])
    if parting["kind"] != "result" and (earlier := parting["first_changed_result"]) is not None:
        rows.append(["Before that", f"tool call {earlier + 1} was answered differently"])
    return rows + note


def _call(call: object, answered: bool) -> str:
    if not isinstance(call, Mapping):
        return "none" if call is None else _json(call)
    if answered:
        return Untrusted(f"{call.get('name')} gave {call.get('error') or _json(call.get('result'))}")
    return Untrusted(f"{call.get('name')} {_json(call.get('args'))}")


def _unpaired(comparison: Comparison) -> Table:
    rows = [
        [
            wording.UNPAIRED[kind],
            f"{listed['count']:,}",
            _names(listed["items"][:_CASES_SHOWN], listed["count"]),
        ]
        for kind in ("missing", "added", "changed")
        if (listed := comparison["cases"][kind])["count"]
    ]
    return Table("Cases that differ", ("Kind", "Cases", "Ids"), rows)


def _slices(comparison: Comparison) -> Table:
    rows = [
        [
            Untrusted(f"{row['key']}={row['value']}"),
            Untrusted(row["score"]),
            f"{row['pairs']:,}",
            score(row["baseline"]),
            score(row["candidate"]),
            signed(row["delta"]),
        ]
        for row in comparison["slices"][:_CASES_SHOWN]
    ]
    return Table(
        "Slices that moved most", ("Slice", "Score", "Pairs", "Baseline", "Candidate", "Change"), rows
    )


def _errors(errors: dict[Role, Errors]) -> Table:
    rows = []
    for old, new, group in list(wording.causes(errors))[:_CASES_SHOWN]:
        cause = Untrusted(f"{group['scorer'] or group['kind']}: {group['error']}")
        rows.append([f"{old:,}", f"{new:,}", cause, _names(group["examples"][:3], 0)])
    return Table("Errors by cause", ("Baseline", "Candidate", "Such as", "In"), rows)


def _differences(differences: Sequence[Difference]) -> Table:
    rows = [[row["kind"], Untrusted(row["name"]), _change(row)] for row in differences[:_ROWS_SHOWN]]
    if more := len(differences) - len(rows):
        rows.append(["", f"and {more:,} more", ""])
    return Table("What differs", ("Kind", "Name", "Change"), rows)


def _change(row: Difference) -> str:
    if row["kind"] == "code":
        return row["change"]
    before, after = (safe(_json(row[side]), 70) for side in ROLES)
    said = {"added": f"added: {after}", "removed": f"removed: {before}", "changed": f"{before} -> {after}"}
    return Untrusted(said[row["change"]])


def _name(case: CaseName) -> Untrusted:
    return Untrusted(case_name(case))


def _names(cases: Sequence[CaseName], total: int) -> Untrusted:
    return Untrusted(", ".join(map(_name, cases)) + (", …" if total > len(cases) else ""))


def _json(value: object) -> Untrusted:
    return Untrusted(as_json(value))
