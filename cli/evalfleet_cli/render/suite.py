"""A suite in the terminal or as Markdown: its experiments, its leaderboard and its verdict."""

from collections.abc import Iterator, Sequence

from evalfleet_cli.render.text import command, interval, paint
from evalfleet_cli.render.verdict import (
    Table,
    Untrusted,
    accept_command,
    closing_lines,
    markdown_lines,
    metrics_table,
    table_lines,
    warning_lines,
)
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import (
    command_line,
    count,
    duration,
    duration_or_unknown,
    safe,
    score,
    usd_or_unknown,
)
from evalfleet_core.fresh.wording import fresh_trials
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.suites.arms import arm_label, settings_label
from evalfleet_core.suites.cost import fresh_trials_of, spent, spent_by_suite
from evalfleet_core.suites.leaderboard import LEGEND, LeaderboardRow, by_eval, marks, score_names
from evalfleet_core.suites.model import Suite
from evalfleet_core.wording import direction


def suite_lines(suite: Suite, rows: Sequence[LeaderboardRow]) -> list[str]:
    members, warnings = suite["experiments"], warning_lines(suite["verdict"])
    failing = suite["verdict"]["failing"] if suite["verdict"] else []
    return [
        "",
        f"{paint(safe(suite['suite_id']), 'strong')}: {_extent(suite)}",
        *table_lines([_experiments(members), _leaderboard(rows)]),
        *([f"  {paint(LEGEND, 'quiet')}"] if _is_swept(rows) else []),
        *table_lines([metrics_table(members)]),
        "",
        paint("Look closer", "quiet"),
        f"  {command('show', failing[0] if failing else members[0]['experiment_id'])}",
        f"  {command('export', suite['suite_id'])}",
        *(["", *warnings] if warnings else []),
        "",
        *suite_closing_lines(suite),
    ]


def suite_markdown_lines(suite: Suite, rows: Sequence[LeaderboardRow]) -> Iterator[str]:
    tables = [
        _experiments(suite["experiments"])._replace(title=_extent(suite).capitalize()),
        _leaderboard(rows),
        metrics_table(suite["experiments"]),
    ]
    yield from markdown_lines(suite["suite_id"], suite["verdict"], tables, _remedy(suite), _why_none(suite))
    if _is_swept(rows):
        yield from ("", LEGEND)


def suite_closing_lines(suite: Suite) -> list[str]:
    """Say why the command exits as it does, and what to do about it."""
    return closing_lines(suite["verdict"], _remedy(suite), _why_none(suite))


def _extent(suite: Suite) -> str:
    members = suite["experiments"]
    done, total = (sum(one["progress"][part] for one in members) for part in ("done", "total"))
    trials = count(total, "trial") if done == total else f"{done:,} of {count(total, 'trial')}"
    extent = f"{suite['status']}, {count(len(members), 'experiment')}, {trials}"
    if members and suite["status"] != "running":
        ended = max(one["finished_at"] or 0 for one in members)
        extent += f" in {duration(ended - min(one['started_at'] for one in members))}"
    if cost := spent_by_suite(suite):
        extent += f", cost {cost}"
    if (fresh := fresh_trials_of(members)).trials:
        extent += f", {'including' if fresh.cost_usd else 'and'} {fresh_trials(*fresh)}"
    return extent


def _remedy(suite: Suite) -> list[str]:
    """Return the arguments that accept what failed against a baseline. A passing run's anchor is better kept."""
    behind = [
        one["experiment_id"]
        for one in suite["experiments"]
        if accept_command(one["verdict"], one["experiment_id"])
    ]
    if not (behind and suite["verdict"]):
        return []
    return ["accept", behind[0] if len(behind) == 1 else suite["suite_id"]]


def _why_none(suite: Suite) -> list[str]:
    unfinished = [one for one in suite["experiments"] if one["status"] == "running"]
    pauses = dict.fromkeys(one["paused"] for one in unfinished)
    capped = any(one["pause_kind"] == "cost_cap" for one in unfinished)
    resume = command_line("resume", suite["suite_id"], *(["--max-cost", "USD"] if capped else []))
    return [
        f"Not finished: {len(unfinished):,} of {count(len(suite['experiments']), 'experiment')}.",
        *(f"Paused: {reason}" for reason in pauses if reason),
        f"{'If it has stopped' if None in pauses else 'To go on'}: {resume}",
    ]


def _experiments(members: Sequence[Experiment]) -> Table:
    rows = []
    for one in members:
        verdict, progress = one["verdict"], one["progress"]
        status = "paused" if one["status"] == "running" and one["paused"] else one["status"]
        rows.append(
            [
                Untrusted(one["name"]),
                Untrusted(arm_label(one)),
                verdict["result"] if verdict else status,
                f"{progress['done']:,}/{progress['total']:,}",
                f"{summary_of(one)['errors']:,}",
                spent([one]),
                count(verdict["compared_cases"], "case") if verdict and verdict["baseline"] else "",
                Untrusted(one["experiment_id"]),
            ]
        )
    header = "Eval", "Arm", "Verdict", "Trials", "Errors", "Cost", "Compared", "Experiment"
    return _without_empty_columns(Table("Experiments", header, rows))


def _is_swept(rows: Sequence[LeaderboardRow]) -> bool:
    return any(row["arm"] for row in rows)


def _leaderboard(rows: Sequence[LeaderboardRow]) -> Table:
    """Rank each eval's arms in each of its scores. With no sweep there is nothing to rank."""
    swept, lines = _is_swept(rows), []
    for eval_name, arms in by_eval(rows).items():
        for number, name in enumerate(score_names(arms)):
            scored = [(row, row["scores"][name]) for row in arms if name in row["scores"]]
            scored.sort(key=lambda pair: pair[1]["rank"] or len(arms) + 1)
            for place, (row, own) in enumerate(scored):
                lines.append(
                    [
                        Untrusted("" if number or place else eval_name),
                        Untrusted("" if place else name + direction(own)),
                        str(own["rank"] or "") if swept else "",
                        Untrusted(settings_label(row["arm"])),
                        score(own["value"]),
                        interval(own),
                        f"{row['errors']:,}",
                        usd_or_unknown(row["cost_per_trial_usd"]),
                        *map(duration_or_unknown, (row["latency_p50_s"], row["latency_p90_s"])),
                        ", ".join(marks(row, own)) if swept else "",
                    ]
                )
    header = "Eval", "Score", "Rank", "Arm", "Value", "95% interval", "Errors", "Cost per trial"
    title = "Leaderboard" if swept else "Scores"
    return _without_empty_columns(Table(title, (*header, "Latency p50", "p90", "Marks"), lines))


def _without_empty_columns(table: Table) -> Table:
    kept = [index for index in range(len(table.header)) if any(row[index] for row in table.rows)]
    header, *rows = ([row[index] for index in kept] for row in (table.header, *table.rows))
    return Table(table.title, header, rows)
