"""How each eval and suite stands: its stored verdict, since when it is red, the score that moved most, and its cost."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from evalfleet_core.suites.cost import fresh_trials_of, spent_by_suite
from evalfleet_core.suites.model import Suite
from evalfleet_core.wording import stall_of
from evalfleet_registry.store.db.database import Connection
from evalfleet_registry.store.experiments import listing, recent
from evalfleet_registry.store.experiments.recent import Run
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.viewer import runs
from evalfleet_registry.viewer.home import trends
from evalfleet_registry.viewer.home.series import DAY_S, Series, comparable, current, is_red, series_of
from evalfleet_registry.viewer.runs import Move

RUNS_READ = 2000
ROWS_SHOWN = 20
_SUITES_SHOWN = 6
_CHARTS_SHOWN = 12
_DORMANT_S = 30 * DAY_S


class Since(NamedTuple):
    """The first of the red runs or suites that lead up to now."""

    id: str
    started_at: float
    runs: int
    may_be_earlier: bool
    """Whether it is the oldest that was read, and there are older ones."""


class EvalRow(NamedTuple):
    """One series of an eval, as of its latest night."""

    run: dict[str, Any]
    """As `runs.describe` gives it."""
    setting: list[tuple[str, Any]]
    since: Since | None
    cause: Mapping[str, Any] | None
    """The latest of its red runs that was explained."""
    later: dict[str, Any] | None
    """A later run that has yet to end, or that passed without the gate which failed."""
    move: Move | None
    charts: list[trends.Chart]
    """The first is of the score that moved most."""
    others: int
    """How many of the eval's whole series have no row, since nothing is wrong with them."""


class SuiteRow(NamedTuple):
    """The latest suite of some evals and swept keys."""

    suite: Suite
    names: list[str]
    sweep_keys: list[str]
    stalled: bool
    since: Since | None
    worst: dict[str, Any] | None
    """The experiment whose score moved most."""
    cost: str
    fresh_usd: float


class Overview(NamedTuple):
    """The answer to "is anything broken, and since when?"."""

    evals: list[EvalRow]
    suites: list[SuiteRow]
    eval_count: int
    red: dict[str, Since]
    """By name, each eval that is red, with its longest streak. The oldest is first."""
    halted: list[str]
    """The evals whose latest run is stalled or paused."""
    unjudged: int
    """How many evals have no run that has ended."""
    left_out: int
    """How many rows there was no room for."""
    dormant: int
    """How many evals had not run in the 30 days before the latest run."""


def read(conn: Connection, workspace_id: str, name: str | None, like: str, fleet: runs.Running) -> Overview:
    """Give the overview of every eval, or of each series of one. That charts all the scores of the run `like`."""
    window = recent.read(conn, workspace_id, name, RUNS_READ)
    by_eval = _grouped((run.title, run) for run in window.runs)
    newest_at = max((run.created_at for run in window.runs), default=0)
    standing = {
        title: current(series_of(own))
        for title, own in by_eval.items()
        if newest_at - own[-1].created_at <= _DORMANT_S
    }
    everything = [series for own in standing.values() for series in own]

    def since(series: Series) -> Since | None:
        if not (red := series.red):
            return None
        first = red[0].first
        return Since(
            first.id, first.created_at, len(red), red[0] is series.nights[0] and first.title in window.cut
        )

    def is_halted(series: Series) -> bool:
        status = fleet.get(series.nights[-1].last.id)
        return status is not None and (status["paused"] is not None or stall_of(status) is not None)

    def urgency(series: Series) -> tuple[float, ...]:
        return (
            not series.red,
            not is_halted(series),
            series.is_partial,
            not series.ended,
            -len(series.nights),
            -series.last_at,
        )

    def place(series: Series) -> tuple[float, bool, str]:
        red_at = series.red[0].first.created_at if series.red else math.inf
        return red_at, not is_halted(series), series.latest.last.title

    chosen: list[tuple[Series, int]] = []
    for own in standing.values():
        own = sorted(own, key=urgency)
        shown = own if name else [one for one in own if one.red or is_halted(one)] or own[:1]
        others = sum(not one.is_partial for one in own[len(shown) :])
        chosen += [(series, others if series is shown[-1] else 0) for series in shown]
    if not name:
        chosen.sort(key=lambda pair: place(pair[0]))
    charted = next((one for one, _ in chosen if any(night.last.id == like for night in one.nights)), None)
    streaks = [(series.latest.last.title, found) for series in everything if (found := since(series))]
    red: dict[str, Since] = {}
    for title, found in sorted(streaks, key=lambda pair: pair[1].started_at):
        red.setdefault(title, found)
    rows = _rows(conn, [series for series, _ in chosen[:ROWS_SHOWN]])
    evals = [
        _eval_row(
            series,
            standing[series.latest.last.title],
            rows,
            fleet,
            since=since(series),
            others=others,
            charts=_CHARTS_SHOWN if name and series is (charted or chosen[0][0]) else 1,
        )
        for series, others in chosen[:ROWS_SHOWN]
        if {series.latest.last.id, series.nights[-1].last.id} <= rows.keys()  # Unless deleted just now.
    ]
    return Overview(
        evals,
        [] if name else _suite_rows(conn, window, everything, fleet),
        eval_count=len(standing),
        red=red,
        halted=sorted({series.latest.last.title for series in everything if is_halted(series)}),
        unjudged=sum(
            not any(series.latest.last.verdict or series.red for series in own) for own in standing.values()
        ),
        left_out=len(chosen[ROWS_SHOWN:]),
        dormant=len(by_eval) - len(standing),
    )


def _grouped(pairs: Iterable[tuple[Any, Run]]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for key, run in pairs:
        groups[key].append(run)
    return groups


def _trend(series: Series) -> list[Run]:
    return list(islice(comparable(series), trends.RUNS_SHOWN))[::-1]


def _rows(conn: Connection, shown: Sequence[Series]) -> dict[str, ExperimentRow]:
    """Read in full the runs that these series' rows are made from."""
    wanted: set[str | None] = set()
    for series in shown:
        latest = series.latest.last
        wanted |= {run.id for run in (*_trend(series), latest, series.nights[-1].last)}
        wanted |= {night.last.id for night in series.red[:1]} | {
            (latest.verdict and latest.verdict["baseline"]) or None
        }
    return {row.id: row for row in listing.remaining(conn, wanted)}


def _eval_row(
    series: Series,
    siblings: Sequence[Series],
    rows: Mapping[str, ExperimentRow],
    fleet: runs.Running,
    *,
    since: Since | None,
    others: int,
    charts: int,
) -> EvalRow:
    night, newest = series.latest, rows[series.nights[-1].last.id]
    row, trend = rows[night.last.id], [rows[run.id] for run in _trend(series) if run.id in rows]
    earlier = [one for one in trend if one.created_at < night.first.created_at]
    baseline = rows.get(row.verdict["baseline"] or "") if row.verdict else None
    moves = runs.moves(baseline, row) or runs.moves(earlier[-1] if earlier else None, row)
    described = runs.describe(row, baseline, fleet)
    unmet = [limit["score"] for limit in (row.verdict["gates"] if row.verdict else ()) if not limit["passed"]]
    move = next(
        (one for one in moves if one.score in unmet and not moves[0].gain), moves[0] if moves else None
    )
    names = dict.fromkeys([*([move.score] if move else []), *trends.score_names(trend)])
    explained = [rows[one.last.id] for one in reversed(series.red) if one.last.id in rows]
    setting = [(key, row.config.get(key)) for key, _ in series.setting.config]
    if len({one.setting.branch for one in siblings}) > 1 and series.setting.branch:
        setting.append(("branch", series.setting.branch))
    return EvalRow(
        described,
        setting,
        since,
        next(({"explanation": one.explanation} for one in explained if one.explanation), None),
        runs.describe(newest, None, fleet) if newest.id != row.id else None,
        move,
        list(islice(filter(None, (trends.chart(score, trend) for score in names)), charts)),
        others,
    )


def _suite_rows(
    conn: Connection, window: recent.Recent, everything: Sequence[Series], fleet: runs.Running
) -> list[SuiteRow]:
    """Give a row to the latest suite of each kind that a current series was last run in."""
    members = _grouped(
        (run.suite_id, run) for run in window.runs if run.suite_id and _is_judged_with_suite(run)
    )
    kinds = {suite_id: _kind(own) for suite_id, own in members.items()}
    wanted = {
        kinds[suite_id]
        for series in everything
        for suite_id in [night.first.suite_id for night in series.nights if night.first.suite_id in kinds][
            -1:
        ]
        if suite_id == series.nights[-1].first.suite_id
    }
    evading = {night.first.suite_id for series in everything for night in series.evading}
    found = []
    for kind in wanted:
        own = [suite_id for suite_id in reversed(members) if kinds[suite_id] == kind]
        own = [one for one in own if one not in evading or any(map(is_red, members[one]))] or own
        ended = [one for one in own if all(run.status != "running" for run in members[one])]
        red = list(takewhile(lambda one: any(map(is_red, members[one])), ended))
        is_cut = len(red) == len(ended) and any(run.title in window.cut for run in members[own[0]])
        since = Since(red[-1], members[red[-1]][0].created_at, len(red), is_cut) if red else None
        found.append((since is None, -members[own[0]][0].created_at, own[0], since))
    return [_suite_row(conn, suite_id, since, fleet) for *_, suite_id, since in sorted(found)[:_SUITES_SHOWN]]


def _is_judged_with_suite(run: Run) -> bool:
    source = run.plan.get("source") if run.plan else None
    return source is None or source["calls_agent"]


def _kind(members: Sequence[Run]) -> Hashable:
    """Return what the nights of one suite have in common: its evals, its swept keys, and whether it is partial."""
    plan: Mapping[str, Any] = members[0].plan or {}
    return (
        frozenset(run.title for run in members),
        frozenset(plan.get("sweep_keys", ())),
        bool(plan.get("selection")),
    )


def _suite_row(conn: Connection, suite_id: str, since: Since | None, fleet: runs.Running) -> SuiteRow:
    rows = suites.everything(conn, suite_id)
    suite, members = suites.view_of(suites.get(conn, suite_id), rows), list(filter(suites.is_member, rows))
    failing = suite["verdict"]["failing"] if suite["verdict"] else ()
    candidates = [row for row in members if row.id in failing] or members
    held = runs.baselines(conn, candidates)
    moved = [(moves[0], row) for row in candidates if (moves := runs.moves(held.get(row.id), row))]
    _, worst = max(moved, key=lambda pair: abs(pair[0].gain), default=(None, None))
    return SuiteRow(
        suite,
        list(dict.fromkeys(row.title for row in members)),
        list(members[0].required_plan.get("sweep_keys", ())) if members else [],
        any(stall_of(fleet.get(row.id)) for row in rows),
        since,
        runs.describe(worst, held[worst.id], fleet) if worst else None,
        spent_by_suite(suite),
        fresh_trials_of(suite["experiments"]).cost_usd,
    )
